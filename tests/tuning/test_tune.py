import csv
import json
import os
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import hotlap
from hotlap import UsageError, cli
from hotlap.config.code import FROM_SCRATCH
from hotlap.config.plan import Request, plan_to_train
from hotlap.core.seeds import env_seeds
from hotlap.launch.scheduler import Scheduler, Work
from hotlap.launch.session import LaunchOptions
from hotlap.runs.folder import RunFolder
from hotlap.tuning import ranges, trials
from hotlap.tuning.search import Search
from hotlap.tuning.study import Study

from helpers import TINY, TOYS, command_line, config_of, same_weights, wait_until, weights
from toy_envs import Counter, Faulty, Guess, Lottery

SMALL = TINY | {"quiet": True, "jobs": 1, "seeds": 2, "eval_episodes": 10}


def tune(env, out, algo=None, **options):
    return hotlap.tune(env, algo, out=out, **SMALL | options)


def ranges_of(env, algo=None, search=None, **settings):
    plan = plan_to_train(Request(env, algo, preset="none", set=settings))
    return ranges.for_plan(Scheduler(plan, 1, LaunchOptions(None, True, []), 1).fitted, search)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """The defaults of this file learn too slowly."""
    folder = tmp_path_factory.mktemp("tune")
    (folder / "slow.toml").write_text('learning_rate = "linear(1e-6, 1e-7)"\ngamma = 0.5')
    options = {"config": folder / "slow.toml", "env_args": {"numbers": 12}, "steps": 640}
    search = {"learning_rate": "log(1e-7, 3e-2)", "vf_coef": "uniform(0.4, 0.6)"}
    return tune(f"{TOYS}:Parity", folder / "out", search=search, trials=16, seeds=4, **options)


def test_it_finds_the_setting_that_matters_and_beats_the_defaults(found):
    assert found.is_better
    assert found.score.mean > 4.8
    assert found.importances["learning_rate"] > 2 * found.importances["vf_coef"]
    assert Image.open(found.out / "settings.png").width > 500
    assert found.trials[0].settings == {"learning_rate": "linear(1e-06, 1e-07)", "vf_coef": 0.5}


def test_bad_trials_stop_early_and_leave_nothing(found):
    stopped = [trial for trial in found.trials if trial.state == "stopped"]
    assert stopped
    assert min(trial.number for trial in stopped) >= 5
    names = {path.name for path in found.out.iterdir()} - {".lock"}
    assert names == {"best.toml", "trials.csv", "settings.png", "optuna.log", "final"}


def test_the_score_is_that_of_training_with_its_file_on_seeds_that_chose_nothing(found, out):
    again = hotlap.train(config=found.config, out=out, seeds=4, jobs=1, quiet=True)
    assert again.eval_mean == pytest.approx(found.score.mean)
    assert same_weights(weights(again.runs[3]), weights(next(found.out.glob("final/tr*/seed-3"))))
    assert config_of(again.runs[0])["env_args"] == {"numbers": 12}
    assert "clip_range" not in tomllib.loads(found.config.read_text())


def test_the_table_has_every_trial_and_both_checks(found):
    with (found.out / "trials.csv").open() as file:
        defaults, *tried = csv.DictReader(file)
    assert [row["trial"] for row in tried] == [f"trial-{number}" for number in range(16)]
    assert [sum(bool(row[name]) for row in tried) for name in ("shortlist", "final")] == [3, 1]
    assert defaults["learning_rate"] == tried[0]["learning_rate"]
    best = next(row for row in tried if row["final"])
    assert float(best["final"]) - float(defaults["final"]) == pytest.approx(found.gain.mean)


def test_on_pure_noise_it_claims_no_gain_though_its_best_trial_was_lucky(out):
    found = tune(Lottery, out, search={"learning_rate": "log(1e-4, 1e-1)"}, trials=20, seeds=5)
    assert not found.is_better
    assert found.gain.low < 0 < found.gain.high
    assert np.nanmax([trial.score for trial in found.trials]) > found.score.mean


