"""Logged episodes as a source of batches for an ordinary learner."""

from typing import Any

import numpy as np

from hotlap.algos.off_policy import Sampled
from hotlap.algos.records import Rates, Replay
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Rollout
from hotlap.replay.layout import Layout, Transitions
from hotlap.roles.batches import Batches
from hotlap.spaces.spec import Spec


def transitions(dataset: Demonstrations, numbers: np.ndarray, data: Replay) -> Transitions:
    """The n-step transitions that begin at these steps. Only a termination stops the bootstrap."""
    last, reward = dataset.window(numbers, data.n_steps, data.gamma)
    x, action = dataset.steps(numbers, last), dataset.action.take(numbers, 0)
    discount = np.where(x.terminated, 0, data.gamma ** (last - numbers + 1)).astype(np.float32)
    after = x.next_observation, x.next_mask
    return Transitions(x.observation, action, reward, discount, *after, mask=x.mask)


class DatasetTransitions(Batches):
    """Batches for `size` gradient steps, laid out as from replay, sampled from a dataset.

    The episodes in `without` are never sampled.
    """

    envs = 1

    def __init__(
        self, dataset: Demonstrations, data: Replay, spec: Spec, size: int, without: Any = ()
    ) -> None:
        self._dataset, self._data, self.size = dataset, data, size
        self._layout = Layout(spec, masks=data.masks)
        self._numbers = dataset.numbers(np.setdiff1d(np.arange(len(dataset.starts)), without))

    def example(self) -> Sampled:
        return self.take(np.random.default_rng(0), {})

    def take(self, rng: np.random.Generator, rates: Rates) -> Sampled:
        shape, layout = (self.size, self._data.batch_size), self._layout
        drawn = (rng.random(shape) * len(self._numbers)).astype(np.intp).ravel()
        x = transitions(self._dataset, self._numbers[drawn], self._data)
        images = (np.stack([x.observation[i], x.next_observation[i]], 1) for i in layout.images)
        arrays = tuple(a.reshape(*shape, *a.shape[1:]) for a in (*layout.pack(x, np), *images))
        return Sampled(
            layout, arrays, None, np.ones(shape, bool) if self._data.demonstrations else None
        )


class DatasetRollouts(Batches):
    """Rollouts in which each column cycles through the episodes, and keeps its recurrent state."""

    def __init__(self, dataset: Demonstrations, length: int, envs: int, carry_size: int) -> None:
        self._dataset, self._length, self.envs, self.size = dataset, length, envs, envs
        # Without recurrent state, columns may start mid-episode, so they differ even with one
        # episode.
        places = dataset.starts if carry_size else np.arange(len(dataset))
        self._places = places[np.arange(envs) * len(places) // envs]
        self._carry = np.zeros((envs, carry_size), np.float32) if carry_size else None

    def example(self) -> Rollout:
        numbers = (self._places + np.arange(self._length)[:, None]) % len(self._dataset)
        steps = self._dataset.steps(numbers)._asdict()
        del steps["episodes"]
        action = self._dataset.action[numbers]
        return Rollout(**steps, action=action, held_noise=None, carry=self._carry)

    def learned(self, output: Any) -> None:
        # The output is the carry before the last step, so that step is also the next one's first.
        self._places = self._places + max(self._length - 1, 1)
        self._carry = None if output is None else output.reshape(self.envs, -1)
