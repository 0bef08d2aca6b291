import math

import numpy as np
import pytest

from hotlap.replay.layout import Layout, Transitions
from hotlap.replay.memory import ReplayMemory, Shape
from hotlap.replay.priorities import SumTree

from helpers import opened
from toy_envs import Counter


def numbered(*numbers):
    """Transitions whose reward says which they are."""
    x = np.float32(numbers)
    return Transitions((x[:, None],), np.zeros((len(x), 1)), x, x, (x[:, None],), None)


def replay_of(capacity, priorities):
    replay = ReplayMemory(Shape(Layout(opened(Counter).spec), capacity, prioritized=True), gamma=1)
    replay.storage.add(numbered(*range(len(priorities))))
    everything = replay.sample(np.random.default_rng(0), 1, 1)._replace(
        slots=np.arange(len(priorities))
    )
    replay.prioritize(everything, np.float32(priorities))
    return replay


def frequencies(replay):
    slots = replay.sample(np.random.default_rng(0), 2000, 50).slots
    return np.bincount(slots.ravel(), minlength=replay.storage.capacity) / slots.size


@pytest.mark.parametrize("capacity", [3, 6, 100_000])
def test_frequencies_follow_the_priorities_and_no_empty_slot_is_drawn(capacity):
    found = frequencies(replay_of(capacity, [1, 1, 100]))
    np.testing.assert_allclose(found[:3], np.array([1, 1, 100]) / 102, atol=1e-3)
    assert not found[3:].any()


def test_uniform_sampling_draws_every_filled_slot_alike():
    replay = ReplayMemory(Shape(Layout(opened(Counter).spec), 8, prioritized=False), gamma=1)
    replay.storage.add(numbered(0, 1, 2, 3))
    np.testing.assert_allclose(frequencies(replay), [0.25] * 4 + [0] * 4, rtol=0.03)


def test_importance_weights_undo_the_priorities():
    sample = replay_of(4, [1, 4, 16]).sample(np.random.default_rng(0), 1, 210, beta=0.5)
    np.testing.assert_allclose(sample.weights, np.array([1, 1 / 2, 1 / 4])[sample.slots])


def test_a_new_transition_has_the_highest_priority_so_far():
    replay = replay_of(4, [1, 7, 2])
    replay.storage.add(numbered(3))
    np.testing.assert_allclose(frequencies(replay), np.array([1, 7, 2, 7]) / 17, atol=2e-3)


def test_a_priority_for_a_slot_that_was_overwritten_is_dropped():
    replay = replay_of(3, [2, 2, 2])
    sample = replay.sample(np.random.default_rng(0), 1, 3)
    replay.storage.add(numbered(3))
    replay.prioritize(sample, np.float32([[1e-6, 1, 1]]))
    np.testing.assert_allclose(frequencies(replay), [0.5, 0.25, 0.25], atol=5e-3)


def test_totals_do_not_drift_over_a_million_updates_with_repeated_slots():
    rng, tree, naive = np.random.default_rng(0), SumTree(20_000), np.zeros(20_000, np.float32)
    for _ in range(2000):
        slots = rng.integers(10_000, size=500)
        priorities = np.float32(10 ** rng.uniform(-6, 6, 500))
        tree.set(slots, priorities)
        naive[slots] = priorities
    assert tree.total == pytest.approx(math.fsum(naive), rel=1e-6)
    tree.set(np.arange(10_000), 1e-6)
    assert tree.total == pytest.approx(1e-2, rel=1e-6)
    assert tree.find(np.array([0, 0.50005, 1])).tolist() == [0, 5000, 9999]


def test_the_tree_finds_what_a_running_total_does():
    rng, tree = np.random.default_rng(1), SumTree(50_000)
    priorities = rng.integers(0, 4, 50_000).astype(np.float32)
    tree.set(np.arange(50_000), priorities)
    shares, ends = rng.random(10_000), np.cumsum(priorities, dtype=float)
    assert np.array_equal(tree.find(shares), np.searchsorted(ends, shares * ends[-1], "right"))