class Noting(Counter):
    seeds = set()  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        self.seeds.add(seed)
        return super().reset(seed=seed)


def test_only_the_final_plays_the_episodes_of_eval(out, monkeypatch):
    before, train = [], Search._train

    def noting(self, title, *rest):
        before.append(set(Noting.seeds))
        return train(self, title, *rest)

    monkeypatch.setattr(Search, "_train", noting)
    tune(Noting, out, search={"gamma": [0.5, 0.6, 0.7]}, trials=5)
    assert len(before) == 2
    assert set(env_seeds(0, "test", 10)) <= Noting.seeds - before[1]


def test_a_trial_that_diverges_is_a_result(out):
    found = tune(Guess, out, search={"learning_rate": [1e-3, 3e38]}, trials=6, max_grad_norm=None)
    states = {trial.settings["learning_rate"]: trial.state for trial in found.trials}
    assert states == {1e-3: "finished", 3e38: "failed"}
    assert "diverged" in (out / "trials.csv").read_text()


def test_an_environment_that_always_fails_ends_the_search_with_its_own_error(out):
    with pytest.raises(ZeroDivisionError, match="own bug"):
        tune(Faulty, out, env_args={"fault": "raise", "at": 20})


class Flaky(Counter):
    is_down = False

    def step(self, action):
        if Flaky.is_down:
            raise ConnectionError("the simulator is down")
        return super().step(action)


@pytest.mark.parametrize("after", [2, 9], ids=["in the trials", "in the check"])
def test_an_outage_ends_a_search_and_leaves_no_mark_on_it(after, out, monkeypatch):
    tell, options = Study.tell, {"search": {"gamma": "uniform(0.5, 1)"}, "trials": 10}

    def telling(self, number, outcome):
        tell(self, number, outcome)
        Flaky.is_down = number >= after

    with monkeypatch.context() as patch:
        patch.setattr(Study, "tell", telling)
        patch.setattr(Flaky, "is_down", False)
        with pytest.raises(ConnectionError, match="repeat it with its --out"):
            tune(Flaky, out, **options)
    found = tune(Flaky, out, **options)
    assert [trial.state for trial in found.trials] == ["finished"] * 10
    assert not any(each.failed for each in found.checks)


def test_settings_that_are_refused_together_or_crash_are_results(out, monkeypatch):
    def play_out(attempt, launch, folder, real=trials.play_out):
        if folder.name in "12345":
            raise UsageError("not together") if folder.name < "5" else ZeroDivisionError
        return (yield from real(attempt, launch, folder))

    monkeypatch.setattr(trials, "play_out", play_out)
    found = tune(Counter, out, search={"gamma": [0.5, 0.6]}, trials=7)
    assert [trial.state for trial in found.trials] == ["finished", *["failed"] * 5, "finished"]


def test_a_metric_that_some_episodes_lack_gives_no_score(out):
    class Sometimes(Guess):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"time": 1} if self.number > 0.9 else {}

    with pytest.raises(hotlap.RunError, match="Not every episode reported"):
        tune(Sometimes, out, metrics="time:max", best_by="-time", trials=1)


def test_no_trial_is_stopped_for_what_it_did_before_it_learned(out):
    found = tune(Guess, out, search={"gamma": "uniform(0.5, 1)"}, trials=12, n_steps=32)
    assert {trial.state for trial in found.trials} == {"finished"}


def test_no_settings_get_more_steps_than_the_defaults():
    assert ranges_of("CartPole-v1", steps=2000)["n_steps"].choices == (32, 128)
    with pytest.raises(UsageError, match="would make 16,384 steps, where the defaults get 2,048"):
        ranges_of("CartPole-v1", search={"n_steps": [128, 2048]}, steps=2000)


