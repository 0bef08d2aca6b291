"""Stopping at a score, keeping the first success, and curricula."""

import os
import signal

import numpy as np
import pytest

import hotlap
from hotlap import Interrupted, UsageError
from hotlap.runs.folder import RunFolder

from helpers import TOYS, config_of, rows, same_weights, train, weights
from toy_envs import Counter, Guess

LEARNS = {"steps": 4096, "learning_rate": 3e-3, "eval_every": 32, "metrics": "wrong:sum"}


class Late(Counter):
    """Its evaluations report a success in their third round only."""

    def __init__(self):
        super().__init__()
        self.rounds = 0

    def reset(self, *, seed=None, options=None):
        self.rounds += seed is not None
        return super().reset(seed=seed)

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"success": self.rounds == 4}


class Interrupting(Guess):
    armed = False

    def step(self, action):
        if Interrupting.armed:
            Interrupting.armed = False
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)


@pytest.mark.parametrize("target", [5, "-wrong:0"])
def test_a_run_stops_at_the_first_evaluation_that_reaches_its_target(target, out):
    run = train(Guess, out, stop_at=target, seed=3, eval_episodes=6, **LEARNS)
    *earlier, last = [row["eval/return"] for row in rows(run) if "eval/return" in row]
    assert all(score < 5 for score in earlier)
    assert (last, run.steps) == (5, 32 * (len(earlier) + 1))
    assert hotlap.resume(run, env=Guess, quiet=True).steps == run.steps
    more = run.steps + 64
    assert hotlap.resume(run, env=Guess, quiet=True, stop_at=None, steps=more).steps == more


def test_the_first_checkpoint_that_succeeds_is_kept(out):
    options = {
        "metrics": "success:last,success:sum",
        "keep_first": "success",
        "keep_checkpoints": 1,
    }
    train(Late, out, steps=160, eval_every=32, **options)
    assert RunFolder(out).checkpoints.steps() == [96, 160]
    hotlap.resume(out, env=Late, steps=192, eval_every=32, quiet=True)
    assert same_weights(weights(out, "first"), weights(out, 96))


def test_a_run_that_was_evaluated_by_sampling_is_scored_that_way(out):
    run = train(Guess, out, eval_sample=True, eval_episodes=10)
    sampled, greedy = (
        hotlap.evaluate(run, episodes=10, checkpoint="last", sample=s) for s in (None, False)
    )
    assert sampled.mean == run.eval_mean != greedy.mean


def test_a_run_with_no_success_has_no_first_checkpoint(guess_run):
    with pytest.raises(UsageError, match="no first checkpoint"):
        hotlap.load(guess_run, "first")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"stop_at": "soon"}, "must be a number"),
        ({"stop_at": "flag:1"}, "Add --metric flag:last"),
        ({"keep_first": "lenght"}, "Did you mean length"),
        ({"stop_at": 3, "eval_every": 0}, "no effect with eval_every=0"),
        ({"record_best": "gif", "eval_episodes": 0}, "no effect with eval_episodes=0"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused(options, says, out):
    with pytest.raises(UsageError, match=says):
        train(Guess, out, **options)


def test_each_stage_of_a_curriculum_starts_from_the_one_before(out):
    run = train([f"{TOYS}:Guess", Counter], out, keep_checkpoints=9, gamma=0.5)
    first, second = out / "01-guess", out / "02-counter"
    assert same_weights(weights(first, "best"), weights(second, 0))
    assert not same_weights(weights(second, 0), weights(second))
    assert (config_of(second)["gamma"], run.out, run.eval_mean) == (0.5, out, 6)
    seen = np.ones(1)
    assert hotlap.load(out).value(seen) == hotlap.load(second).value(seen)
    with pytest.raises(UsageError, match="already holds a run"):
        train(Guess, out)


def test_a_curriculum_that_is_interrupted_resumes_as_one(tmp_path, monkeypatch):
    stages = [Interrupting, f"{TOYS}:Counter"]
    whole = train(stages, tmp_path / "whole")
    monkeypatch.setattr(Interrupting, "armed", True)
    with pytest.raises(Interrupted) as stop:
        train(stages, tmp_path / "parts")
    assert [path.name for path in stop.value.out.glob("0*")] == ["01-interrupting"]
    assert same_weights(
        weights(whole.out / "02-counter"),
        weights(hotlap.resume(stop.value.out, quiet=True).out / "02-counter"),
    )


@pytest.mark.parametrize(
    ("stages", "options", "says"),
    [
        ([Guess, "CartPoll-v1"], {}, "Did you mean CartPole"),
        ([Guess, Counter], {"gamma": 2}, "at most 1"),
        ([Guess, "CartPole-v1"], {}, "observations of CartPole-v1"),
        ([], {}, "is empty"),
    ],
)
def test_a_curriculum_is_refused_before_any_folder_is_left(stages, options, says, out):
    with pytest.raises(UsageError, match=says):
        train(stages, out, **options)
    assert not out.exists()
