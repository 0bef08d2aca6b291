"""Observations of any space, as a tuple of batched arrays: one for each leaf of the space."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError

Observation = tuple[np.ndarray, ...]
Path = tuple[str | int, ...]

MIN_IMAGE_SIDE = 36
"""The smallest picture that the convolutional encoder can read. Smaller ones are flattened."""


class BadData(UsageError):
    """A value does not fit its space. Whoever knows where it came from adds that."""


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of an observation space.

    Numbers are stored as float32, or in their one-byte type. Categories are stored as int32
    from zero, flat. Images have three axes, with the channels first or last as they came.
    """

    path: Path
    kind: Literal["numbers", "categories", "image"]
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    layout: str = ""
    limits: tuple[float, ...] = ()
    stacked: bool = dataclasses.field(default=False, compare=False)
    """Whether an image's channels are the last few frames. Only replay's size depends on it."""

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        if self.kind == "categories":
            return (len(self.choices),)
        return (*self.shape, 1) if self.layout == "HW" else self.shape

    def pick(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise BadData(f"{self.name} is missing") from None
        return observation

    def convert(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` in the stored layout. It may share memory with `value`."""
        try:
            array = np.asarray(value)
        except ValueError:
            raise BadData(f"{self.name} is ragged, but its space has shape {self.shape}") from None
        if array.shape != batch + self.shape:
            array = self._reshaped(array, batch)
        if array.dtype.kind not in "fiub":
            raise BadData(f"{self.name} holds {value!r}, which is not a number")
        if self.kind == "categories":
            return self._from_zero(array.reshape(*batch, -1))
        if self.dtype != "float32" and array.dtype != self.dtype:
            self._check_fits_a_byte(array)
        return array[..., None] if self.layout == "HW" else array

    def _reshaped(self, array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        # One number has one meaning, however it is nested.
        if math.prod(self.shape) == 1 and array.size == math.prod(batch):
            return array.reshape(batch + self.shape)
        raise BadData(f"{self.name} has shape {array.shape}, but {batch + self.shape} is expected")

    def _from_zero(self, array: np.ndarray) -> np.ndarray:
        index = array - np.asarray(self.start)
        if not ((index >= 0) & (index < self.choices) & (index % 1 == 0)).all():
            raise BadData(f"{self.name} is {np.squeeze(array)}, which is outside its space")
        return index

    def _check_fits_a_byte(self, array: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            if not (array.astype(self.dtype) == array).all():
                raise BadData(f"{self.name} holds values that its space's {self.dtype} cannot")

    def __str__(self) -> str:
        if self.kind == "image":
            order = {"CHW": "channels first", "HWC": "channels last", "HW": "one channel"}
            return f"image {self.shape}, {'stacked frames' if self.stacked else order[self.layout]}"
        if self.kind == "categories":
            return f"one of {' x '.join(map(str, self.choices))}"
        return f"numbers {self.shape}" + (", flattened" if len(self.shape) > 1 else "")


@dataclasses.dataclass(frozen=True)
class Observations:
    """How the observations of one space are stored."""

    fields: tuple[Field, ...]

    @classmethod
    def of(cls, space: spaces.Space, stacked: bool = False) -> "Observations":
        fields = tuple(
            dataclasses.replace(field, stacked=stacked and field.layout == "CHW")
            for field in _fields(space, ())
        )
        if not fields:
            raise UsageError(f"The observation space {space} is empty. Give it at least one value.")
        return cls(fields)

    @property
    def has_images(self) -> bool:
        return any(field.kind == "image" for field in self.fields)

    @property
    def only_images(self) -> bool:
        return all(field.kind == "image" for field in self.fields)

    @functools.cached_property
    def _plain(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shapes and types of the commonest observations, which need no converting."""
        field = self.fields[0]
        if field.path or field.kind != "numbers" or field.dtype != "float32":
            return []
        return [(field.shape, np.dtype(dtype)) for dtype in (np.float32, np.float64)]

    def zeros(self, *batch: int) -> Observation:
        return tuple([np.zeros(batch + field.stored_shape, field.dtype) for field in self.fields])

    def write(self, batch: Observation, row: int, observation: Any) -> None:
        """Copy one observation into a row of a batch."""
        if (
            type(observation) is np.ndarray
            and (observation.shape, observation.dtype) in self._plain
        ):
            batch[0][row] = observation
            return
        for field, array in zip(self.fields, batch, strict=True):
            array[row] = field.convert(field.pick(observation))

    def stack(self, observations: Sequence[Any]) -> Observation:
        """Copy a sequence of single observations."""
        batch = self.zeros(len(observations))
        for row, observation in enumerate(observations):
            self.write(batch, row, observation)
        return batch

    def copy(self, observations: Any, size: int) -> Observation:
        """Copy observations that are batched leaf by leaf, as a vector environment's are."""
        return tuple(
            np.array(field.convert(field.pick(observations), (size,)), field.dtype, order="C")
            for field in self.fields
        )

    def first_non_finite(self, batch: Observation) -> tuple[int, str] | None:
        """The row and a description of the first NaN or infinity, if there is one."""
        for field, array in zip(self.fields, batch, strict=True):
            # Counting takes a third of the time that all() takes on a small array.
            if field.dtype == "float32" and np.count_nonzero(np.isfinite(array)) < array.size:
                row, *index = np.argwhere(~np.isfinite(array))[0].tolist()
                return row, f"{field.name}{index or ''} is {array[(row, *index)]}"
        return None

    def __str__(self) -> str:
        return "; ".join(
            f"{'/'.join(map(str, field.path))}: {field}" if field.path else str(field)
            for field in self.fields
        )


def _fields(space: spaces.Space, path: Path) -> Iterator[Field]:
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces, key=str):
                yield from _fields(space[key], (*path, key))
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from _fields(part, (*path, index))
        case spaces.Discrete():
            yield Field(path, "categories", (), "int32", (int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            choices, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            yield Field(path, "categories", space.shape, "int32", tuple(choices), tuple(start))
        case spaces.MultiBinary():
            yield Field(path, "numbers", space.shape, "int8")
        case spaces.Box():
            if math.prod(space.shape):
                yield _box_field(space, path)
        case _:
            raise UsageError(
                f"Hotlap cannot read observations of {space}. Wrap the environment so that it "
                "gives Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )


def _box_field(space: spaces.Box, path: Path) -> Field:
    dtype = np.dtype(space.dtype)
    stored = dtype.name if dtype.itemsize == 1 else "float32"
    if layout := _image_layout(space):
        limits = (float(space.low.min()), float(space.high.max()))
        return Field(path, "image", space.shape, stored, layout=layout, limits=limits)
    return Field(path, "numbers", space.shape, stored)


def _image_layout(space: spaces.Box) -> str:
    shape = space.shape
    low, high = float(space.low.min()), float(space.high.max())
    if not -256 <= low < high < 2**16:
        return ""
    if len(shape) == 2 and min(shape) >= MIN_IMAGE_SIDE and space.dtype == np.uint8:
        return "HW"
    if len(shape) == 3 and shape[0] < shape[2]:
        return "CHW" if min(shape[1:]) >= MIN_IMAGE_SIDE else ""
    return "HWC" if len(shape) == 3 and min(shape[:2]) >= MIN_IMAGE_SIDE else ""