def test_it_can_minimise_a_metric(out):
    options = {"metrics": "wrong:sum", "best_by": "-wrong", "steps": 640}
    found = tune(Guess, out, search={"learning_rate": [1e-7, 1e-2]}, trials=4, **options)
    assert found.metric == "wrong"
    assert 0 <= found.score.mean < 0.2
    assert found.checks[-1].settings == {"learning_rate": 1e-2}
    assert max(trial.score for trial in found.trials) > 1


def test_max_seconds_ends_the_trials_but_never_the_check(out):
    found = tune(Guess, out, search={"gamma": [0.5, 0.6]}, max_seconds=1e-3)
    assert len(found.trials) == 1
    assert [(x.round, x.seeds) for x in found.checks] == [("final", 2)] * 2


def test_a_search_goes_on_only_with_the_same_terms(out):
    first = tune(Guess, out, search={"gamma": "uniform(0.5, 1)"}, trials=2)
    with (out / "optuna.log").open("a") as file:
        file.write('{"op_code": 4, "wor')
    more = tune(Guess, out, search={"gamma": "uniform(0.5, 1)"}, trials=4)
    assert more.trials[:2] == first.trials
    assert len({trial.settings["gamma"] for trial in more.trials}) == 4
    with pytest.raises(UsageError, match="another search, in which steps is 64, and not 96"):
        tune(Guess, out, search={"gamma": "uniform(0.5, 1)"}, steps=96)
    with pytest.raises(UsageError, match="the range of gamma"):
        tune(Guess, out, search={"gamma": "uniform(0.6, 1)"})


def test_a_killed_search_in_processes_goes_on_and_each_process_does_many_trials(out, capfd):
    words = ["tune", f"{TOYS}:Counter", "--env-arg=pause=0.003", f"--out={out}", "--trials=6"]
    words += ["--jobs=2", "--seeds=2", "--search=gamma=uniform(0.5,1)", "--metric=pid:last"]
    words += ["--json", *(f"--set={name}={value}" for name, value in TINY.items())]
    with subprocess.Popen(command_line(*words), stderr=subprocess.PIPE, text=True) as first:
        said = next(line for line in first.stderr if line.startswith("Trial"))
        wait_until(lambda: any(out.glob("running/[2-5]/config.toml")))
        first.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(RunFolder(x).is_busy() for x in out.glob("r*/*")))
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(words)
    printed = capfd.readouterr()
    assert json.loads(printed.out)["trials"] == 6
    assert said.partition(":")[0] + ":" not in printed.err
    scores = [json.loads(x.read_text()) for x in out.glob("final/*/*/closing-score.json")]
    assert len(scores) == 4
    assert len({score["means"]["pid"] for score in scores}) <= 2


def test_workers_outlast_a_round(out):
    """Linux ends one five seconds after the thread that started it."""
    plan = plan_to_train(Request(f"{TOYS}:Counter", set=TINY | {"metrics": "pid:last"}))
    scheduler, ended = Scheduler(plan, 2, LaunchOptions(None, True, []), 2, reuses=True), {}
    work = Work(trials.play_out, trials.Attempt(scheduler.plan, {}), scheduler.each)
    with scheduler, RunFolder.new(out, "") as folder:
        for name, pause in ("first", 5.5), ("second", 0):
            scheduler.run(folder, [(out / name, work)], ended.__setitem__)
            time.sleep(pause)
    first, second = (json.loads((x.out / "closing-score.json").read_text()) for x in ended.values())
    assert first["means"]["pid"] == second["means"]["pid"] != os.getpid()


def test_a_check_that_fails_once_is_tried_again(out, monkeypatch):
    lost, real = [], trials.play_out

    def play_out(attempt, launch, folder):
        if folder.name == "seed-1" and folder not in lost:
            lost.append(folder)
            raise hotlap.RunError("The node was lost.")
        return (yield from real(attempt, launch, folder))

    monkeypatch.setattr(trials, "play_out", play_out)
    found = tune(Guess, out, search={"gamma": [0.5, 0.6]}, trials=1)
    assert len(lost) == 2
    assert [(x.seeds, x.failed) for x in found.checks] == [(2, 0)] * 2


