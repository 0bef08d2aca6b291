"""From the steps of many environments to n-step transitions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.base import Step, join
from hotlap.replay.layout import Transitions


class _Window(NamedTuple):
    """The transitions that began at one step. `open` marks those that are still growing."""

    observation: Any
    action: np.ndarray
    reward: np.ndarray
    open: np.ndarray


class _End(NamedTuple):
    """Where the latest step led."""

    observation: Any
    mask: Any
    terminated: np.ndarray

    @classmethod
    def of(cls, step: Step) -> "_End":
        return cls(step.next_observation, step.next_mask, step.terminated)


class Windows:
    """A transition ends after `length` steps, or with its episode, whichever comes first."""

    def __init__(self, length: int, gamma: float) -> None:
        self._length, self._gamma = length, gamma
        self._windows: list[_Window] = []
        self._end: _End | None = None

    def push(self, steps: Sequence[Step], actions: Sequence[np.ndarray]) -> Iterator[Transitions]:
        """The transitions that these consecutive steps complete."""
        if self._length == 1:
            # Such steps do not depend on one another, and one large copy is cheaper than many.
            step = Step.join(steps)
            window = _Window(step.observation, join(actions), step.reward, step.valid)
            yield from self._close(window, 1, step.valid, _End.of(step))
        else:
            for step, action in zip(steps, actions, strict=True):
                yield from self._grow(step, action)

    def cut(self, envs: np.ndarray) -> Iterator[Transitions]:
        """End what is open in the marked environments, whose episodes will not go on."""
        for age, window in enumerate(self._windows):
            assert self._end is not None
            yield from self._close(window, age + 1, window.open & envs, self._end)
            window.open[envs] = False

    def save(self) -> dict[str, Any]:
        return {"windows": list(self._windows), "end": self._end}

    def restore(self, saved: dict[str, Any]) -> None:
        self._windows = [
            _Window(tuple(first), *map(np.array, rest)) for first, *rest in saved["windows"]
        ]
        if saved["end"]:
            self._end = _End(tuple(saved["end"][0]), *saved["end"][1:])

    def _grow(self, step: Step, action: np.ndarray) -> Iterator[Transitions]:
        start = np.zeros(len(action), np.float32)
        self._windows.insert(0, _Window(step.observation, action, start, step.valid.copy()))
        self._end = _End.of(step)
        ended = step.terminated | step.truncated
        for age, window in enumerate(self._windows):
            window.reward[:] += np.float32(self._gamma**age) * step.reward
            closing = window.open.copy() if age + 1 == self._length else window.open & ended
            window.open[closing] = False
            yield from self._close(window, age + 1, closing, self._end)
        del self._windows[self._length - 1 :]

    def _close(
        self, window: _Window, steps: int, rows: np.ndarray, end: _End
    ) -> Iterator[Transitions]:
        if count := np.count_nonzero(rows):
            discount = np.where(end.terminated, 0, self._gamma**steps)
            whole = Transitions(*window[:3], discount, end.observation, end.mask)
            yield whole if count == len(rows) else Transitions(*(_rows(x, rows) for x in whole))


def _rows(part: Any, rows: np.ndarray) -> Any:
    if isinstance(part, tuple):
        return tuple(leaf[rows] for leaf in part)
    return None if part is None else part[rows]
