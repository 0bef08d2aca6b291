"""Tiny environments, each of which fails for one kind of mistake."""

import abc
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

GAMMA = 0.9


class Probe(gym.Env, abc.ABC):
    """The observation is one number. The action is a side, -1 or 1.

    Discrete actions 0 and 1 are the two sides. A continuous action lies between them.
    """

    values: ClassVar[dict[float, float]]
    """The value of each observation under the best policy, with a discount of 0.9."""

    best_sides: ClassVar[dict[float, int]] = {}
    """The best side for each observation, where it matters."""

    starts: ClassVar[tuple[float, ...]] = (0.0,)
    time_limit: ClassVar[int | None] = None

    def __init__(self, continuous: bool = False) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (1,))
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)

    @abc.abstractmethod
    def outcome(self, seen: float, side: float) -> tuple[float, float | None]:
        """The reward and the next observation, which is None if the episode terminates."""

    def side(self, action: Any) -> float:
        discrete = isinstance(self.action_space, gym.spaces.Discrete)
        return 2.0 * int(action) - 1 if discrete else float(action[0])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._seen = self.starts[self.np_random.integers(len(self.starts))]
        self._steps = 0
        return np.array([self._seen], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, following = self.outcome(self._seen, self.side(action))
        self._seen = self._seen if following is None else following
        self._steps += 1
        truncated = self._steps == self.time_limit
        return np.array([self._seen], np.float32), reward, following is None, truncated, {}


class ConstantReward(Probe):
    """One step, reward 1. Fails if the value's loss or the optimiser is wrong."""

    values: ClassVar = {0.0: 1.0}

    def outcome(self, seen: float, side: float) -> tuple[float, None]:
        return 1.0, None


class ObservationReward(Probe):
    """One step, whose reward is the observation. Fails if the two are misaligned."""

    starts = (-1.0, 1.0)
    values: ClassVar = {-1.0: -1.0, 1.0: 1.0}

    def outcome(self, seen: float, side: float) -> tuple[float, None]:
        return seen, None


class Discounting(Probe):
    """Three steps, and reward 1 after the last. Fails if the discount is wrong."""

    starts = (-1.0,)
    values: ClassVar = {-1.0: GAMMA**2, 0.0: GAMMA, 1.0: 1.0}

    def outcome(self, seen: float, side: float) -> tuple[float, float | None]:
        return (1.0, None) if seen == 1 else (0.0, seen + 1)


class ActionReward(Probe):
    """One step, whose reward is the side. Fails if the policy's update is wrong."""

    values: ClassVar = {0.0: 1.0}
    best_sides: ClassVar = {0.0: 1}

    def outcome(self, seen: float, side: float) -> tuple[float, None]:
        return side, None


class ActionAndObservationReward(Probe):
    """One step, in which the side must match the observation. Fails if samples are mixed up."""

    starts = (-1.0, 1.0)
    values: ClassVar = {-1.0: 1.0, 1.0: 1.0}
    best_sides: ClassVar = {-1.0: -1, 1.0: 1}

    def outcome(self, seen: float, side: float) -> tuple[float, None]:
        return seen * side, None


class TimeLimit(Probe):
    """Reward 1 for ever, cut off after five steps. Fails if a time limit stops the bootstrap.

    The first observation of an episode gives no reward, so it also fails if the bootstrap uses the
    next episode's first observation in place of this one's last.
    """

    starts = (-1.0,)
    time_limit = 5
    values: ClassVar = {-1.0: GAMMA / (1 - GAMMA), 1.0: 1 / (1 - GAMMA)}

    def outcome(self, seen: float, side: float) -> tuple[float, float]:
        return max(seen, 0.0), 1.0


PROBES: tuple[type[Probe], ...] = (
    ConstantReward,
    ObservationReward,
    Discounting,
    ActionReward,
    ActionAndObservationReward,
    TimeLimit,
)
