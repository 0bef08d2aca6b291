"""Several seeds as one run, and callbacks."""

import os
import shutil
import signal
import time

import psutil
import pytest

import hotlap
from hotlap import Interrupted, UsageError
from hotlap.runs.folder import RunFolder

from helpers import config_of, rows, same_weights, train, wait_until, weights
from toy_envs import Counter, Guess


def test_seeds_side_by_side_stop_together_resume_together_and_equal_lone_runs(tmp_path):
    parent, out, children = os.getpid(), tmp_path / "three", set(psutil.Process().children())

    def meet_and_interrupt(event):
        if event.step == 32 and event.kind == "log":
            (tmp_path / f"pid-{os.getpid()}").touch()
            wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
            os.kill(parent, signal.SIGTERM)
            time.sleep(1)

    with pytest.raises(Interrupted) as stop:
        train(Guess, out, seed=4, seeds=3, jobs=2, callback=meet_and_interrupt)
    assert (stop.value.out, set(psutil.Process().children())) == (out, children)
    assert [RunFolder(path).checkpoints.steps()[-1] for path in out.glob("seed-*")] == [32, 32]

    run = hotlap.resume(out, jobs=1, quiet=True)
    assert [each.out.name for each in run.runs] == ["seed-4", "seed-5", "seed-6"]
    assert run.steps == 3 * 64
    for each, seed in zip(run.runs, (4, 5, 6), strict=True):
        alone = train(Guess, tmp_path / str(seed), seed=seed)
        assert same_weights(weights(each), weights(alone))
    assert run.eval_mean == pytest.approx(sum(each.eval_mean for each in run.runs) / 3)
    with pytest.raises(UsageError, match=r"several seeds\. Name one"):
        hotlap.load(out)


def test_a_seed_that_had_not_begun_starts_from_the_same_weights(guess_run, out):
    train(Guess, out, seeds=2, jobs=1, init_from=guess_run, gamma=0.5)
    expected = weights(out / "seed-1")
    shutil.rmtree(out / "seed-1")
    hotlap.resume(out, jobs=1, quiet=True)
    assert same_weights(weights(out / "seed-1"), expected)
    assert config_of(out / "seed-1")["gamma"] == 0.5


def test_one_seed_that_fails_does_not_stop_the_others(out):
    def fail(event):
        if event.out.name == "seed-0" and event.step:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError, match="1 of 2 seeds failed: seed-0"):
        train(Counter, out, seeds=2, jobs=1, callback=fail)
    assert rows(out / "seed-1")[-1]["step"] == 64


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"seeds": 2, "jobs": "many"}, "jobs must be a whole number"),
        ({"jobs": 2}, "how many of --seeds"),
        ({"seeds": 2, "algo": "td3", "n_epochs": None}, "no setting"),
        ({"seeds": 2, "jobs": 1, "cnn": "small"}, "has no effect"),
        ({"callback": "print"}, "function of an event"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(options, says, out):
    with pytest.raises(UsageError, match=says):
        train(Counter, out, **options)
    assert not out.exists()


def test_a_callback_hears_of_every_row_evaluation_and_checkpoint(out):
    events, saved = [], []

    def look(event):
        if event.kind == "checkpoint":
            saved.append((event.step, RunFolder(event.out).checkpoints.steps()[-1]))

    train(Counter, out, steps=96, eval_every=64, checkpoint_every=0, callback=[events.append, look])
    assert [{"step": e.step, **e.metrics} for e in events if e.kind == "log"] == rows(out)
    assert [(e.step, e.metrics["eval/return"]) for e in events if e.kind == "evaluation"] == [
        (64, 6),
        (96, 6),
    ]
    assert saved == [(0, 0), (64, 64), (96, 96)]


@pytest.mark.parametrize(
    "how", [{"callback": lambda e: e.step and e.stop()}, {"max_seconds": 1e-9}]
)
def test_a_run_that_is_cut_short_is_saved_and_goes_on(how, out):
    run = train([Counter, Guess], out, **how)
    assert (run.steps, run.cut_short, len(list(out.glob("0*")))) == (32, True, 1)
    run = hotlap.resume(out, max_seconds=None, quiet=True)
    assert (run.steps, run.cut_short, len(list(out.glob("0*")))) == (64, False, 2)


def test_the_networks_are_summed_up_at_the_start(out, capsys):
    train(Counter, out, quiet=False)
    assert "actor         1x64, 64x64, 64x2 (4,418 weights)" in capsys.readouterr().err
