"""Lists of entities, as tables of a fixed size."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import RunError
from hotlap.spaces.fields import BadData, Field, Path, Port, consecutive, follow, labelled

LEAST_ROOM = 8


class ListTooLong(RunError):
    """A growable list overflowed. The caller gives it this much `room`, and tries again."""

    def __init__(self, message: str, room: int = 0) -> None:
        super().__init__(message)
        self.room = room


@dataclasses.dataclass(frozen=True)
class Entities(Field):
    """A row for each entity: a 1, and then its `parts`, flat. Padding rows begin with a 0.

    `stack` is the Sequence's own `stack`. A list that an action picks from has a row for each
    choice.
    """

    kind = "entities"

    parts: tuple[Field, ...]
    stack: bool
    picked: bool = False
    grows: bool = dataclasses.field(default=False, compare=False)

    @property
    def room(self) -> int:
        """The length that the list is padded to."""
        return self.shape[0]

    @functools.cached_property
    def columns(self) -> list[slice]:
        return consecutive((math.prod(part.shape) for part in self.parts), start=1)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(count for part in self.parts for count in part.counts)

    def leaves(self) -> Sequence[Field]:
        return self.parts

    def length(self, value: Any) -> int:
        """The number of entities in a list, stacked or not."""
        try:
            return len(self._part(self.parts[0], value) if self._is_stacked(value) else value)
        except TypeError:
            raise BadData(f"{self.name} is {value!r}, which is not a list") from None

    def batch_size(self, values: Any) -> int:
        return len(values)

    def convert(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        if batch:
            if not isinstance(value, Sequence | np.ndarray) or len(value) != batch[0]:
                raise BadData(f"{self.name} must hold {batch[0]} lists")
            return np.array([self.convert(one) for one in value])
        if self._is_stacked(value):
            return self._table(self.length(value), (self._part(x, value) for x in self.parts))
        values = ([self._part(part, entity) for entity in value] for part in self.parts)
        return self._table(self.length(value), values)

    def ports(self) -> list[Port]:
        """A padded array for each part, and then the number of entities."""
        own = (port for part in self.parts for port in part.ports())
        padded = [port._replace(shape=(self.room, *port.shape)) for port in own]
        return [*padded, Port(self._length_path, (), "int64", "int32")]

    def from_ports(self, values: Sequence[Any]) -> Any:
        xp, room = values[0].__array_namespace__(), self.room
        columns = [np.arange(room, dtype=np.int32) < values[-1]]
        columns += [part.to_stored(x, (room,)) for part, x in zip(self.parts, values, strict=False)]
        return xp.concatenate([x.reshape(room, -1).astype(np.float32) for x in columns], 1)[None]

    def from_columns(self, column: Callable[[Path], Any], rows: int) -> np.ndarray:
        lengths = np.ravel(column(self._length_path))
        if len(lengths) != rows or lengths.dtype.kind not in "iu" or lengths.min() < 0:
            raise BadData(f"the lengths of {self.name} must be {rows:,} whole numbers")
        if (longest := int(lengths.max())) > self.room:
            raise self._too_long(longest)
        padded = {part: np.asarray(column(part.path)) for part in self.parts if longest}
        for part, array in padded.items():
            if array.ndim < 2 or len(array) != rows or array.shape[1] < longest:
                raise BadData(f"{part.name} has shape {array.shape}, for {longest} in a list")
        counts = enumerate(lengths.tolist())
        return np.array([self._table(n, (x[i, :n] for x in padded.values())) for i, n in counts])

    def refit(self, tables: np.ndarray) -> np.ndarray:
        """Pad or trim tables that were made with another room."""
        if (count := int(tables[..., 0].sum(-1).max(initial=0))) > self.room:
            raise self._too_long(count)
        fitted = np.zeros(tables.shape[:-2] + self.shape, np.float32)
        fitted[..., :count, :] = tables[..., :count, :]
        return fitted

    def _too_long(self, count: int) -> Exception:
        problem = f"{self.name} has {count:,} entities, and there is room for {self.room:,}"
        if self.grows:
            return ListTooLong(problem, 2 * count)
        choices = ", and as many choices in the action that picks" * self.picked
        return BadData(f"{problem}. Raise max_entities to {2 * count} or more{choices}")

    def _table(self, count: int, values: Iterable[Any]) -> np.ndarray:
        """`values` has a batch for each part, with a row for each entity."""
        if count > self.room:
            raise self._too_long(count)
        table = np.zeros(self.shape, np.float32)
        table[:count, 0] = 1
        for part, at, own in zip(self.parts, self.columns, values, strict=True) if count else ():
            table[:count, at] = part.convert(own, (count,)).reshape(count, -1)
        return table

    @property
    def _length_path(self) -> Path:
        path = (*self.path, "length")
        return (*self.path, "length_") if any(part.path == path for part in self.parts) else path

    def _is_stacked(self, value: Any) -> bool:
        if isinstance(value, tuple):
            inner = self.parts[0].path[len(self.path) :]
            return self.stack and bool(value) and bool(inner) and isinstance(inner[0], int)
        return isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.dtype != "O")

    def _part(self, part: Field, value: Any) -> Any:
        return follow(part.path[len(self.path) :], value, self.name)

    def __str__(self) -> str:
        each = (labelled(part.path[len(self.path) :], part) for part in self.parts)
        return f"a list of up to {self.room:,} [{', '.join(each)}]"
