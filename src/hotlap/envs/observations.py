"""Observations of any space, as a tuple of batched arrays: one for each leaf of the space."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError

Observation = tuple[np.ndarray, ...]
Path = tuple[str | int, ...]

LARGEST = 3e38
"""Any number beyond this is infinite in float32."""

MIN_IMAGE_SIDE = 36
"""The smallest picture that the convolutional encoder can read. Smaller ones are flattened."""

REVISION = 2
"""Of the way from spaces to a network. A run keeps the one that it began with.

In 1, pictures of four axes, and of two unless they are bytes, are numbers; and `noisy` leaves out
the layer after the convolutions. A user's own network always gets its observations as in 1.
"""


class BadData(UsageError):
    """A value does not fit its space. Whoever knows where it came from adds that."""


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of an observation space. `dtype` is the type that it is stored in."""

    kind: ClassVar[str]

    path: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def native_dtype(self) -> str:
        return self.dtype

    @property
    def counts(self) -> tuple[int, ...]:
        """How many values each of its categories can take."""
        return ()

    @property
    def frames(self) -> int:
        """The parts of it that later observations may repeat, which replay keeps only once."""
        return 0

    def is_sound(self) -> bool:
        """Whether one that was read from a file could have come from a space."""
        is_path = isinstance(self.path, tuple) and all(type(key) in (str, int) for key in self.path)
        dtypes = ("int32",) if self.counts else ("float32", "uint8", "int8", "bool")
        return is_path and isinstance(self.shape, tuple) and self.dtype in dtypes

    def pictures(self, stored: np.ndarray) -> list[np.ndarray]:
        """One observation as bytes to be looked at."""
        return []

    def convert_in_graph(self, value: Any) -> Any:
        """`convert` to a batch of one, with no checks and in any array library."""
        return value.reshape(1, *self.stored_shape)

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
        return self._stored(array, batch)

    def _stored(self, array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        if self.dtype != "float32" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if not (array.astype(self.dtype) == array).all():
                    raise BadData(f"{self.name} holds values that its space's {self.dtype} cannot")
        return array.reshape(batch + self.stored_shape)

    def _reshaped(self, array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        # One number has one meaning, however it is nested.
        if math.prod(self.shape) == 1 and array.size == math.prod(batch):
            return array.reshape(batch + self.shape)
        raise BadData(f"{self.name} has shape {array.shape}, but {batch + self.shape} is expected")


class Numbers(Field):
    """Stored as float32, or in their one-byte type."""

    kind = "numbers"

    def __str__(self) -> str:
        return f"numbers {self.shape}" + (", flattened" if len(self.shape) > 1 else "")


@dataclasses.dataclass(frozen=True)
class Categories(Field):
    """Stored flat, and counted from zero."""

    kind = "categories"

    choices: tuple[int, ...]
    start: tuple[int, ...]

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (len(self.choices),)

    @property
    def native_dtype(self) -> str:
        return "int64"

    @property
    def counts(self) -> tuple[int, ...]:
        return self.choices

    def is_sound(self) -> bool:
        whole = all(type(start) is int and abs(start) < 2**63 for start in self.start)
        sizes = {len(self.choices), len(self.start), math.prod(self.shape)}
        return super().is_sound() and whole and len(sizes) == 1

    def convert_in_graph(self, value: Any) -> Any:
        return super().convert_in_graph(value) - np.array(self.start, np.int32)

    def _stored(self, array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        index = array.reshape(*batch, -1) - np.asarray(self.start)
        if not ((index >= 0) & (index < self.choices) & (index % 1 == 0)).all():
            raise BadData(f"{self.name} is {np.squeeze(array)}, which is outside its space")
        return index

    def __str__(self) -> str:
        return f"one of {' x '.join(map(str, self.choices))}"


@dataclasses.dataclass(frozen=True)
class Image(Field):
    """Stored as it came. `layout` names its axes: frames, channels, height and width."""

    kind = "image"

    layout: str
    limits: tuple[float, ...]
    stacked: bool = dataclasses.field(default=False, compare=False)
    """Whether its channels are the last few frames. Only replay's size depends on it."""

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, 1) if self.layout == "HW" else self.shape

    @property
    def frames(self) -> int:
        return self.shape[0] if self.stacked else 1

    def is_sound(self) -> bool:
        sizes, (low, high) = dict(zip(self.layout, self.shape, strict=True)), self.limits
        known = self.layout in ("HW", "HWC", "CHW", "FHWC", "FCHW") and -256 <= low < high < 2**16
        return super().is_sound() and known and min(sizes["H"], sizes["W"]) >= MIN_IMAGE_SIDE

    def channels_last(self, stored: Any) -> Any:
        """As (..., height, width, channels of all frames), in any array library."""
        axes = "HWC" if self.layout == "HW" else self.layout
        batch = stored.ndim - len(axes)
        order = [batch + axes.index(axis) for axis in "HWFC" if axis in axes]
        moved = stored.transpose(*range(batch), *order)
        return moved.reshape(*moved.shape[: batch + 2], math.prod(moved.shape[batch + 2 :]))

    def pictures(self, stored: np.ndarray) -> list[np.ndarray]:
        """One for each frame in colour, or else one for each channel."""
        low, high = self.limits
        image = self.channels_last(stored).astype(float)
        pixels = np.clip((image - low) * 255 / (high - low), 0, 255).astype(np.uint8)
        channels = dict(zip(self.layout, self.shape, strict=True)).get("C")
        if channels == 3 and ("F" in self.layout or not self.stacked):
            return np.split(pixels, pixels.shape[-1] // 3, axis=-1)
        return list(np.moveaxis(pixels, -1, 0))

    def __str__(self) -> str:
        order = {"CHW": "channels first", "HWC": "channels last", "HW": "one channel"}
        about = None if self.stacked else order.get(self.layout)
        return f"image {self.shape}, {about or 'stacked frames'}"


@dataclasses.dataclass(frozen=True)
class Observations:
    """How the observations of one space are stored."""

    fields: tuple[Field, ...]

    @classmethod
    def of(
        cls, space: spaces.Space, stacked: bool = False, revision: int = REVISION
    ) -> "Observations":
        fields = tuple(_fields(space, (), stacked, revision))
        if not fields:
            raise UsageError(f"The observation space {space} is empty. Give it at least one value.")
        return cls(fields)

    @functools.cached_property
    def _short_vector(self) -> tuple[int, ...] | None:
        """The shape of the commonest observations, which need no converting."""
        field = self.fields[0]
        is_plain = isinstance(field, Numbers) and not field.path and field.dtype == "float32"
        return field.shape if is_plain and len(field.shape) == 1 and field.shape[0] < 64 else None

    def zeros(self, *batch: int) -> Observation:
        return tuple([np.zeros(batch + field.stored_shape, field.dtype) for field in self.fields])

    def write(self, batch: Observation, row: int, seen: Any) -> bool:
        """Copy one observation into a row of a batch. True if it is known to be finite."""
        if type(seen) is np.ndarray and seen.shape == self._short_vector and seen.dtype.kind == "f":
            batch[0][row] = seen
            return math.hypot(*seen.tolist()) < LARGEST
        for field, array in zip(self.fields, batch, strict=True):
            array[row] = field.convert(field.pick(seen))
        return False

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
            # On a small array this takes a fifth of the time of all().
            if field.dtype == "float32" and 0 in np.isfinite(array).tobytes():
                row, *index = np.argwhere(~np.isfinite(array))[0].tolist()
                return row, f"{field.name}{index or ''} is {array[(row, *index)]}"
        return None

    def __str__(self) -> str:
        return "; ".join(
            f"{'/'.join(map(str, field.path))}: {field}" if field.path else str(field)
            for field in self.fields
        )


def _fields(space: spaces.Space, path: Path, stacked: bool, revision: int) -> Iterator[Field]:
    match space:
        case spaces.Dict():
            for key in sorted(space.spaces, key=str):
                yield from _fields(space[key], (*path, key), stacked, revision)
        case spaces.Tuple():
            for index, part in enumerate(space.spaces):
                yield from _fields(part, (*path, index), stacked, revision)
        case spaces.Discrete():
            yield Categories(path, (), "int32", (int(space.n),), (int(space.start),))
        case spaces.MultiDiscrete():
            choices, start = space.nvec.ravel().tolist(), space.start.ravel().tolist()
            yield Categories(path, space.shape, "int32", tuple(choices), tuple(start))
        case spaces.MultiBinary():
            yield Numbers(path, space.shape, "int8")
        case spaces.Box():
            if math.prod(space.shape):
                yield _box_field(space, path, stacked, revision)
        case _:
            raise UsageError(
                f"Hotlap cannot read observations of {space}. Wrap the environment so that it "
                "gives Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
            )


def _box_field(space: spaces.Box, path: Path, stacked: bool, revision: int) -> Field:
    dtype = np.dtype(space.dtype)
    stored = dtype.name if dtype.itemsize == 1 else "float32"
    if layout := _image_layout(space, revision):
        limits = (float(space.low.min()), float(space.high.max()))
        return Image(path, space.shape, stored, layout, limits, stacked and layout[0] in "CF")
    return Numbers(path, space.shape, stored)


def _image_layout(space: spaces.Box, revision: int) -> str:
    shape = space.shape
    low, high = float(space.low.min()), float(space.high.max())
    if not -256 <= low < high < 2**16:
        return ""
    layout = ""
    if len(shape) == 2:
        is_bright = revision > 1 and (low, high) in ((0, 1), (0, 255), (-1, 1))
        layout = "HW" if space.dtype == np.uint8 or is_bright else ""
    elif len(shape) == 3 or (len(shape) == 4 and revision > 1):
        layout = "F" * (len(shape) - 3) + ("CHW" if shape[-3] < shape[-1] else "HWC")
    sides = [size for size, axis in zip(shape, layout, strict=False) if axis in "HW"]
    return layout if sides and min(sides) >= MIN_IMAGE_SIDE else ""
