"""From the steps of many environments to n-step transitions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.base import Step, join
from hotlap.replay.storage import Transitions


class _Window(NamedTuple):
    """The transitions that began at one step. `open` marks those that are still growing."""

    observation: Any
    action: np.ndarray
    reward: np.ndarray
    open: np.ndarray


class Windows:
    """A transition ends after `length` steps, or with its episode, whichever comes first."""

    def __init__(self, length: int, gamma: float) -> None:
        self._length, self._gamma = length, gamma
        self._windows: list[_Window] = []

    def push(self, steps: Sequence[Step], actions: Sequence[np.ndarray]) -> Iterator[Transitions]:
        """The transitions that these consecutive steps complete."""
        if self._length == 1:
            # Such steps do not depend on one another, and one large copy is cheaper than many.
            step, action = Step.join(steps), join(actions)
            yield from self._close(step.observation, action, step.reward, 1, step, step.valid)
        else:
            for step, action in zip(steps, actions, strict=True):
                yield from self._grow(step, action)

    def abandon(self, envs: np.ndarray) -> None:
        """Forget what is open in the marked environments, whose episodes will not go on."""
        for window in self._windows:
            window.open[envs] = False

    def save(self) -> list[Any]:
        return list(self._windows)

    def restore(self, saved: list[Any]) -> None:
        self._windows = [_Window(tuple(first), *map(np.array, rest)) for first, *rest in saved]

    def _grow(self, step: Step, action: np.ndarray) -> Iterator[Transitions]:
        start = np.zeros(len(action), np.float32)
        self._windows.insert(0, _Window(step.observation, action, start, step.valid.copy()))
        ended = step.terminated | step.truncated
        for age, (observation, first_action, reward, still_open) in enumerate(self._windows):
            reward += np.float32(self._gamma**age) * step.reward
            closing = still_open.copy() if age + 1 == self._length else still_open & ended
            still_open &= ~closing
            yield from self._close(observation, first_action, reward, age + 1, step, closing)
        del self._windows[self._length - 1 :]

    def _close(
        self, observation: Any, action: Any, reward: Any, steps: int, last: Step, rows: np.ndarray
    ) -> Iterator[Transitions]:
        if count := np.count_nonzero(rows):
            discount = np.where(last.terminated, 0, self._gamma**steps)
            whole = Transitions(
                observation, action, reward, discount, last.next_observation, last.next_mask
            )
            yield whole if count == len(rows) else Transitions(*(_rows(x, rows) for x in whole))


def _rows(part: Any, rows: np.ndarray) -> Any:
    if isinstance(part, tuple):
        return tuple(leaf[rows] for leaf in part)
    return None if part is None else part[rows]
