"""A view of a ring buffer, for saving it incrementally and restoring it."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

Pieces = Iterable[tuple[int, np.ndarray]]
"""Runs of consecutive rows, oldest first, each with its first row's number. None wraps around."""

_ROWS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Ring:
    """Row number `i` is `rows[i % len(rows)]`. A row never changes, so it is saved only once."""

    rows: np.ndarray
    added: int

    @property
    def oldest(self) -> int:
        return max(self.added - len(self.rows), 0)

    def since(self, first: int, most: int) -> Pieces:
        """Views of at most `most` rows each."""
        while first < self.added:
            slot = first % len(self.rows)
            piece = self.rows[slot : slot + min(most, self.added - first)]
            yield first, piece
            first += len(piece)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        return iter(self.since(self.oldest, _ROWS_AT_ONCE))

    def fill(self, saved: np.ndarray | Pieces) -> None:
        """Restore from pieces, or from the used part of a saved array. The newest rows stay."""
        for first, piece in pieces_of(saved):
            self.rows[np.arange(first, first + len(piece)) % len(self.rows)] = piece


def newest(used: np.ndarray, added: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The slots and values that the `used` part of a saved ring has in a ring of this capacity."""
    numbers = np.arange(added - min(len(used), capacity), added)
    return numbers % capacity, used[numbers % max(len(used), 1)]


def pieces_of(saved: np.ndarray | Pieces) -> Pieces:
    return [(0, saved)] if isinstance(saved, np.ndarray) else saved
