"""The kinds of leaf that an observation has, and how each is checked and stored."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from hotlap.core.errors import UsageError

Path = tuple[str | int, ...]
Count = Annotated[int, Meta(gt=0)]
_Limit = Annotated[float, Meta(ge=-256, lt=2**16)]

LARGEST = 3e38
"""Any number beyond this is infinite in float32."""

MIN_IMAGE_SIDE = 36
"""The smallest picture that the convolutional encoder can read. Smaller ones are grids."""


OPTION, UNCHOSEN = "one_of_", object()


class BadData(UsageError):
    """A value does not fit its space. The caller adds where the value came from."""


class NotFinite(BadData):
    """A number is NaN or infinite, as when a simulation blows up."""


class Port(NamedTuple):
    """An input or output of an exported policy. `inner` is the 32-bit type that JAX uses for it."""

    path: Path
    shape: tuple[int, ...]
    dtype: str
    inner: str


def name_of(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def labelled(path: Path, part: object) -> str:
    return f"{'/'.join(map(str, path))}: {part}" if path else str(part)


def consecutive(sizes: Iterable[int], start: int = 0) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=start))]


def sides(shape: tuple[int, ...], layout: str) -> list[int]:
    """The height and the width."""
    return [size for size, axis in zip(shape, layout, strict=False) if axis in "HW"]


def is_option(key: Any) -> bool:
    """A OneOf is read as its index, at 0, and all its options, at one_of_0, one_of_1 and so on."""
    return isinstance(key, str) and key.startswith(OPTION)


def follow(path: Path, value: Any, root: str) -> Any:
    """The part of `value` at `path`, or `UNCHOSEN` if that is in an unchosen option of a OneOf."""
    try:
        for key in path:
            if isinstance(value, tuple | list) and is_option(key):
                if key != f"{OPTION}{int(value[0])}":
                    return UNCHOSEN
                key = 1
            value = value[key]
    except (LookupError, TypeError, ValueError):
        raise BadData(f"{name_of(root, path)} is missing") from None
    return value


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of an observation space. `dtype` is the type that it is stored in.

    `to_stored`, `fits` and `from_ports` take NumPy's arrays or JAX's.
    """

    kind: ClassVar[str]

    path: Path
    shape: tuple[int, ...]
    dtype: Literal["float32", "uint8", "int8", "bool", "int32"]
    critic_only: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def name(self) -> str:
        return name_of("observation", self.path)

    def leaves(self) -> Sequence["Field"]:
        """The field itself, or for a list the fields of one entity, with their whole paths."""
        return [self]

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def counts(self) -> tuple[int, ...]:
        """How many values each of its categories can take."""
        return ()

    @property
    def frames(self) -> int:
        """How many frames it has. The replay buffer stores each frame only once."""
        return 0

    def pictures(self, stored: np.ndarray) -> list[np.ndarray]:
        """One observation as 8-bit images, for display."""
        return []

    def ports(self) -> list[Port]:
        return [Port(self.path, self.shape, "int64" if self.counts else self.dtype, self.dtype)]

    def from_ports(self, values: Sequence[Any]) -> Any:
        """A batch of one, from a value for each of its `ports`."""
        return self.to_stored(values[0]).reshape(1, *self.stored_shape)

    def from_columns(self, column: Callable[[Path], Any], rows: int) -> np.ndarray:
        """A batch from a dataset's arrays, of which there is one for each of its `ports`."""
        return self.convert(column(self.path), (rows,))

    def pick(self, observation: Any) -> Any:
        return follow(self.path, observation, "observation") if self.path else observation

    def batch_size(self, values: Any) -> int:
        return np.shape(values)[0] if np.ndim(values) else 1

    def to_stored(self, array: Any, batch: tuple[int, ...] = ()) -> Any:
        """`array` in the stored layout, which may be a view of it. Only its shape is checked."""
        # A single number is accepted in any shape.
        expected = batch + self.shape
        if array.shape != expected and not array.size == math.prod(batch) == math.prod(expected):
            raise BadData(f"{self.name} has shape {array.shape}, but {expected} is expected")
        return array.reshape(batch + self.stored_shape)

    def fits(self, stored: Any) -> Any:
        """Whether its stored type can hold these values, and any category is inside its space."""
        if self.dtype in ("float32", stored.dtype):
            return True
        with np.errstate(invalid="ignore"):
            return (stored.astype(self.dtype) == stored).all()

    def convert(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`to_stored` of whatever an environment gave, after checking that the values fit."""
        if value is UNCHOSEN:
            return np.zeros(self.stored_shape, self.dtype)
        try:
            array = np.asarray(value)
        except ValueError:
            raise BadData(f"{self.name} is ragged, but its space has shape {self.shape}") from None
        if array.dtype.kind not in "fiub":
            raise BadData(f"{self.name} holds {value!r}, which is not a number")
        stored = self.to_stored(array, batch)
        if self.dtype == "float32" or self.fits(stored):
            return stored
        kind = BadData if np.isfinite(array).all() else NotFinite
        if self.counts:
            raise kind(f"{self.name} is {np.squeeze(array)}, which is outside its space")
        raise kind(f"{self.name} holds values that its space's {self.dtype} cannot")


class Numbers(Field):
    """Stored as float32, or in their one-byte type."""

    kind = "numbers"

    def __str__(self) -> str:
        return f"numbers {self.shape}" + (", flattened" if len(self.shape) > 1 else "")


class Flags(Field):
    """Zeros and ones, which are never standardised."""

    kind = "flags"

    def __str__(self) -> str:
        return f"flags {self.shape}"


@dataclasses.dataclass(frozen=True)
class Categories(Field):
    """Stored flat, and counted from zero."""

    kind = "categories"

    choices: tuple[int, ...]
    start: tuple[Annotated[int, Meta(gt=-(2**63), le=2**63 - 1)], ...]

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (len(self.choices),)

    @property
    def counts(self) -> tuple[int, ...]:
        return self.choices

    def to_stored(self, array: Any, batch: tuple[int, ...] = ()) -> Any:
        return super().to_stored(array, batch) - np.array(self.start)

    def fits(self, stored: Any) -> Any:
        return ((stored >= 0) & (stored < np.array(self.choices)) & (stored % 1 == 0)).all()

    def __str__(self) -> str:
        return f"one of {' x '.join(map(str, self.choices))}"


@dataclasses.dataclass(frozen=True)
class Planes(Field):
    """An image or a grid, stored as given. `layout` orders frames, channels, height and width."""

    layout: Literal["HW", "HWC", "CHW", "FHWC", "FCHW"]
    limits: tuple[_Limit, _Limit]
    unbounded: bool = dataclasses.field(default=False, kw_only=True)
    """If set, `limits` are 1 apart, and a network reads the symlog of the values."""

    @functools.cached_property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape, 1) if self.layout == "HW" else self.shape

    def channels_last(self, stored: Any) -> Any:
        """As (..., height, width, channels of all frames), in any array library."""
        axes = "HWC" if self.layout == "HW" else self.layout
        batch = stored.ndim - len(axes)
        order = [batch + axes.index(axis) for axis in "HWFC" if axis in axes]
        moved = stored.transpose(*range(batch), *order)
        return moved.reshape(*moved.shape[: batch + 2], math.prod(moved.shape[batch + 2 :]))


@dataclasses.dataclass(frozen=True)
class Grid(Planes):
    """A board, or a small picture. Each cell's lowest `codes` values are also read one-hot."""

    kind = "grid"

    codes: Annotated[int, Meta(ge=0, le=256)]

    def __str__(self) -> str:
        return f"grid {self.shape}" + (f", {self.codes} codes one-hot" if self.codes else "")


@dataclasses.dataclass(frozen=True)
class Image(Planes):
    kind = "image"

    stacked: bool = dataclasses.field(default=False, compare=False)
    """Whether its channels are the last few frames, which a replay buffer can share."""

    @property
    def frames(self) -> int:
        return self.shape[0] if self.stacked else 1

    def pictures(self, stored: np.ndarray) -> list[np.ndarray]:
        """One image for each colour frame, or else one for each channel."""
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