def test_the_command_says_what_it_found_and_what_to_type(out, capfd):
    settings = (f"--set={name}={value}" for name, value in (TINY | {"eval_max_steps": 2}).items())
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["tune", f"{TOYS}:Counter", "--trials=2", "--jobs=1", f"--out={out}", *settings])
    printed = capfd.readouterr()
    assert "There is no clear gain" in printed.out
    assert "best.toml has the defaults" in printed.out
    assert f"Next: hotlap train --config {out / 'best.toml'} --steps 192" in printed.err
    assert f"finalist's settings are in {out / 'final/trial-'}" in printed.err
    assert all("episodes cut short" in text for text in printed)


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_each_algorithms_own_ranges_are_valid(name):
    env = "Pendulum-v1" if name in ("td3", "sac") else "CartPole-v1"
    assert ranges_of(env, name).keys() == FROM_SCRATCH[name].ranges.keys() > {"learning_rate"}


def test_own_ranges_leave_out_what_is_fixed_or_has_no_effect_and_hold_the_default():
    found = ranges_of("CartPole-v1", "a3c", gamma=0.9, whole_episodes=True)
    assert found.keys() == {"learning_rate", "gae_lambda", "ent_coef"}
    assert 0.02 in ranges_of("CartPole-v1")["ent_coef"].choices


@pytest.mark.parametrize(
    ("name", "given", "values"),
    [
        ("learning_rate", "LOG( 1e-4 , 1e-2 )", ["linear(0.0001, 1e-05)", "linear(0.01, 0.001)"]),
        ("learning_rate", "choice(1e-3, linear(1e-2, 0))", [1e-3, "linear(0.01, 0.0)"]),
        ("hidden", "choice([64, 64], [8])", [(64, 64), (8,)]),
        ("n_steps", "choice(1k,16,128)", [16, 128, 1000]),
        ("n_steps", "uniform(16,64)", [16, 64]),
        ("gamma", "uniform(0.9991,0.9992)", [0.9991, 0.9992]),
        ("envs", (4, 2), [2, 4]),
        ("norm_obs", "choice(true,false)", [True, False]),
    ],
)
def test_ranges_as_people_write_them(name, given, values):
    own = ranges_of("CartPole-v1", search={name: given})[name]
    assert list(map(own.value, own.ends)) == values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": {"gama": "uniform(0,1)"}}, "Did you mean gamma"),
        ({"search": {"seed": "choice(0,1)"}}, "Only envs and the settings of PPO"),
        ({"search": {"gamma": "0.9"}}, r"Write log\(LOW,HIGH\)"),
        ({"search": {"gamma": "uniform(0.9,2)"}}, "at most 1"),
        ({"search": {"gamma": "uniform(1,0.9)"}}, "the lower first"),
        ({"search": {"gamma": "choice(0,9, 0,99)"}}, "commas only between"),
        ({"search": {"batch_size": "choice(1,024,2,048)"}}, "commas only between"),
        ({"search": {"gamma": "log(0,1)"}}, "above 0"),
        ({"search": {"gamma": "choice(0.9)"}}, "two values or more"),
        ({"search": {"n_steps": "choice(4,8)"}}, "also given a value"),
        ({"search": {"recurrent_size": "choice(4,8)"}}, "has no effect"),
        ({"search": "gamma=uniform(0,1)"}, "a range for each setting"),
        ({"seeds": 1}, "seeds must be at least 2"),
        ({"trials": 0}, "trials must be at least 1"),
        ({"eval_episodes": 0}, "has to train and be scored"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused_before_any_folder(options, message, out):
    with pytest.raises(UsageError, match=message):
        tune(Guess, out, **options)
    assert not out.exists()


def test_a_folder_of_other_files_and_an_environment_object_are_refused():
    Path("notes.txt").touch()
    with pytest.raises(UsageError, match="not an empty folder"):
        tune(Guess, ".")
    with pytest.raises(UsageError, match="its own environments"):
        tune(gym.make_vec("CartPole-v1", 2), "new")
