"""A ring buffer of transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.base import Step
from hotlap.replay.frames import Frames, with_frame_numbers
from hotlap.replay.layout import Arrays, Layout, Transitions
from hotlap.replay.ring import Ring, pieces_of


class Storage:
    """Transitions are numbered in order of arrival. Number `i` is in slot `i % capacity`.

    It holds the newest `capacity`, or fewer if their images need more frames than there is room
    for. `in_flight` is the most steps between a step's `store_frames` and its `add`. It makes its
    own `frames`, unless it is given some of the same size.
    """

    def __init__(
        self,
        layout: Layout,
        capacity: int,
        in_flight: int,
        frames: Mapping[int, Frames] | None = None,
    ) -> None:
        self.capacity, self.added, self._layout = capacity, 0, layout
        self.in_flight, self.oldest = in_flight, 0
        """The number of the oldest transition that is stored with all its frames."""
        self._tables = layout.tables(capacity)
        self._views = layout.views(self._tables)
        self._frames = frames or {
            place: Frames(field, Frames.size_for(field, capacity, in_flight))
            for place, field in layout.images.items()
        }
        self._numbers = {
            place: np.zeros((capacity, 2, frames.depth), np.int64)
            for place, frames in self._frames.items()
        }

    @staticmethod
    def bytes_for(layout: Layout, capacity: int, in_flight: int) -> int:
        return capacity * layout.row_bytes + sum(
            Frames.size_for(field, capacity, in_flight) * Frames.bytes_each(field)
            + capacity * 2 * field.frames * 8
            for field in layout.images.values()
        )

    def __len__(self) -> int:
        return self.added - self.oldest

    def store_frames(self, step: Step) -> Step:
        step = with_frame_numbers(step, self._frames)
        self.drop_overwritten()
        return step

    def put_missing_frames(self, place: int, numbers: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """`Frames.put_missing`, for up to `in_flight` transitions that are about to be added."""
        frames, field = self._frames[place], self._layout.images[place]
        # A reused frame must survive these new frames, and then one more for each slot.
        spare = Frames.size_for(field, self.capacity, self.in_flight) - self.capacity
        numbers = frames.put_missing(
            numbers, pixels, reach=spare - 2 * frames.depth * self.in_flight
        )
        self.drop_overwritten()
        return numbers

    def add(self, transitions: Transitions) -> None:
        """Copy the transitions in. If there are more than `capacity`, the last ones stay."""
        count, start = len(transitions.reward), self.added % self.capacity
        rows: Any = slice(start, start + count)
        if start + count > self.capacity:
            rows = np.arange(start, start + count) % self.capacity
        for column, cell in enumerate(self._layout.cells(transitions)):
            self._views[column][rows] = cell
        for place, frames in self._frames.items():
            before, after = transitions.observation[place], transitions.next_observation[place]
            self._numbers[place][rows] = both = np.stack([before, after], axis=1)
            frames.mark_used(both.reshape(count, -1), self.added + np.arange(count))
        self.added += count
        self.oldest = max(self.oldest, self.added - self.capacity)

    def take(self, slots: np.ndarray) -> Arrays:
        tables = [table.take(slots, axis=0) for table in self._tables]
        return *tables, *[f.take(self._numbers[i][slots]) for i, f in self._frames.items()]

    def slots_of(self, first: int, last: int) -> np.ndarray:
        """The slots of transitions `first` to `last - 1`, less those that were overwritten."""
        return np.arange(max(first, self.added - self.capacity), last) % self.capacity

    def unchanged_since(self, added: int, slots: np.ndarray) -> np.ndarray:
        """Which slots have not been overwritten since `added` transitions had been added."""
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
        self.drop_overwritten()

    def drop_overwritten(self) -> None:
        for frames in self._frames.values():
            self.oldest = max(self.oldest, frames.lost)

    @property
    def _all_tables(self) -> Arrays:
        return *self._tables, *self._numbers.values()
