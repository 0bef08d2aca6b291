"""Transitions on their way from a remote actor to the replay.

The actor keeps its own n-step windows and chain of frames. A parcel needs no other to be read, so
it does not matter how late one comes, or whether the next ever does.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotlap.envs.base import Step, join
from hotlap.replay.frames import Frames, numbered
from hotlap.replay.layout import Layout, Transitions
from hotlap.replay.storage import Storage
from hotlap.replay.windows import Windows, rows_of


class Pictures(NamedTuple):
    """Each frame that a parcel needs, once, by the actor's own numbers in rising order."""

    numbers: np.ndarray
    pixels: np.ndarray


class Parcel(NamedTuple):
    """In place of each image, `transitions` have the numbers of its frames."""

    transitions: Transitions | None
    pictures: dict[int, Pictures]


class Sender:
    """A parcel holds what up to `length` steps of each environment have completed."""

    def __init__(self, layout: Layout, n_steps: int, gamma: float, envs: int, length: int) -> None:
        self._windows, self._complete = Windows(n_steps, gamma, layout.masks), list[Transitions]()
        self._frames = {
            place: Frames(field, Frames.size_to_keep(field, envs, length + n_steps))
            for place, field in layout.images.items()
        }

    def add(self, step: Step, action: np.ndarray) -> None:
        complete = self._windows.push(numbered(step, self._frames), action)
        # The caller may go on to write over the step.
        self._complete += [_joined([transitions]) for transitions in complete]

    def extend(self, complete: Sequence[Transitions]) -> None:
        """Further transitions, which have no images."""
        self._complete += complete

    def take(self) -> Parcel:
        if not self._complete:
            return Parcel(None, {})
        whole, self._complete, pictures = _joined(self._complete), [], {}
        for place, frames in self._frames.items():
            numbers = np.union1d(whole.observation[place], whole.next_observation[place])
            pictures[place] = Pictures(numbers, frames.at(numbers))
        return Parcel(whole, pictures)


class Receiver:
    """For one actor's parcels. The frames that two in a row both have are kept once."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._kept: dict[int, dict[int, int]] = {}
        """For each image, from the actor's numbers in its last parcel to the storage's."""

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
        # A few at a time, because that is all the spare room for frames that storage has.
        for first in range(0, len(whole.reward), size := self._storage.under_way):
            part = Transitions(
                *map(functools.partial(rows_of, rows=slice(first, first + size)), whole)
            )
            before, after = list(part.observation), list(part.next_observation)
            for place, (numbers, pixels) in parcel.pictures.items():
                both = np.searchsorted(numbers, [before[place], after[place]])
                used, ours = np.unique(both), kept[place]
                ours[used] = self._storage.renew_frames(place, ours[used], pixels[used])
                before[place], after[place] = ours[both]
            self._storage.add(part._replace(observation=before, next_observation=after))
        for place, (numbers, _) in parcel.pictures.items():
            self._kept[place] = dict(zip(numbers.tolist(), kept[place].tolist(), strict=True))


def _joined(parts: Sequence[Transitions]) -> Transitions:
    return Transitions(*map(join, zip(*parts, strict=True)))
