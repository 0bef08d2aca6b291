"""Job scheduling: a worked example of action masks, with two baselines."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, Any]

_MAX_TIME = 4.0
"""Times in the observation are clipped to this, so that its space has bounds."""


class JobScheduling(gym.Env):
    """Jobs arrive one by one, and each goes to the queue of a machine that can run its type.

    Machines differ in speed from type to type. A job that ends by its deadline earns 1; a late
    one costs its lateness, up to 1. A job of average size takes one unit of time at speed 1.
    """

    def __init__(
        self, machines: int = 30, types: int = 5, jobs: int = 200, load: float = 0.9
    ) -> None:
        if not (1 <= types <= machines and jobs >= 1 and load > 0):
            raise ValueError("it needs a job, a positive load, and a machine for each type")
        # The machines are the same in every episode, so a policy can learn them.
        rng = np.random.default_rng(0)
        self.can_run = rng.random((types, machines)) < 0.3
        self.can_run[np.arange(machines) % types, np.arange(machines)] = True
        self.speed = 2.0 ** rng.uniform(-1.5, 1.5, (types, machines))
        self._jobs, self._gap = jobs, 1 / (load * machines)
        self.action_space = spaces.Discrete(machines)
        self.observation_space = spaces.Dict(
            type=spaces.Discrete(types),
            size=spaces.Box(0.5, 1.5, (1,)),
            deadline=spaces.Box(0, _MAX_TIME, (1,)),
            backlog=spaces.Box(0, _MAX_TIME, (machines,)),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._backlog = np.zeros(self.speed.shape[1])
        self._placed = 0
        return self._next_job()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self.can_run[self._type, action]:
            raise ValueError(f"machine {action} cannot run a job of type {self._type}")
        self._backlog[action] += self._size / self.speed[self._type, action]
        lateness = float(self._backlog[action] - self._deadline)
        reward = 1.0 if lateness <= 0 else -min(lateness, 1.0)
        self._placed += 1
        self._backlog = np.maximum(self._backlog - self.np_random.exponential(self._gap), 0)
        observation, info = self._next_job()
        # Jobs would go on arriving, so the episode is truncated and not terminated.
        cut = self._placed == self._jobs
        return observation, reward, False, cut, info | {"on_time": lateness <= 0}

    def _next_job(self) -> tuple[Observation, dict[str, Any]]:
        self._type = int(self.np_random.integers(len(self.speed)))
        self._size = self.np_random.uniform(0.5, 1.5)
        self._deadline = self._size * self.np_random.uniform(0.8, 1.6)
        observation = {
            "type": self._type,
            "size": np.array([self._size], np.float32),
            "deadline": np.array([self._deadline], np.float32),
            "backlog": np.minimum(self._backlog, _MAX_TIME).astype(np.float32),
        }
        return observation, {"action_mask": self.can_run[self._type].copy()}


def first_free(observation: Observation, mask: np.ndarray) -> int:
    """The first idle machine that can run the job, or else the one that will be idle soonest."""
    return int(np.where(mask, observation["backlog"], np.inf).argmin())


def random_legal(observation: Observation, mask: np.ndarray) -> int:
    """Any machine that can run the job. The job's own random size decides, so scores repeat."""
    rng = np.random.default_rng(observation["size"].view(np.uint32))
    return int(rng.choice(np.flatnonzero(mask)))
