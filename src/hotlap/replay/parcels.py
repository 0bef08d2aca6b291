"""Transitions on their way from a remote actor to the replay buffer.

The actor keeps its own n-step windows and frames. A `Parcel`, which is one message, can be read
without any other, so it does not matter if one is late or lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotlap.envs.base import Step, join
from hotlap.replay.frames import Frames, with_frame_numbers
from hotlap.replay.layout import Layout, Transitions
from hotlap.replay.storage import Storage
from hotlap.replay.windows import Windows, rows_of


class ParcelFrames(NamedTuple):
    """Each frame that a parcel needs, once, with the actor's frame numbers in rising order."""

    numbers: np.ndarray
    pixels: np.ndarray


class Parcel(NamedTuple):
    """In `transitions`, each image is replaced by the numbers of its frames."""

    transitions: Transitions | None
    pictures: dict[int, ParcelFrames]


class Sender:
    """Collects the transitions of up to `length` steps of each environment into a parcel."""

    def __init__(self, layout: Layout, n_steps: int, gamma: float, envs: int, length: int) -> None:
        self._windows, self._complete = Windows(n_steps, gamma, layout.masks), list[Transitions]()
        self._frames = {
            place: Frames(field, Frames.size_to_keep(field, envs, length + n_steps))
            for place, field in layout.images.items()
        }

    def add(self, step: Step, action: np.ndarray) -> None:
        complete = self._windows.push(with_frame_numbers(step, self._frames), action)
        # The caller may overwrite the step's arrays, so they are copied.
        self._complete += [_joined([transitions]) for transitions in complete]

    def extend(self, complete: Sequence[Transitions]) -> None:
        """Add transitions that have no images, such as those of hindsight."""
        self._complete += complete

    def take(self) -> Parcel:
        if not self._complete:
            return Parcel(None, {})
        whole, self._complete, pictures = _joined(self._complete), [], {}
        for place, frames in self._frames.items():
            numbers = np.union1d(whole.observation[place], whole.next_observation[place])
            pictures[place] = ParcelFrames(numbers, frames.at(numbers))
        return Parcel(whole, pictures)


class Receiver:
    """Adds one actor's parcels to storage. A frame that is in two in a row is stored once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._kept: dict[int, dict[int, int]] = {}
        """For each image field, maps the last parcel's frame numbers to the storage's."""

    def add(self, parcel: Parcel) -> None:
        if (whole := parcel.transitions) is None:
            return
        if not parcel.pictures:
            self._storage.add(whole)
            return
        kept = {
            place: np.array([self._kept.get(place, {}).get(n, -1) for n in numbers.tolist()])
            for place, (numbers, _) in parcel.pictures.items()
        }
        # In small groups, because storage has spare frames for only `in_flight` transitions.
        for first in range(0, len(whole.reward), size := self._storage.in_flight):
            part = Transitions(*(rows_of(x, slice(first, first + size)) for x in whole))
            before, after = list(part.observation), list(part.next_observation)
            for place, (numbers, pixels) in parcel.pictures.items():
                both = np.searchsorted(numbers, [before[place], after[place]])
                used, ours = np.unique(both), kept[place]
                ours[used] = self._storage.put_missing_frames(place, ours[used], pixels[used])
                before[place], after[place] = ours[both]
            self._storage.add(part._replace(observation=before, next_observation=after))
        for place, (numbers, _) in parcel.pictures.items():
            self._kept[place] = dict(zip(numbers.tolist(), kept[place].tolist(), strict=True))


def _joined(parts: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(join, zip(*parts, strict=True)))
