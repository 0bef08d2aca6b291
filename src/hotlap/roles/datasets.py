"""Logged episodes as a source of batches for an ordinary learner."""

from typing import Any

import numpy as np

from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Rollout
from hotlap.roles.batches import Batches


class DatasetRollouts(Batches):
    """Each column goes round and round the episodes, and keeps its recurrent state as it does."""

    def __init__(self, dataset: Demonstrations, length: int, envs: int, carry_size: int) -> None:
        self._dataset, self._length, self.envs, self.size = dataset, length, envs, envs
        # Without a state they may begin anywhere, and so differ even if there is one episode.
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
