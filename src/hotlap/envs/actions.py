"""Actions of any space, from the two forms that algorithms choose in.

A discrete action is a flat int32 vector of choices counted from zero. A continuous action is a
flat float32 vector in which -1 and 1 are the limits of each bounded dimension.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.envs.observations import BadData

_MOST_CHOICES = 64
"""An integer Box with more values than this in a dimension is continuous, and rounded."""

_UNBOUNDED = 1e15
"""Limits such as float32's largest value stand for no limit."""


@dataclasses.dataclass(frozen=True)
class Actions:
    """The actions of one space. `low` and `high` are flat and inclusive."""

    discrete: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        low: Any
        high: Any
        match space:
            case spaces.Discrete():
                discrete, low, high = True, int(space.start), int(space.start) + int(space.n) - 1
            case spaces.MultiDiscrete():
                discrete, low, high = True, space.start, space.start + (space.nvec - 1)
            case spaces.MultiBinary():
                discrete, low, high = True, np.zeros(space.shape, int), np.ones(space.shape, int)
            case spaces.Box() if space.low.size:
                low, high = space.low, space.high
                whole = low.dtype.kind != "f"
                discrete = whole and bool((high.astype(float) - low < _MOST_CHOICES).all())
            case _:
                raise UsageError(
                    f"Hotlap cannot choose actions in {space}. Wrap the environment so that it "
                    "takes one Box, Discrete, MultiDiscrete or MultiBinary."
                )
        number = int if discrete else float
        low, high = (tuple(map(number, np.ravel(limit))) for limit in (low, high))
        return cls(discrete, space.shape or (), np.dtype(space.dtype).name, low, high)

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def width(self) -> int:
        """The entries of an action whose choices are one-hot."""
        return sum(self.choices) if self.discrete else self.size

    @functools.cached_property
    def choices(self) -> tuple[int, ...]:
        """How many choices each component of a discrete action has."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @functools.cached_property
    def bounded(self) -> np.ndarray:
        return (np.abs(self.low) < _UNBOUNDED) & (np.abs(self.high) < _UNBOUNDED)

    def zeros(self, *batch: int) -> np.ndarray:
        return np.zeros((*batch, self.size), np.int32 if self.discrete else np.float32)

    def random(self, rng: np.random.Generator, size: int, legal: np.ndarray | None) -> np.ndarray:
        """A batch that is uniform over the legal choices, or from -1 to 1."""
        if not self.discrete:
            return rng.uniform(-1, 1, (size, self.size)).astype(np.float32)
        draws = rng.random((size, sum(self.choices))) + (0 if legal is None else legal)
        parts = np.split(draws, np.cumsum(self.choices)[:-1], axis=1)
        return np.stack([part.argmax(1) for part in parts], axis=1).astype(np.int32)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """A new batch in the environment's own units, shape and type, inside its limits."""
        if self.discrete:
            native = actions + self._start
        else:
            scale, centre, low, high = self.affine
            native = np.minimum(np.maximum(actions * scale + centre, low), high)
            if not self.dtype.startswith("float"):
                native = np.rint(native)
        return native.astype(self.dtype, copy=False).reshape(len(actions), *self.shape)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The reverse of `decode`."""
        flat = actions.reshape(len(actions), -1)
        if self.discrete:
            return (flat - self._start).astype(np.int32)
        scale, centre, _, _ = self.affine
        return ((flat - centre) / np.where(scale > 0, scale, 1)).astype(np.float32)

    def first(self, actions: np.ndarray) -> Any:
        """The first of a decoded batch, of the type that its space's samples have."""
        return actions[0] if self.discrete and not self.shape else actions[0, ...]

    def check(self, action: Any) -> np.ndarray:
        """One action that the user's code chose, as an array of the space's shape and type."""
        array = np.asarray(action)
        if array.dtype.kind not in "fiub" or array.size != self.size:
            raise BadData(f"the action {action!r} does not have the space's shape {self.shape}")
        flat = array.ravel().astype(float)
        inside = (flat >= self.low) & (flat <= self.high) & (flat % 1 == 0)
        if not (inside if self.discrete else np.isfinite(flat)).all():
            raise BadData(f"the action {action!r} is outside the action space ({self})")
        return array.reshape(self.shape).astype(self.dtype)

    @functools.cached_property
    def _start(self) -> np.ndarray:
        return np.array([self.low], np.int64)

    @functools.cached_property
    def affine(self) -> tuple[np.ndarray, ...]:
        """The scale, centre and limits that turn a continuous action into the environment's."""
        # Arithmetic in float32 is exact at the limits only where the space itself is float32.
        dtype = np.float32 if self.dtype == "float32" else np.float64
        most = min(_UNBOUNDED, 65504.0 if self.dtype == "float16" else math.inf)
        low, high = np.array(self.low), np.array(self.high)
        near_low, near_high = np.clip(low, -most, most), np.clip(high, -most, most)
        scale = np.where(self.bounded, (near_high - near_low) / 2, 1.0)
        centre = np.where(self.bounded, (near_high + near_low) / 2, np.clip(0.0, low, high))
        limits = np.minimum(near_low, high), np.maximum(near_high, low)
        return tuple(array.astype(dtype)[None] for array in (scale, centre, *limits))

    def __str__(self) -> str:
        if self.discrete:
            start = f", from {list(self.low)}" if any(self.low) else ""
            return f"one of {' x '.join(map(str, self.choices))}{start}"
        if len(set(self.low)) == len(set(self.high)) == 1:
            return f"numbers {self.shape} in [{self.low[0]:g}, {self.high[0]:g}]"
        low, high = (", ".join(f"{x:g}" for x in limit) for limit in (self.low, self.high))
        return f"numbers {self.shape} from [{low}] to [{high}]"
