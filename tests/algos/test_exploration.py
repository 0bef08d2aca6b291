"""Exploration noise that is correlated in time."""

import gymnasium as gym
import jax
import numpy as np
import pytest

import hotlap
from hotlap.nets.noise import KeyedGenerator
from hotlap.roles.exploration import (
    autocorrelation,
    has_event,
    is_more_than_a_cost,
    repeated,
    run_lengths,
)

from helpers import rows, same_weights, stop_at_step, train, train_from_replay, weights

CAR = "MountainCarContinuous-v0"


class Given:
    """A generator whose uniform numbers are these."""

    def __init__(self, numbers):
        self.numbers = np.float32(numbers)

    def random(self, shape, dtype):
        return self.numbers.reshape(shape)


def test_run_lengths_by_hand():
    # 1/2, 1/6 and 1/12, over their sum of 3/4: the chances of 1, 2 and 3 are 6/9, 2/9 and 1/9.
    uniform = np.float32([0, 0.66, 0.67, 0.88, 0.89, 1 - 2**-24])
    assert run_lengths(uniform, 3).tolist() == [1, 1, 2, 2, 3, 3]
    assert run_lengths(uniform, 1).tolist() == [1] * 6


def test_a_run_goes_on_from_one_call_to_the_next():
    one, two, three = 0, 0.7, 0.9
    rng = Given([[three, one, one, one], [one, one, two, one]])
    drawn = np.float32([[10, 20], [11, 21], [12, 22], [13, 23]])
    kept, last = repeated(rng, drawn, np.float32([[2, 7], [0, 8]]), 3)
    assert kept.T.tolist() == [[7, 7, 10, 10], [20, 21, 22, 22]]
    assert last.tolist() == [[1, 10], [0, 22]]


@pytest.mark.parametrize("steps", [1, 50])
@pytest.mark.parametrize("keyed", [False, True])
def test_each_step_keeps_its_distribution_and_no_run_is_too_long(steps, keyed):
    def turn(source, last):
        rng = KeyedGenerator(source) if keyed else source
        return repeated(rng, rng.standard_normal((steps, 400, 2), np.float32), last, 3.0)

    call, last, turns = jax.jit(turn) if keyed else turn, np.zeros((400, 3), np.float32), []
    for seed in range(100 // steps):
        drawn, last = call(jax.random.key(seed) if keyed else np.random.default_rng(seed), last)
        turns.append(drawn)
    drawn = np.concatenate(turns)
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, 1), abs=0.02)
    # The mean run is 13/9 steps, of which 4/9 have the same draw one step later, and 1/9 two.
    same = [(drawn[lag:] == drawn[:-lag]).mean() for lag in (1, 2, 3)]
    assert same == pytest.approx([4 / 13, 1 / 13, 0], abs=0.01)


@pytest.mark.parametrize(
    ("trainer", "algo", "name"),
    [(train, "ppo", "sparse_noise_repeat"), (train_from_replay, "sac", "noise_repeat")],
)
def test_a_resume_is_exact_within_a_run(trainer, algo, name, tmp_path):
    options = {name: 1000, "envs": 8, "steps": 512, "log_every": 256, "eval_episodes": 0}
    whole = trainer(CAR, tmp_path / "whole", algo, **options)
    trainer(CAR, tmp_path / "cut", algo, callback=stop_at_step(256), **options)
    assert same_weights(weights(whole), weights(hotlap.resume(tmp_path / "cut", quiet=True)))


@pytest.mark.parametrize("unit", [1, 1e-20, 1e30])
def test_autocorrelation_by_hand(unit):
    def of(*rewards):
        return autocorrelation(unit * np.float32(rewards)[:, None])

    # Less their mean these are -3, -1, 1 and 3 halves, so it is (3 - 1 + 3) / (9 + 1 + 1 + 9).
    assert of(1, 2, 3, 4) == pytest.approx(1 / 4)
    assert of(1, 2, 1, 2) == pytest.approx(-3 / 4)
    assert of(0.1, 0.1, 0.1) == of(5) == 0


