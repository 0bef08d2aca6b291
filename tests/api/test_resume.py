import os
import random
import signal
import tomllib

import gymnasium as gym
import numpy as np
import pytest

import hotlap
from hotlap import UsageError
from hotlap.runs.folder import RunFolder

from helpers import (
    config_of,
    contents,
    learning_rows,
    rows,
    same_weights,
    train,
    train_from_replay,
    weights,
)
from toy_envs import Counter, Guess, make_counter


class Trips(gym.Wrapper):
    """Calls `trouble` at its 100th step."""

    def __init__(self, env, trouble):
        super().__init__(env)
        self.trouble, self.steps = trouble, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 100:
            self.trouble()
        return super().step(action)


def interrupt():
    os.kill(os.getpid(), signal.SIGTERM)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    ("trouble", "kind"), [(interrupt, hotlap.Interrupted), (crash, MemoryError)]
)
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_a_resumed_run_equals_one_left_alone(name, trouble, kind, tmp_path):
    options = {"steps": 640, "checkpoint_every": 128, "log_every": 48, "eval_every": 320}
    whole = train(name, tmp_path / "whole", **options)
    with pytest.raises(kind):
        train(lambda: Trips(gym.make(name), trouble), tmp_path / "cut", **options)
    assert RunFolder(tmp_path / "cut").checkpoints.steps()[-1] == (128 if trouble is crash else 224)
    resumed = hotlap.resume(tmp_path / "cut", env=name, quiet=True)
    assert same_weights(weights(whole), weights(resumed))
    assert same_weights(weights(whole, "best"), weights(resumed, "best"))
    assert learning_rows(whole) == learning_rows(resumed)
    assert (whole.updates, whole.eval_mean) == (resumed.updates, resumed.eval_mean)


@pytest.mark.parametrize(
    ("name", "algo", "own"),
    [
        ("Taxi-v4", "dqn", {"n_steps": 3, "envs": 3, "target_update_interval": 50}),
        ("Pendulum-v1", "td3", {"buffer_size": 50}),
        ("Pendulum-v1", "sac", {}),
    ],
)
def test_exploration_targets_and_priorities_go_on_from_where_they_were(name, algo, own, tmp_path):
    options = {"steps": 400, "replay": "per", "eval_episodes": 0, **own}
    whole = train_from_replay(name, tmp_path / "whole", algo, **options)
    with pytest.raises(MemoryError):
        train_from_replay(lambda: Trips(gym.make(name), crash), tmp_path / "cut", algo, **options)
    resumed = hotlap.resume(tmp_path / "cut", env=name, quiet=True)
    assert same_weights(weights(whole), weights(resumed))
    assert learning_rows(whole) == learning_rows(resumed)


