"""A ring of transitions, each one a row of at most two tables: of floats, and of bytes.

A batch is then one gather for each table, and as few arrays to hand to XLA.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.spec import Spec

Tables = tuple[np.ndarray, ...]


class Transitions(NamedTuple):
    """The target of each is `reward + discount * value(next_observation)`.

    `reward` is summed over up to n steps, and `discount` is 0 where the episode terminated.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    next_mask: Any

    def leaves(self) -> list[Any]:
        rest = [self.action, self.reward, self.discount]
        masks = [] if self.next_mask is None else [self.next_mask]
        return [*self.observation, *self.next_observation, *rest, *masks]


class _Column(NamedTuple):
    table: int
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each part of a transition is. Choices are kept as floats, which hold them exactly."""

    spec: Spec

    @functools.cached_property
    def columns(self) -> tuple[_Column, ...]:
        spec, number = self.spec, np.zeros((), np.float32)
        observation = spec.observations.zeros()
        example = Transitions(
            observation, spec.actions.zeros(), number, number, observation, spec.all_legal()
        )
        widths, columns = [0, 0], []
        for leaf in example.leaves():
            table = int(leaf.itemsize == 1)
            start, widths[table] = widths[table], widths[table] + leaf.size
            columns.append(_Column(table, start, widths[table], leaf.shape, leaf.dtype.name))
        return tuple(columns)

    @property
    def bytes_each(self) -> int:
        return sum(math.prod(c.shape) * np.dtype(c.dtype).itemsize for c in self.columns)

    def zeros(self, *batch: int) -> Tables:
        widths = {column.table: column.stop for column in self.columns}
        dtypes = np.float32, np.uint8
        return tuple(np.zeros((*batch, widths[i]), dtypes[i]) for i in sorted(widths))

    def views(self, tables: Sequence[Any]) -> list[Any]:
        return [
            tables[c.table][:, c.start : c.stop].reshape(len(tables[0]), *c.shape)
            for c in self.columns
        ]

    def unpack(self, tables: Sequence[Any]) -> Transitions:
        """The transitions in rows of NumPy's or JAX's arrays."""
        pairs = zip(self.views(tables), self.columns, strict=True)
        leaves = [view.astype(column.dtype) for view, column in pairs]
        count = len(self.spec.observations.fields)
        action, reward, discount, *mask = leaves[2 * count :]
        before, after = tuple(leaves[:count]), tuple(leaves[count : 2 * count])
        return Transitions(before, action, reward, discount, after, mask[0] if mask else None)


class Storage:
    """Transitions are numbered as they come. Number `i` lives in slot `i % capacity`."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.capacity, self.added = capacity, 0
        self._tables = layout.zeros(capacity)
        self._views = layout.views(self._tables)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> None:
        """Copy them in. Of more than `capacity`, the last stay."""
        count, start = len(transitions.reward), self.added % self.capacity
        rows: Any = slice(start, start + count)
        if start + count > self.capacity:
            rows = np.arange(start, start + count) % self.capacity
        for view, leaf in zip(self._views, transitions.leaves(), strict=True):
            view[rows] = leaf
        self.added += count

    def take(self, slots: np.ndarray) -> Tables:
        return tuple([table.take(slots, axis=0) for table in self._tables])

    def unchanged_since(self, added: int, slots: np.ndarray) -> np.ndarray:
        """Which slots still hold what they did when `added` transitions had come."""
        return (slots - added) % self.capacity >= self.added - added

    def save(self) -> dict[str, Any]:
        return {"added": self.added, "tables": [table[: len(self)] for table in self._tables]}

    def restore(self, saved: dict[str, Any]) -> None:
        self.added = saved["added"]
        for table, rows in zip(self._tables, saved["tables"], strict=True):
            table[: len(self)] = rows