def test_an_event_is_a_reward_that_does_not_go_on():
    # Nothing; a cost for each step; a prize; a cost that an end stops; an end with no reward; and
    # a cost with the padding of a reset after it.
    reward = np.float32([[0, 0, 0], [-1, -1, -1], [0, 5, 0], [-1, -1, -1], [0, 0, 0], [-1, 0, -1]])
    terminated, valid = np.zeros((3, 6), bool), np.ones((3, 6), bool)
    terminated[2, 3:5], valid[1, 5] = True, False
    assert has_event(reward.T, terminated, valid).nonzero()[0].tolist() == [2, 3]


@pytest.mark.parametrize("unit", [1, 1e-20, 1e30])
def test_a_dense_reward_is_told_from_a_cost_of_actions(unit):
    rng = np.random.default_rng(0)
    action, goal = rng.standard_normal((2, 128, 2), np.float32)
    force, rare = action.clip(-1, 1), rng.random(128) < 0.1
    sparse = np.full(128, -1), -1 - 99 * rare, -(force**2).sum(-1), -1 - abs(force) @ [1, 3]
    dense = -((force - goal) ** 2).sum(-1), force[:, 0] + goal[:, 0]
    reward = unit * np.float32([*sparse, *dense]).T
    found = is_more_than_a_cost(reward, np.stack([action] * 6, 1))
    assert found.nonzero()[0].tolist() == [4, 5]


class Aim(gym.Env):
    """The goal is drawn anew at each step, so its rewards do not correlate."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        reward = -self.pay * abs(action - self.goal).item()
        return self.reset()[0], reward, False, False, {}


def test_an_entropy_bonus_does_not_widen_the_noise_before_the_first_reward(out):
    train(lambda: Aim(pay=0), out, ent_coef=0.01, log_std_init=0, eval_episodes=0)
    assert rows(out)[-1]["train/entropy"] == pytest.approx(np.log(2 * np.pi * np.e) / 2, abs=1e-5)


class Late(gym.Env):
    """The first copy is rewarded at its step 200. Each copy's actions are kept."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(50)

    def __init__(self, played):
        self.actions, self.played = [], played

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if not self.actions:
            self.played.append(self.actions)
        self.actions.append(action)
        return (
            0,
            float(self.actions is self.played[0] and len(self.actions) == 200),
            False,
            False,
            {},
        )


def test_each_environment_searches_from_its_second_rollout_until_it_is_rewarded(out):
    played = []
    options = {"n_steps": 128, "steps": 1024, "log_every": 256, "eval_episodes": 0}
    train(lambda: Late(played), out, sparse_noise_repeat=10, **options)
    repeats = [(np.diff(np.reshape(actions, (4, 128))) == 0).mean(1) > 0.3 for actions in played]
    assert np.array(repeats).tolist() == [[False, True, False, False], [False, True, True, True]]
    # The policy stands still until the first reward.
    assert [row["train/policy_loss"] != 0 for row in rows(out)[:2]] == [False, True]


@pytest.mark.parametrize("env", ["Pendulum-v1", Aim])
def test_dense_rewards_are_learned_as_if_there_were_no_search(env, tmp_path):
    runs = [
        weights(train(env, tmp_path / x, sparse_noise_repeat=x, eval_episodes=0))
        for x in ("100", "none")
    ]
    assert same_weights(*runs)


@pytest.mark.parametrize("compiler", ["native", "xla"])
def test_a_cost_of_actions_does_not_stop_the_search_in_jax(compiler, out):
    options = {"steps": 30_000, "eval_every": 0, "eval_episodes": 2, "compiler": compiler}
    assert hotlap.train(f"gymnax/{CAR}", out=out, quiet=True, **options).eval_mean > 80
