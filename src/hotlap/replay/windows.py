"""From the steps of many environments to n-step transitions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.base import Step, blew_up
from hotlap.replay.layout import Transitions
from hotlap.spaces.spec import Spec


class Window(NamedTuple):
    """The transitions that began at one step. `open` marks those that are still growing."""

    observation: Any
    action: Any
    reward: Any
    open: Any
    extras: Any = None
    mask: Any = None


class Windows:
    """A transition ends after `length` steps, or with its episode, whichever comes first."""

    def __init__(self, length: int, gamma: float, masks: bool = False) -> None:
        self._length, self._weights = length, [np.float32(gamma**age) for age in range(1, length)]
        self._masks, self._windows = masks, list[Window]()
        self._end: Any = None
        """The latest step's next observation, next mask and `terminated`."""
        self._discounts = [np.array([gamma**steps, 0], np.float32) for steps in range(length + 1)]

    def push(self, step: Step, action: np.ndarray, extras: Any = None) -> list[Transitions]:
        """The transitions that this step completes."""
        end = step.next_observation, step.next_mask, step.terminated
        mask = step.mask.copy() if self._masks and step.mask is not None else None
        if self._length == 1:
            window = step.observation, action, step.reward, step.valid, extras, mask
            return self._close(window, 1, end)
        # The caller may overwrite the step's arrays.
        self._end = end = _copy(end[0]), None if end[1] is None else end[1].copy(), end[2].copy()
        start = _copy(step.observation), action.copy(), step.reward.astype(np.float32)
        for window, weight in zip(self._windows, self._weights, strict=False):
            window.reward[...] += weight * step.reward
        self._windows.insert(0, Window(*start, step.valid.copy(), extras and _copy(extras), mask))
        full = self._windows.pop() if len(self._windows) >= self._length else None
        ended, closed = step.terminated | step.truncated, []
        if 1 in ended.tobytes():
            for window in [*self._windows, full] if full else self._windows:
                window.open[blew_up(step)] = False
            closed = list(self.cut(ended))
        return closed + self._close(full, self._length, end) if full else closed

    def cut(self, envs: np.ndarray) -> Iterator[Transitions]:
        """Close the open windows of the marked environments, whose episodes end here."""
        for age, window in enumerate(self._windows):
            yield from self._close(window._replace(open=window.open & envs), age + 1, self._end)
            window.open[envs] = False

    def save(self) -> dict[str, Any]:
        return {"windows": list(self._windows), "end": self._end}

    def restore(self, saved: dict[str, Any], spec: Spec) -> None:
        self._windows = []
        for before, *arrays, extras, mask in (Window(*x) for x in saved["windows"]):
            rest = *map(np.array, arrays), extras and tuple(extras), spec.refit_mask(mask)
            self._windows.append(Window(spec.refit(before), *rest))
        if end := saved["end"]:
            self._end = spec.refit(end[0]), spec.refit_mask(end[1]), end[2]
        # A saved array with the wrong number of rows fails here, not when its window closes.
        for window in self._windows:
            for part in (*window, *self._end):
                rows_of(part, window.open)

    def _close(self, window: Any, steps: int, end: Any) -> list[Transitions]:
        (before, action, reward, rows, extras, mask), (after, legal, terminated) = window, end
        if 1 not in (flags := rows.tobytes()):
            return []
        discount = self._discounts[steps].take(terminated)
        whole = Transitions._make((before, action, reward, discount, after, legal, extras, mask))
        return [Transitions(*(rows_of(x, rows) for x in whole)) if 0 in flags else whole]


def _copy(observation: Any) -> Any:
    return tuple(map(np.ndarray.copy, observation))


def rows_of(part: Any, rows: np.ndarray | slice) -> Any:
    if isinstance(part, tuple):
        return tuple(leaf[rows] for leaf in part)
    return None if part is None else part[rows]
