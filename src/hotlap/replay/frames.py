"""Image storage that keeps each frame once, however many stacked observations contain it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.base import Step
from hotlap.replay.ring import Ring, newest
from hotlap.spaces.fields import Field

_SPARE = 0.04
"""An episode's first frame needs a slot of its own. This is room for one in every 25 steps."""


class Frames:
    """A ring buffer of the frames of one field. Number `i` is in slot `i % size`.

    A frame is one image of a stack, or else the whole image. A stored frame is reused only if its
    pixels equal the new one's, so what is read is always what was written.
    """

    def __init__(self, field: Field, size: int) -> None:
        self._shape, self.depth = field.stored_shape, field.frames
        self._ring = np.zeros((size, math.prod(self._shape) // self.depth), field.dtype)
        self._last_users = np.full(size, -1, np.int64)
        self._added = 0
        self.latest: Any = None
        """The frame numbers of each environment's newest image."""
        self.lost = 0
        """The transitions numbered below this have had a frame overwritten."""

    @staticmethod
    def size_for(field: Field, capacity: int, in_flight: int) -> int:
        """`in_flight` counts the steps whose frames are stored and whose transitions are not."""
        depth = field.frames
        return math.ceil(capacity * (1 + _SPARE)) + 2 * depth * (depth + 1) * in_flight

    @staticmethod
    def size_to_keep(field: Field, envs: int, steps: int) -> int:
        """Room for the last `steps` of each environment, even if no frame is ever reused."""
        return 2 * field.frames * envs * (steps + field.frames)

    @staticmethod
    def bytes_each(field: Field) -> int:
        return math.prod(field.stored_shape) // field.frames * np.dtype(field.dtype).itemsize + 8

    def number(self, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Store one step of every environment. Returns the frame numbers of both images."""
        return self.put_before(before), self.put_after(before, after)

    def put_before(self, images: np.ndarray) -> np.ndarray:
        """Store each environment's image unless its last step gave it. Returns frame numbers."""
        images = self._split(images)
        if self.latest is None:
            numbers, is_new = np.zeros(images.shape[:2], np.int64), np.ones(len(images), bool)
        else:
            numbers, is_new = self.latest.copy(), (self.at(self.latest) != images).any((1, 2))
        for env in np.flatnonzero(is_new):
            numbers[env] = self._append(images[env])
        self.latest = numbers
        return numbers

    def put_after(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Store the images after a step. `before` are those of the last `put_before`."""
        before, after = self._split(before), self._split(after)
        is_shifted = (before[:, 1:] == after[:, :-1]).all((1, 2))
        self.latest = numbers = np.roll(self.latest, -1, axis=1)
        numbers[is_shifted, -1] = self._put(after[is_shifted, -1])
        for env in np.flatnonzero(~is_shifted):
            numbers[env] = self._append(after[env])
        return numbers

    def put_missing(self, numbers: np.ndarray, pixels: np.ndarray, reach: int) -> np.ndarray:
        """Store these frames, except any that are among the newest `reach` already.

        `numbers` has each frame's possible number here, or -1. Returns the actual numbers.
        """
        here = numbers >= max(self._added - reach, 0)
        here[here] = (self.at(numbers[here]) == pixels[here]).all(1)
        numbers = numbers.copy()
        numbers[~here] = self._put(pixels[~here])
        return numbers

    def mark_used(self, numbers: np.ndarray, transitions: np.ndarray) -> None:
        """Record that these transitions, in rising order, need these frames."""
        self._last_users[numbers % len(self._ring)] = transitions[:, None]

    def take(self, numbers: np.ndarray) -> np.ndarray:
        return self.at(numbers).reshape(*numbers.shape[:-1], *self._shape)

    def save(self) -> dict[str, Any]:
        arrays = {
            "ring": Ring(self._ring, self._added),
            "last_users": self._last_users[: self._added],
        }
        return arrays | {"added": self._added, "latest": self.latest, "lost": self.lost}

    def restore(self, saved: dict[str, Any]) -> None:
        self._added, self.latest, self.lost = saved["added"], saved["latest"], saved["lost"]
        Ring(self._ring, self._added).fill(saved["ring"])
        slots, users = newest(saved["last_users"], self._added, len(self._ring))
        self._last_users[slots] = users
        if dropped := len(saved["last_users"]) - len(users):
            _, by_age = newest(saved["last_users"], self._added, self._added)
            self.lost = max(self.lost, int(by_age[:dropped].max()) + 1)

    def at(self, numbers: np.ndarray) -> np.ndarray:
        return self._ring.take(numbers % len(self._ring), axis=0)

    def _split(self, images: np.ndarray) -> np.ndarray:
        return images.reshape(len(images), self.depth, -1)

    def _append(self, frames: np.ndarray) -> np.ndarray:
        # An episode's first stack repeats one frame.
        is_new = np.append(True, (frames[1:] != frames[:-1]).any(1))
        return self._put(frames[is_new])[is_new.cumsum() - 1]

    def _put(self, frames: np.ndarray) -> np.ndarray:
        numbers = self._added + np.arange(len(frames))
        slots = numbers % len(self._ring)
        self.lost = max(self.lost, int(self._last_users[slots].max(initial=-1)) + 1)
        self._ring[slots], self._last_users[slots] = frames, -1
        self._added += len(frames)
        return numbers


def with_frame_numbers(step: Step, rings: Mapping[int, Frames]) -> Step:
    """Store a step's images. Returns the step with each replaced by the numbers of its frames."""
    before, after = list(step.observation), list(step.next_observation)
    for place, frames in rings.items():
        before[place], after[place] = frames.number(before[place], after[place])
    return step._replace(observation=tuple(before), next_observation=tuple(after))
