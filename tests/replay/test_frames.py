"""Images come out of replay as they went in, though each frame is kept once."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from hotlap.replay.layout import Layout
from hotlap.replay.memory import ReplayMemory, Shape
from hotlap.replay.parcels import Receiver, Sender
from hotlap.runs import stored

from helpers import opened
from toy_envs import AnySpaces

GREY = Box(0, 255, (36, 36), np.uint8)


def transition_keys(batch):
    """Everything that a transition holds but its reward, as bytes."""
    leaves = *batch[0], *batch[1], batch[2]
    return [
        b"".join(np.asarray(leaf[row]).tobytes() for leaf in leaves)
        for row in range(len(leaves[0]))
    ]


def fill(envs, steps, shape, replay=None):
    """After each step, checks samples against what the environments gave."""
    replay, rng = replay or ReplayMemory(shape, 0.5), np.random.default_rng(0)
    taken, given, actions = [], set(), envs.spec.actions
    for _ in range(steps):
        action = actions.random(rng, envs.size, None)
        taken.append((envs.step(actions.decode(action)), action))
        replay.add(*taken[-1])
        going = np.ones(envs.size, bool)
        for age, (first, first_action) in enumerate(taken[: -shape.n_steps - 1 : -1]):
            going &= ~(first.terminated | first.truncated) | (age == 0)
            keys = transition_keys((first.observation, taken[-1][0].next_observation, first_action))
            given.update(np.array(keys, object)[going])
        if len(replay.storage):
            sample = replay.sample(rng, 1, 16)
            kept = shape.layout.unpack([array[0] for array in sample.arrays])
            keys = transition_keys((kept.observation, kept.next_observation, kept.action))
            assert given.issuperset(keys)
            if shape.prioritized:
                replay.prioritize(sample, rng.random((1, 16)) + 1)
    return replay, [step for step, _ in taken]


@pytest.mark.parametrize(("n_steps", "prioritized"), [(1, False), (3, True)])
def test_atari_stacks_are_the_games_across_lives_time_limits_and_the_rings_end(
    n_steps, prioritized
):
    envs = opened("ALE/Breakout-v5", 2, limit=90)
    shape = Shape(Layout(envs.spec), 100, prioritized, 2, n_steps)
    replay, steps = fill(envs, 400, shape)
    assert sum(step.terminated.sum() for step in steps) > 5
    assert sum(step.truncated.sum() for step in steps) > 5
    assert len(replay.storage) == 100


def test_a_million_atari_transitions_take_at_most_7_5_gb():
    layout = Layout(opened("ALE/Breakout-v5").spec)
    assert 7.056e9 < Shape(layout, 1_000_000, prioritized=True, envs=128).bytes <= 7.5e9


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    "env",
    [
        lambda: gym.wrappers.FrameStackObservation(AnySpaces(GREY), 3, padding_type="zero"),
        lambda: AnySpaces(Dict(a=Box(0, 1, (36, 36, 2)), b=Discrete(9), c=GREY)),
    ],
)
def test_where_episodes_are_short_it_holds_fewer_and_never_a_wrong_one(env, prioritized):
    envs = opened(env, 2)
    replay, _ = fill(envs, 700, Shape(Layout(envs.spec), 600, prioritized, 2, 2))
    assert 400 < len(replay.storage) < 600
    drawn = replay.sample(np.random.default_rng(0), 100, 200).slots
    assert len(np.unique(drawn)) == len(replay.storage)


def test_frames_that_are_not_the_stack_they_claim_to_be_are_kept_whole():
    class Scrambled(gym.ObservationWrapper):
        def observation(self, observation):
            return self.np_random.permutation(observation)

    envs = opened(lambda: Scrambled(gym.wrappers.FrameStackObservation(AnySpaces(GREY), 3)))
    assert envs.spec.observations.fields[0].stacked
    replay, _ = fill(envs, 200, Shape(Layout(envs.spec), 100))
    assert 30 < len(replay.storage) < 100


def test_a_restored_replay_goes_on_as_the_saved_one_does():
    envs = opened(lambda: gym.wrappers.FrameStackObservation(AnySpaces(GREY), 3), 2)
    shape = Shape(Layout(envs.spec), 300, True, 2, 3)
    first, second, arrays = fill(envs, 251, shape)[0], ReplayMemory(shape, 0.5), {}
    second.restore(stored.insert_arrays(stored.extract_arrays(first.save(), arrays), arrays))
    for _ in range(5):
        step = envs.step(np.zeros(2, int))
        for replay in (first, second):
            replay.add(step, np.zeros((2, 1), np.int32))
    samples = [replay.sample(np.random.default_rng(0), 1, 500) for replay in (first, second)]
    assert all(map(np.array_equal, samples[0].arrays, samples[1].arrays))


def whole_keys(storage, layout, since=0):
    slots = storage.slots_of(max(since, storage.oldest), storage.added)
    kept = layout.unpack(storage.take(slots))
    numbers = np.stack([kept.reward, kept.discount], 1)
    return transition_keys((kept.observation, (*kept.next_observation, numbers), kept.action))


@pytest.mark.parametrize(("n_steps", "capacity"), [(6, 2000), (3, 150), (1, 4)])
def test_parcels_give_the_transitions_that_steps_do_however_late_they_come(n_steps, capacity):
    actors = [opened("ALE/Breakout-v5", 2, limit=limit, args={"size": 36}) for limit in (90, 70)]
    layout, rng = Layout(actors[0].spec), np.random.default_rng(0)
    replay = ReplayMemory(Shape(layout, capacity, False, 4, n_steps), 0.5)
    own = [ReplayMemory(Shape(layout, 2000, False, 2, n_steps), 0.5) for _ in actors]
    senders = [Sender(layout, n_steps, 0.5, 2, 8) for _ in actors]
    receivers, expected, sent = [Receiver(replay.storage) for _ in actors], [], 0
    for turn, who in enumerate([0, 1] * 6 + [0] * 12 + [1, 0] * 6):
        if turn == 30:  # It dies, and another numbers its frames from 0.
            actors[who].reset([5, 6])
            senders[who] = Sender(layout, n_steps, 0.5, 2, 8)
            own[who] = ReplayMemory(Shape(layout, 2000, False, 2, n_steps), 0.5)
        before = own[who].storage.added
        for action in rng.integers(4, size=(8, 2, 1), dtype=np.int32):
            step = actors[who].step(action[:, 0])
            for taker in (own[who], senders[who]):
                taker.add(step, action)
        receivers[who].add(parcel := senders[who].take())
        expected += whole_keys(own[who].storage, layout, before)
        sent += len(parcel.pictures[0].pixels)
        if capacity < 2000 or turn == 35:
            assert whole_keys(replay.storage, layout) == expected[-len(replay.storage) :]
    assert sent < (1.6 + n_steps / 8) * len(expected), "whole stacks would be 8 for each"
    if capacity == 2000:
        assert len(replay.storage) == len(expected)
        assert replay.storage.save()["frames"][0]["added"] < 1.15 * 36 * 16


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_smaller_replay_takes_over_only_whole_transitions(prioritized):
    envs = opened(lambda: AnySpaces(GREY))
    shape = Shape(Layout(envs.spec), 50, prioritized)
    large, steps = fill(envs, 70, shape)
    small = ReplayMemory(shape._replace(capacity=9), 0.5)
    small.restore(large.save())
    sample = small.sample(np.random.default_rng(0), 1, 200)
    kept = shape.layout.unpack([array[0] for array in sample.arrays])
    found = {a.tobytes() + b.tobytes() for a, b in zip(*kept[0], *kept[4], strict=True)}
    newest = steps[-len(small.storage) :]
    assert len(newest) > 5
    assert found == {x.observation[0].tobytes() + x.next_observation[0].tobytes() for x in newest}
