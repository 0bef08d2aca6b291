"""Where each part of a transition is stored: in a table of floats, a table of bytes, or frames.

Sampling a batch then takes few gathers, and gives few arrays to pass to compiled code.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.spaces.fields import Field
from hotlap.spaces.spec import Spec

Arrays = tuple[Any, ...]

_DTYPES = np.float32, np.uint8


class Transitions(NamedTuple):
    """The target of each is `reward + discount * value(next_observation)`.

    `reward` is summed over up to n steps, and `discount` is 0 where the episode terminated.
    `extras` has the values of any further columns at the first step, in the layout's order.
    `mask` is that of the first step, if the layout keeps it.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    next_mask: Any
    extras: Any = None
    mask: Any = None


class _Column(NamedTuple):
    table: int
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Layout:
    """A batch is its tables, and then for each image field the observation and next observation.

    Discrete choices are stored as floats, which hold them exactly.
    """

    spec: Spec
    extras: tuple[tuple[str, tuple[int, ...], str], ...] = ()
    """The name, shape and type of each further column, such as a goal."""
    masks: bool = False
    """Whether to store a transition's own mask as well as its next mask."""

    @functools.cached_property
    def images(self) -> dict[int, Field]:
        """The image fields, by their index in an observation."""
        return {i: f for i, f in enumerate(self.spec.observations.fields) if f.frames}

    @functools.cached_property
    def columns(self) -> dict[str, _Column]:
        spec, examples = self.spec, dict[str, Any]()
        examples["action"] = spec.actions.zeros()
        examples["reward"] = examples["discount"] = np.zeros((), np.float32)
        for name in "observation", "next_observation":
            leaves = enumerate(spec.observations.zeros())
            examples |= {f"{name}.{i}": leaf for i, leaf in leaves if i not in self.images}
        examples |= {"next_mask": spec.all_legal()} if spec.mask else {}
        examples |= {"mask": spec.all_legal()} if spec.mask and self.masks else {}
        examples |= {name: np.zeros(shape, dtype) for name, shape, dtype in self.extras}
        widths, columns = [0, 0], {}
        for name, leaf in examples.items():
            table = int(leaf.itemsize == 1)
            start, widths[table] = widths[table], widths[table] + leaf.size
            columns[name] = _Column(table, start, widths[table], leaf.shape, leaf.dtype.name)
        return columns

    @property
    def row_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables())

    def cells(self, transitions: Transitions) -> list[Any]:
        """The transitions' arrays, in the order of the columns."""
        before, action, reward, discount, after, next_mask, extras, mask = transitions
        if self.images:
            before, after = (
                [x for i, x in enumerate(leaves) if i not in self.images]
                for leaves in (before, after)
            )
        masks = () if next_mask is None else [next_mask, mask][: 1 + self.masks]
        return [action, reward, discount, *before, *after, *masks, *(extras or ())]

    def pack(self, transitions: Transitions, xp: Any) -> list[Any]:
        """The transitions as new tables, in the array library `xp`."""
        tables: Any = collections.defaultdict(list)
        for column, cell in zip(self.columns.values(), self.cells(transitions), strict=True):
            tables[column.table].append(cell.reshape(len(cell), -1).astype(_DTYPES[column.table]))
        return [xp.concatenate(parts, axis=1) for parts in tables.values()]

    def tables(self, *batch: int) -> Arrays:
        widths = {column.table: column.stop for column in self.columns.values()}
        return tuple(np.zeros((*batch, widths[i]), _DTYPES[i]) for i in sorted(widths))

    def zeros(self, *batch: int) -> Arrays:
        pairs = (np.zeros((*batch, 2, *f.stored_shape), f.dtype) for f in self.images.values())
        return *self.tables(*batch), *pairs

    def views(self, tables: Sequence[Any]) -> list[Any]:
        return [
            tables[c.table][:, c.start : c.stop].reshape(len(tables[0]), *c.shape)
            for c in self.columns.values()
        ]

    def refit(self, rows: np.ndarray, table: int, rooms: Sequence[int]) -> np.ndarray:
        """Convert a table's rows that were stored when the entity lists had the sizes `rooms`."""
        spec, lists = self.spec, self.spec.observations.lists
        if tuple(rooms) == spec.rooms:
            return rows
        old = dataclasses.replace(self, spec=spec.with_room(dict(zip(lists, rooms, strict=True))))
        cells = []
        for name, column in old.columns.items():
            if column.table == table:
                cell = rows[:, column.start : column.stop].reshape(len(rows), *column.shape)
                if name in ("next_mask", "mask"):
                    cell = spec.refit_mask(cell)
                elif column.shape != self.columns[name].shape:
                    cell = lists[int(name.partition(".")[2])].refit(cell)
                cells.append(cell.reshape(len(rows), -1))
        return np.concatenate(cells, axis=1)

    def unpack(self, batch: Sequence[Any]) -> Transitions:
        """The transitions in a batch of NumPy's or JAX's arrays."""
        views = zip(self.columns.items(), self.views(batch), strict=True)
        cells = {name: view.astype(column.dtype) for (name, column), view in views}
        for i, pair in zip(self.images, batch[len(batch) - len(self.images) :], strict=True):
            cells[f"observation.{i}"], cells[f"next_observation.{i}"] = pair[:, 0], pair[:, 1]
        places = range(len(self.spec.observations.fields))
        return Transitions(
            tuple(cells[f"observation.{i}"] for i in places),
            cells["action"],
            cells["reward"],
            cells["discount"],
            tuple(cells[f"next_observation.{i}"] for i in places),
            cells.get("next_mask"),
            tuple(cells[name] for name, *_ in self.extras) or None,
            cells.get("mask"),
        )
