"""Images, with each frame kept once however many observations hold it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.base import Step
from hotlap.replay.ring import Ring, newest
from hotlap.spaces.fields import Field

_SPARE = 0.04
"""An episode begins with a frame that no step led to. This is room for one in every 25 steps."""


class Frames:
    """A ring of the frames of one field. Number `i` lives in slot `i % size`.

    A frame is one of a stack's, or else a whole image. An old frame is used again only where its
    pixels are those of the new one, so what comes out is always what went in.
    """

    def __init__(self, field: Field, size: int) -> None:
        self._shape, self.depth = field.stored_shape, field.frames
        self._ring = np.zeros((size, math.prod(self._shape) // self.depth), field.dtype)
        self._last_users = np.full(size, -1, np.int64)
        self._added = 0
        self.latest: Any = None
        """The numbers of each environment's newest image."""
        self.lost = 0
        """The transitions numbered below this have had a frame written over."""

    @staticmethod
    def size_for(field: Field, capacity: int, under_way: int) -> int:
        """`under_way` is the steps whose frames have come, and whose transitions have not."""
        depth = field.frames
        return math.ceil(capacity * (1 + _SPARE)) + 2 * depth * (depth + 1) * under_way

    @staticmethod
    def size_to_keep(field: Field, envs: int, steps: int) -> int:
        """For the last `steps` of each environment, even if no frame is one that came before."""
        return 2 * field.frames * envs * (steps + field.frames)

    @staticmethod
    def bytes_each(field: Field) -> int:
        return math.prod(field.stored_shape) // field.frames * np.dtype(field.dtype).itemsize + 8

    def number(self, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keep one step of every environment. Returns the numbers of both images' frames."""
        return self.look(before), self.follow(before, after)

    def look(self, images: np.ndarray) -> np.ndarray:
        """The numbers of every environment's image. It is kept unless the last step led to it."""
        images = self._split(images)
        if self.latest is None:
            numbers, is_new = np.zeros(images.shape[:2], np.int64), np.ones(len(images), bool)
        else:
            numbers, is_new = self.latest.copy(), (self.at(self.latest) != images).any((1, 2))
        for env in np.flatnonzero(is_new):
            numbers[env] = self._append(images[env])
        self.latest = numbers
        return numbers

    def follow(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Keep the images that a step led to, from those of the last `look`."""
        before, after = self._split(before), self._split(after)
        moved_on = (before[:, 1:] == after[:, :-1]).all((1, 2))
        self.latest = numbers = np.roll(self.latest, -1, axis=1)
        numbers[moved_on, -1] = self._put(after[moved_on, -1])
        for env in np.flatnonzero(~moved_on):
            numbers[env] = self._append(after[env])
        return numbers

    def renew(self, numbers: np.ndarray, pixels: np.ndarray, reach: int) -> np.ndarray:
        """Keep these frames, apart from those that are here already as one of the newest `reach`.

        `numbers` says where each may be, or is -1. Returns where each is.
        """
        here = numbers >= max(self._added - reach, 0)
        here[here] = (self.at(numbers[here]) == pixels[here]).all(1)
        numbers = numbers.copy()
        numbers[~here] = self._put(pixels[~here])
        return numbers

    def lend(self, numbers: np.ndarray, transitions: np.ndarray) -> None:
        """Note that these transitions, in rising order, need these frames."""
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


def numbered(step: Step, rings: Mapping[int, Frames]) -> Step:
    """Keep a step's images. Returns it with the numbers of their frames in their places."""
    before, after = list(step.observation), list(step.next_observation)
    for place, frames in rings.items():
        before[place], after[place] = frames.number(before[place], after[place])
    return step._replace(observation=tuple(before), next_observation=tuple(after))
