"""The Buffer: it receives an actor's steps, and says when the learner's update is due."""

import abc
from collections.abc import Iterable
from typing import Any

import numpy as np

from hotlap.algos.records import Rates
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.episodes import Episode
from hotlap.roles.actor import ActorStep


class Batches(abc.ABC):
    """What a learner sees of a buffer. `size` is that of the algorithm's `update_noise`."""

    envs, size, steps = 0, 1, 0

    @abc.abstractmethod
    def example(self) -> Any:
        """A batch of the right shapes."""

    def take(self, rng: np.random.Generator, rates: Rates) -> Any:
        return self.example()

    def learned(self, output: np.ndarray | None) -> None:  # noqa: B027
        """Called after the update on the last batch, with that update's output."""


class Buffer(Batches):
    """`turn` is the number of steps to collect next in each environment.

    They are random while `warming_up`. A buffer that `takes_joined` does not need their order, and
    accepts them from `collect_joined`.
    """

    turn: int
    longest_turn: int
    warming_up = is_due = takes_joined = False
    pending = 0
    """Gradient steps that are due but not yet taken. Each update takes `size` of them."""
    filled_at = 0
    """The step from which the buffer is sure to hold a transition."""

    def earned(self, before: int, now: int) -> int:
        """The gradient steps that fall due between two step counts of the run."""
        return self.size

    def move_to(self, steps: int, pending: int) -> None:
        self.steps, self.pending = steps, pending

    @abc.abstractmethod
    def add(self, taken: Iterable[ActorStep]) -> list[Episode]:
        """Returns the episodes that ended. It may stop early, when an update falls due."""

    def demonstrate(self, demonstrations: Demonstrations) -> None:
        """Add demonstrations before the first step. Only a replay buffer keeps them."""

    def save(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def restore(self, saved: dict[str, Any], restarted: np.ndarray) -> None:
        """`restarted` marks the environments whose episodes will not go on."""
        self.steps = saved["steps"]


class Contributions(Batches):
    """The outputs of asynchronous workers, as `rows` for the algorithm to absorb."""

    def __init__(self, workers: int, width: int) -> None:
        self.rows = np.zeros((workers, width), np.float32)

    def example(self) -> np.ndarray:
        return self.rows
