import functools
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from hotlap.replay.layout import Layout
from hotlap.replay.memory import ReplayMemory, Shape
from hotlap.replay.storage import Storage
from hotlap.replay.windows import Windows

from helpers import opened
from toy_envs import AnySpaces, Counter, Masked


def stored(envs, steps, length=1, capacity=1000):
    """What replay holds after some steps, with a discount of 0.5, and the steps themselves."""
    layout, windows, rng = Layout(envs.spec), Windows(length, 0.5), np.random.default_rng(0)
    storage, taken, actions = Storage(layout, capacity, in_flight=0), [], []
    for _ in range(steps):
        actions.append(envs.spec.actions.random(rng, envs.size, envs.mask))
        taken.append(envs.step(envs.spec.actions.decode(actions[-1])))
        for transitions in windows.push(taken[-1], actions[-1]):
            storage.add(transitions)
    return layout.unpack(storage.take(np.arange(len(storage)))), taken


def distinct(kept):
    columns = kept.observation[0][:, 0], kept.reward, kept.discount, kept.next_observation[0][:, 0]
    return set(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (1, [(0, 1, 0.5, 1), (1, 2, 0.5, 2), (2, 3, 0.5, 3)]),
        (2, [(0, 2, 0.25, 2), (1, 3.5, 0.25, 3), (2, 3, 0.5, 3)]),
        (5, [(0, 2.75, 0.125, 3), (1, 3.5, 0.25, 3), (2, 3, 0.5, 3)]),
    ],
)
def test_a_return_ends_with_its_episode_and_only_termination_stops_the_bootstrap(
    length, expected, truncate, mode
):
    env = functools.partial(Counter, truncate=truncate)
    envs = opened(SyncVectorEnv([env] * 2, autoreset_mode=mode) if mode else env, 2)
    kept, steps = stored(envs, 12, length)
    assert distinct(kept) == {
        (before, reward, discount * (truncate or after < 3), after)
        for before, reward, discount, after in expected
    }
    assert len(kept.reward) == sum(step.valid.sum() for step in steps)


def test_environments_whose_episodes_end_at_different_steps_are_kept_apart():
    kept, _ = stored(opened(SyncVectorEnv([lambda: Counter(1), lambda: Counter(4)])), 20, 3)
    long = {(0, 2.75, 0.125, 3), (1, 4.5, 0, 4), (2, 5, 0, 4), (3, 4, 0, 4)}
    assert distinct(kept) == {(0, 1, 0, 1)} | long


def test_the_next_mask_is_that_of_the_state_after_n_steps():
    kept, _ = stored(opened(Masked, args={"truncate": True}), 10, 2)
    for after, mask in zip(kept.next_observation[0][:, 0], kept.next_mask, strict=True):
        assert set(np.flatnonzero(mask)) == {after % 4, (after + 1) % 4}
    assert len(kept.reward) == 10


def test_the_ring_keeps_the_newest_of_every_kind_of_leaf_exactly():
    space = Dict(
        a=Box(-1, 1, (2, 2)), b=Box(-128, 127, (3,), np.int8), c=Discrete(9), d=MultiBinary(2)
    )
    kept, steps = stored(opened(AnySpaces, 3, args={"observations": space}), 4, capacity=7)
    numbers = [7, 8, 9, 10, 11, 5, 6]
    for name in ("observation", "next_observation"):
        given = zip(*(getattr(step, name) for step in steps), strict=True)
        for leaf, parts in zip(getattr(kept, name), given, strict=True):
            np.testing.assert_array_equal(leaf, np.concatenate(parts)[numbers], strict=True)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("env", "capacity", "raw"),
    [("HalfCheetah-v5", 100_000, 4 * (17 + 6 + 1 + 1 + 17)), ("ALE/Pong-v5", 20_000, 84 * 84)],
)
def test_the_memory_worked_out_beforehand_is_what_replay_takes(env, capacity, raw, prioritized):
    shape = Shape(Layout(opened(env).spec), capacity, prioritized)
    tracemalloc.start()
    try:
        replay = ReplayMemory(shape, 1)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken == pytest.approx(shape.bytes, rel=0.01)
    assert raw <= shape.bytes / replay.storage.capacity < 1.1 * raw


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_further_column_keeps_the_value_of_a_transitions_first_step(n_steps):
    with opened(Counter) as envs:
        layout = Layout(envs.spec, extras=(("goal", (2,), "float32"), ("won", (), "bool")))
        memory = ReplayMemory(Shape(layout, 100, n_steps=n_steps), 0.5)
        for _ in range(6):
            seen = envs.observation[0]
            extras = np.hstack([seen, -seen]), seen[:, 0] == 1
            action = envs.spec.actions.zeros(1)
            memory.add(envs.step(envs.spec.actions.decode(action)), action, extras)
    kept = layout.unpack(memory.storage.take(np.arange(len(memory.storage))))
    (seen,), (goal, won) = kept.observation, kept.extras
    assert set(seen[:, 0]) == {0, 1, 2}
    np.testing.assert_array_equal(goal, np.hstack([seen, -seen]))
    np.testing.assert_array_equal(won, seen[:, 0] == 1)
