"""A ring of transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.base import Step
from hotlap.replay.frames import Frames, numbered
from hotlap.replay.layout import Arrays, Layout, Transitions
from hotlap.replay.ring import Ring, pieces_of


class Storage:
    """Transitions are numbered as they come. Number `i` lives in slot `i % capacity`.

    It holds the newest `capacity`, or fewer if their images have more frames than there is room
    for. `under_way` is the most steps between a step's `number_frames` and its `add`.
    It makes its own `frames`, unless it is given some of the same size.
    """

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        under_way: int,
        frames: Mapping[int, Frames] | None = None,
    ) -> None:
        self.capacity, self.added, self._layout = capacity, 0, layout
        self.under_way, self.oldest = under_way, 0
        """The number of the first transition that is still whole."""
        self._tables = layout.tables(capacity)
        self._views = layout.views(self._tables)
        self._frames = frames or {
            place: Frames(field, Frames.size_for(field, capacity, under_way))
            for place, field in layout.images.items()
        }
        self._numbers = {
            place: np.zeros((capacity, 2, frames.depth), np.int64)
            for place, frames in self._frames.items()
        }

    @staticmethod
    def bytes_for(layout: Layout, capacity: int, under_way: int) -> int:
        return capacity * layout.row_bytes + sum(
            Frames.size_for(field, capacity, under_way) * Frames.bytes_each(field)
            + capacity * 2 * field.frames * 8
            for field in layout.images.values()
        )

    def __len__(self) -> int:
        return self.added - self.oldest

    def number_frames(self, step: Step) -> Step:
        step = numbered(step, self._frames)
        self.forget_lost()
        return step

    def renew_frames(self, place: int, numbers: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """`Frames.renew`, for up to `under_way` transitions that are about to be added."""
        frames, field = self._frames[place], self._layout.images[place]
        # What is used again outlasts these new frames, and then one for each slot.
        spare = Frames.size_for(field, self.capacity, self.under_way) - self.capacity
        numbers = frames.renew(numbers, pixels, reach=spare - 2 * frames.depth * self.under_way)
        self.forget_lost()
        return numbers

    def add(self, transitions: Transitions) -> None:
        """Copy them in. Of more than `capacity`, the last stay."""
        count, start = len(transitions.reward), self.added % self.capacity
        rows: Any = slice(start, start + count)
        if start + count > self.capacity:
            rows = np.arange(start, start + count) % self.capacity
        for column, cell in enumerate(self._layout.cells(transitions)):
            self._views[column][rows] = cell
        for place, frames in self._frames.items():
            before, after = transitions.observation[place], transitions.next_observation[place]
            self._numbers[place][rows] = both = np.stack([before, after], axis=1)
            frames.lend(both.reshape(count, -1), self.added + np.arange(count))
        self.added += count
        self.oldest = max(self.oldest, self.added - self.capacity)

    def take(self, slots: np.ndarray) -> Arrays:
        tables = [table.take(slots, axis=0) for table in self._tables]
        return *tables, *[f.take(self._numbers[i][slots]) for i, f in self._frames.items()]

    def slots_of(self, first: int, last: int) -> np.ndarray:
        """Where the transitions from `first` to before `last` are, unless others are there now."""
        return np.arange(max(first, self.added - self.capacity), last) % self.capacity

    def unchanged_since(self, added: int, slots: np.ndarray) -> np.ndarray:
        """Which slots still hold what they did when `added` transitions had come."""
        return added - 1 - (added - 1 - slots) % self.capacity >= self.oldest

    def save(self) -> dict[str, Any]:
        return {
            "added": self.added,
            "oldest": self.oldest,
            "rooms": self._layout.spec.rooms,
            "tables": [Ring(table, self.added) for table in self._all_tables],
            "frames": [frames.save() for frames in self._frames.values()],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.added, rooms = saved["added"], saved.get("rooms", self._layout.spec.rooms)
        for place, (table, rows) in enumerate(zip(self._all_tables, saved["tables"], strict=True)):
            if place < len(self._tables):
                rows = ((i, self._layout.refit(x, place, rooms)) for i, x in pieces_of(rows))
            Ring(table, self.added).fill(rows)
        for frames, own in zip(self._frames.values(), saved["frames"], strict=True):
            frames.restore(own)
        self.oldest = max(saved.get("oldest", 0), self.added - self.capacity)
        self.forget_lost()

    def forget_lost(self) -> None:
        for frames in self._frames.values():
            self.oldest = max(self.oldest, frames.lost)

    @property
    def _all_tables(self) -> Arrays:
        return *self._tables, *self._numbers.values()