class OwnDice(Counter):
    """It starts each episode alike, and draws from generators that are not `np_random`."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.dice, self.old = np.random.default_rng(seed), np.random.RandomState(seed)
            self.coin = random.Random(seed)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.dice.random() + self.old.randn() + self.coin.gauss(), *rest


@pytest.mark.parametrize("length", [4, 5])
def test_an_environments_own_generators_are_part_of_its_random_state(length, tmp_path):
    options = {"learning_rate": 1e-3, "env_args": {"length": length}, "eval_episodes": 0}
    whole = train(OwnDice, tmp_path / "whole", **options)
    parts = hotlap.resume(
        train(OwnDice, tmp_path / "parts", steps=32, **options), steps=64, env=OwnDice
    )
    assert same_weights(weights(whole), weights(parts))


def test_another_algorithm_on_resume_is_told_and_recorded(out, capsys):
    class Variant(hotlap.PPO):
        pass

    hotlap.resume(train(Counter, out), algo=Variant, quiet=True)
    assert "Variant, in place of ppo" in capsys.readouterr().err
    assert [change["from"] for change in config_of(out)["record"]["changes"]] == ["ppo"]


def rates(run):
    return [row["train/learning_rate"] for row in rows(run)]


def test_extending_a_run_does_not_stretch_its_schedule(out):
    train(Counter, out, learning_rate="linear(0.003, 0.001)")
    assert hotlap.resume(out, steps=128, quiet=True).steps == 128
    assert rates(out) == pytest.approx([0.003, 0.002, 0.001, 0.001])


def test_a_rate_that_has_reached_zero_needs_another_which_is_recorded(out):
    train(Counter, out, learning_rate="linear(0.002, 0)")
    before = contents(out)
    with pytest.raises(UsageError, match="--set learning_rate="):
        hotlap.resume(out, steps=128)
    assert contents(out) == before
    hotlap.resume(out, steps=128, learning_rate="linear(0.004, 0)", quiet=True)
    assert rates(out) == pytest.approx([0.002, 0.001, 0.004, 0.002])
    changes = tomllib.loads((out / "config.toml").read_text())["record"]["changes"]
    assert {"step": 64, "setting": "steps", "from": 64, "to": 128} in changes
    assert {change["setting"] for change in changes} == {"steps", "learning_rate"}


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"hidden": [8]}, "hidden cannot change"),
        ({"envs": 3}, "envs cannot change"),
        ({"steps": 10}, "is the total"),
        ({"gama": 0.5}, "Did you mean gamma"),
        ({"env": "CartPole-v1"}, "observations of CartPole-v1"),
        ({"algo": hotlap.PPO(gamma=0.5)}, "gamma differs"),
    ],
)
def test_a_change_that_cannot_be_made_leaves_the_run_alone(options, says, guess_run):
    before = contents(guess_run)
    with pytest.raises(UsageError, match=says):
        hotlap.resume(guess_run, **options)
    assert contents(guess_run) == before


def test_a_fork_goes_on_and_the_run_stays(guess_run, out):
    before = contents(guess_run)
    fork = hotlap.resume(guess_run, steps=guess_run.steps + 32, out=out, quiet=True)
    assert contents(guess_run) == before
    assert (fork.out, fork.updates) == (out, guess_run.updates + 2)
    assert rows(fork)[:-1] == rows(guess_run)


def test_resuming_a_finished_run_trains_no_further(out, capsys):
    first = train(Guess, out, steps=50)
    again = hotlap.resume(out, quiet=True)
    assert (again.steps, again.updates, again.eval_mean) == (64, 4, first.eval_mean)
    assert "--steps extends it" in capsys.readouterr().err


def test_one_process_at_a_time_writes_a_run(guess_run):
    with RunFolder(guess_run).locked(), pytest.raises(UsageError, match="Another process"):
        hotlap.resume(guess_run)


def test_a_factory_and_an_object_argument_have_to_be_given_again(out):
    args = {"length": np.int64(3)}
    train(make_counter, out, env_args=args)
    with pytest.raises(UsageError, match="--env toy_envs:make_counter"):
        hotlap.resume(out, steps=96)
    with pytest.raises(UsageError, match="'length' was a int64"):
        hotlap.resume(out, steps=96, env=make_counter)
    assert hotlap.resume(out, steps=96, env=make_counter, env_args=args, quiet=True).steps == 96


def test_the_user_is_told_when_episodes_start_anew(out, capsys):
    def vector():
        return gym.vector.SyncVectorEnv([Counter] * 2)

    train(vector, out)
    assert hotlap.resume(out, steps=128, env=vector, quiet=True).steps >= 128
    assert "2 of the 2 episodes under way" in capsys.readouterr().err


def test_an_extended_run_works_out_its_intervals_anew(out):
    train(Counter, out)
    hotlap.resume(out, steps=640, quiet=True)
    assert [row["step"] for row in rows(out) if "eval/return" in row][2:] == [*range(128, 641, 64)]


def test_a_best_from_other_terms_is_scored_again(out):
    train(Counter, out)
    hotlap.resume(out, steps=128, env_args={"length": 2}, quiet=True)
    best = RunFolder(out).checkpoints.open("last").best
    assert (best["step"], best["score"]) == (128, 3)


def test_a_best_that_is_still_better_on_other_terms_stays(guess_run, out):
    changes = {"env_args": {"offset": -10}, "learning_rate": 10.0, "max_grad_norm": None}
    hotlap.resume(guess_run, steps=guess_run.steps + 96, out=out, quiet=True, **changes)
    best = RunFolder(out).checkpoints.open("last").best
    assert best["score"] == -45
    assert hotlap.evaluate(out).mean == -45


def test_a_run_that_is_no_longer_evaluated_has_no_best(out):
    train(Counter, out)
    hotlap.resume(out, steps=128, eval_episodes=0, quiet=True)
    assert RunFolder(out).checkpoints.open().step == 128
