"""From a log's arrays to its spaces and transitions."""

import tracemalloc

import numpy as np
import pytest

from hotlap import IQL
from hotlap.datasets import reading
from hotlap.envs.base import Options
from hotlap.roles.datasets import DatasetTransitions, transitions

from helpers import SIX


def dataset_of(**arrays):
    np.savez("log.npz", **arrays)
    return reading.read("log.npz", reading.spec_of("log.npz", Options()), None)


def test_n_step_transitions_stay_within_their_episodes_and_none_is_held_out():
    number = np.arange(7)
    ends = {"terminations": number == 2, "truncations": number == 6}
    spec, dataset = dataset_of(
        observations=number[:, None] * 1.0, actions=number % 2, rewards=number + 1, **ends
    )
    data = IQL(n_steps=2, gamma=0.5, batch_size=50).data()
    found = transitions(dataset, np.arange(len(dataset)), data)
    assert found.reward.tolist() == [2, 3.5, 3, 6.5, 8, 6]
    assert found.discount.tolist() == [0.25, 0, 0, 0.25, 0.25, 0.5]
    assert found.next_observation[0][found.discount > 0, 0].tolist() == [2, 5, 6, 6]
    layout, (table,), *_ = DatasetTransitions(dataset, data, spec, 1, without=[1]).example()
    assert set(layout.unpack(table[None, 0]).observation[0][:, 0]) == {0, 1, 2}


def test_a_long_log_is_read_in_little_more_ram_than_it_is_kept_in():
    seen = np.random.default_rng(0).random((100_001, 60), np.float32)
    rest = {
        "actions": seen[1:, :2],
        "rewards": seen[1:, 0],
        "dones": np.arange(1, 100_001) % 500 == 0,
    }
    np.savez("log.npz", observations=seen[:-1], next_observations=seen[1:], **rest)
    tracemalloc.start()
    _, dataset = reading.read("log.npz", reading.spec_of("log.npz", Options()), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.4 * seen.nbytes
    assert np.array_equal(dataset.steps(np.arange(100_000)).next_observation[0], seen[1:])


@pytest.mark.parametrize(
    ("arrays", "spaces"),
    [
        (
            {"observations": np.arange(6), "actions": np.arange(6)[:, None] - 1},
            "one of 6|one of 6, from [-1]|None",
        ),
        ({"actions": np.arange(6) % 3 * 1.0, "masks": np.ones(6)}, "numbers (2,)|one of 3|None"),
        (
            {"action_mask": np.ones((6, 5)), "infos": np.array([{}] * 6)},
            "numbers (2,)|one of 5|action mask",
        ),
        ({"actions": np.arange(12).reshape(6, 2) % 3}, "numbers (2,)|one of 3 x 3|None"),
        (
            {"actions": np.asfortranarray(np.arange(12).reshape(6, 2) / 2)},
            "numbers (2,)|numbers (2,) from [0, 0.5] to [5, 5.5]|None",
        ),
        (
            {"observations": np.full((6, 3, 40, 40), 0.5)},
            "image (3, 40, 40), channels first|one of 2|None",
        ),
        (
            {
                "observations": None,
                "obs.day": np.arange(6),
                "obs.note": ["a"] * 6,
                "obs.mask": np.ones((6, 4), bool),
            },
            "day: numbers (1,); mask: flags (4,)|one of 4|observation['mask']",
        ),
    ],
)
def test_spaces_are_inferred_from_the_arrays(arrays, spaces):
    spec, dataset = dataset_of(**{k: x for k, x in (SIX | arrays).items() if x is not None})
    assert f"{spec.observations}|{spec.actions}|{spec.mask}" == spaces
    assert len(dataset) == 6


def test_a_goal_that_is_only_a_next_observation_is_a_state():
    states = {"observations": np.arange(6) % 3, "next_observations": np.array([1, 2, 0, 1, 2, 9])}
    spec, dataset = dataset_of(**SIX | states)
    assert (str(spec.observations), len(dataset)) == ("one of 10", 6)
