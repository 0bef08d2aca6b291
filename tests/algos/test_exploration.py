"""Exploration noise that is correlated in time."""

import jax
import numpy as np
import pytest

import hotlap
from hotlap.nets.noise import KeyedGenerator
from hotlap.roles.exploration import repeated, run_lengths

from helpers import same_weights, stop_at_step, train, train_from_replay, weights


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


@pytest.mark.parametrize(("trainer", "algo"), [(train, "ppo"), (train_from_replay, "sac")])
def test_a_resume_is_exact_within_a_run(trainer, algo, tmp_path):
    options = {"noise_repeat": 1000, "envs": 8, "steps": 256, "log_every": 128, "eval_episodes": 0}
    whole = trainer("Pendulum-v1", tmp_path / "whole", algo, **options)
    trainer("Pendulum-v1", tmp_path / "cut", algo, callback=stop_at_step(128), **options)
    assert same_weights(weights(whole), weights(hotlap.resume(tmp_path / "cut", quiet=True)))
