"""The leaves of an action space, and their values in an algorithm's units and the environment's."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.spaces.fields import OPTION, UNCHOSEN, BadData

_MOST_CHOICES = 64
"""An integer Box with more values than this in a dimension is continuous, and rounded."""

_UNBOUNDED = 1e15
"""Limits such as float32's largest value stand for no limit."""


@dataclasses.dataclass(frozen=True)
class Part:
    """A leaf of an action space. `low` and `high` are flat and inclusive.

    In an algorithm's units, choices count from zero, and a bounded dimension runs from -1 to 1.
    """

    discrete: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[Any, ...]
    high: tuple[Any, ...]

    @cached_property
    def choices(self) -> tuple[int, ...]:
        limits = zip(self.low, self.high, strict=True)
        return tuple(high - low + 1 for low, high in limits) if self.discrete else ()

    @cached_property
    def bounded(self) -> np.ndarray:
        return (np.abs(self.low) < _UNBOUNDED) & (np.abs(self.high) < _UNBOUNDED)

    @property
    def inner_dtype(self) -> str:
        return "int32" if self.discrete else "float32"

    def decode(self, actions: Any) -> Any:
        if not self.low:
            return self.shaped(actions)
        if self.discrete:
            if self._is_plain and type(actions) is np.ndarray:
                return actions[:, 0].astype(np.int64)
            return self.shaped(actions + np.array(self.low))
        xp, (scale, centre, low, high) = np, self._affine
        if type(actions) is not np.ndarray:
            xp, low, high = actions.__array_namespace__(), _inwards(low, high), _inwards(high, low)
        native = actions if self._is_unit else actions * scale + centre
        native = xp.minimum(xp.maximum(native, low), high)
        if self.dtype == "float32" and len(self.shape) == 1:
            return native
        return self.shaped(native if "float" in self.dtype else xp.round(native))

    def shaped(self, flat: Any) -> Any:
        dtype = self.dtype if isinstance(flat, np.ndarray) else self.inner_dtype
        return flat.astype(dtype).reshape(len(flat), *self.shape)

    def first(self, actions: np.ndarray) -> Any:
        return actions[0] if self.discrete and not self.shape else actions[0, ...]

    def check(self, action: Any) -> np.ndarray:
        """One action that the user's code chose, as a decoded batch of one."""
        is_unchosen = action is UNCHOSEN
        array = np.clip(0, self.low, self.high) if is_unchosen else np.asarray(action)
        if array.dtype.kind not in "fiub" or array.size != len(self.low):
            raise BadData(f"the action {action!r} does not have the space's shape {self.shape}")
        flat = array.ravel().astype(float)
        self._require(np.isfinite(flat), action)
        if self.discrete:
            self._require((flat >= self.low) & (flat <= self.high) & (flat % 1 == 0), action)
        return self.shaped(array[None])

    def encode(self, action: Any) -> np.ndarray:
        native = self.check(action).reshape(1, -1)
        if self.discrete:
            return native - np.array(self.low)
        scale, centre, low, high = self._affine
        flat = (native - centre) / np.where(scale > 0, scale, 1)
        inside = (native >= low) & (native <= high)
        self._require(np.where(self.bounded, np.abs(flat) <= 1.001, inside), action)
        return flat

    def encode_clipped(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """A batch clipped and encoded, and which rows were clipped. A wrong choice is refused."""
        array = np.asarray(actions)
        if array.dtype.kind not in "fiub" or array.size != len(array) * len(self.low):
            self.check(array[0])
        native = array.reshape(len(array), -1).astype(float)
        inside = np.clip(native, self.low, self.high)
        is_valid = (native == inside.round()) if self.discrete else np.isfinite(native)
        if not is_valid.all():
            self.check(array[is_valid.all(1).argmin()])
        if self.discrete:
            return native - self.low, np.zeros(len(array), bool)
        scale, centre, *_ = self._affine
        slack = np.where(self.bounded, scale / 1000, 0)
        flat = (inside.astype(self.dtype) - centre) / np.where(scale > 0, scale, 1)
        return flat, (np.abs(native - inside) > slack).any(1)

    def is_within(self, other: "Part") -> bool:
        """Whether all its values are in the other's space, up to rounding."""
        if (self.discrete, self.shape) != (other.discrete, other.shape):
            return False
        limits = np.array([self.low, self.high])
        return np.allclose(limits, np.clip(limits, other.low, other.high), 1e-6, 0)

    def _require(self, inside: np.ndarray, action: Any) -> None:
        if not inside.all():
            raise BadData(f"the action {action!r} is outside the action space ({self})")

    @cached_property
    def _is_plain(self) -> bool:
        return (self.shape, self.low, self.dtype) == ((), (0,), "int64")

    @cached_property
    def _is_unit(self) -> bool:
        return {*self.low} == {-1} and {*self.high} == {1}

    @cached_property
    def _affine(self) -> tuple[np.ndarray, ...]:
        """The scale, centre and limits that turn an algorithm's action into the environment's."""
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
        if not self.low:
            return "empty"
        if self.discrete:
            start = f", from {list(self.low)}" if any(self.low) else ""
            return f"one of {' x '.join(map(str, self.choices))}{start}"
        if len(set(self.low)) == len(set(self.high)) == 1:
            return f"numbers {self.shape} in [{self.low[0]:g}, {self.high[0]:g}]"
        low, high = (", ".join(f"{x:g}" for x in limit) for limit in (self.low, self.high))
        return f"numbers {self.shape} from [{low}] to [{high}]"


def tree_of(space: Any) -> Any:
    """A `Part`, or dicts and tuples of them. A OneOf is a dict of its index and its options."""
    low: Any
    high: Any
    match space:
        case spaces.Dict() if len(space):
            return {key: tree_of(part) for key, part in space.items()}
        case spaces.Tuple() if len(space):
            return tuple(map(tree_of, space))
        case spaces.OneOf():
            options = {f"{OPTION}{i}": tree_of(part) for i, part in enumerate(space.spaces)}
            return {0: tree_of(spaces.Discrete(len(space))), **options}
        case spaces.Discrete():
            discrete, low, high = True, int(space.start), int(space.start) + int(space.n) - 1
        case spaces.MultiDiscrete():
            discrete, low, high = True, space.start, space.start + (space.nvec - 1)
        case spaces.MultiBinary():
            discrete, low, high = True, np.zeros(space.shape, int), np.ones(space.shape, int)
        case spaces.Box():
            low, high, whole = space.low, space.high, space.low.dtype.kind != "f"
            discrete = (
                whole and low.size > 0 and bool((high.astype(float) - low < _MOST_CHOICES).all())
            )
        case _:
            raise UsageError(
                f"Hotlap cannot choose actions in {space}. Wrap the environment so that it "
                "takes Box, Discrete, MultiDiscrete or MultiBinary, alone or nested."
            )
    low, high = (tuple(map(int if discrete else float, np.ravel(x))) for x in (low, high))
    return Part(discrete, space.shape or (), np.dtype(space.dtype).name, low, high)


def _inwards(limit: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`limit` in float32, rounded towards the `other` limit so that it stays inside the space."""
    near, far = limit.astype(np.float32), other.astype(np.float32)
    return np.where((near - limit) * (other - limit) < 0, np.nextafter(near, far), near)
