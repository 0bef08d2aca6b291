"""Arrays while a program is compiled: views of its one block of memory, and expressions of them."""

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotlap.compute.native.ir import TYPES, Function, Unsupported, Vector

Shape = tuple[int, ...]

ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The elements in one vector: `count` of them along `axis`, from `index` on."""

    function: Function
    index: tuple[Any, ...]
    axis: int | None
    count: int


@dataclasses.dataclass(eq=False)
class Allocation:
    """Its place in memory is used again once no view refers to it."""

    start: int


@dataclasses.dataclass(frozen=True)
class View:
    """`address` is a value of the main function. `offset` and `strides` are in bytes."""

    allocation: Allocation
    address: str
    offset: int
    shape: Shape
    strides: Shape
    dtype: str

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def with_axes(self, axes: Sequence[int | None], shape: Shape | None = None) -> "View":
        """These axes in this order. None is a new one; one of size 1 repeats to fill `shape`."""
        sizes = [1 if axis is None else self.shape[axis] for axis in axes]
        strides = (self.strides[a or 0] if n > 1 else 0 for a, n in zip(axes, sizes, strict=True))
        return dataclasses.replace(self, shape=tuple(shape or sizes), strides=tuple(strides))

    def window(self, starts: Sequence[int], shape: Shape, steps: Shape | None = None) -> "View":
        offset = self.offset + int(np.dot(starts, self.strides))
        strides = tuple(np.multiply(self.strides, steps or 1).tolist())
        return dataclasses.replace(self, offset=offset, shape=tuple(shape), strides=strides)

    def part(self, axis: int, start: int, size: int) -> "View":
        starts, shape = [0] * len(self.shape), list(self.shape)
        starts[axis], shape[axis] = start, size
        return self.window(starts, tuple(shape))

    def split(self, sizes: Sequence[int], axis: int) -> list["View"]:
        starts = itertools.accumulate(map(int, sizes), initial=0)
        return [self.part(axis, start, int(n)) for start, n in zip(starts, sizes, strict=False)]

    def row(self, main: Function, index: Any, axis: int = 0) -> "View":
        """At an index that is known only when the program runs."""
        rest = self.with_axes([other for other in range(len(self.shape)) if other != axis])
        return dataclasses.replace(
            rest, address=main.offset(self.address, index, self.strides[axis])
        )

    def load(self, at: Lanes) -> Vector:
        stored = Vector(at.function, "", "uint8" if self.dtype == "bool" else self.dtype, at.count)
        address, stride = self._locate(at)
        if stride == self.itemsize:
            vector = stored.new(f"load {stored.type}, ptr {address}, align 1")
        elif stride:
            vector = stored.new(
                f"call {stored.type} @llvm.masked.gather({address}, {stored.like(0)})"
            )
        else:
            one = dataclasses.replace(stored, lanes=1)
            vector = one.new(f"load {one.type}, ptr {address}, align 1").shuffle([0] * at.count)
        return vector.binary("icmp ne", 0, "bool") if self.dtype == "bool" else vector

    def store(self, at: Lanes, vector: Vector) -> None:
        vector = vector.cast("zext", "uint8") if self.dtype == "bool" else vector
        address, stride = self._locate(at)
        at.function.lines.append(
            f"store {vector}, ptr {address}, align 1"
            if stride in (0, self.itemsize)
            else f"call void @llvm.masked.scatter({vector}, {address})"
        )

    def _locate(self, at: Lanes) -> tuple[str, int]:
        function, stride = at.function, self.strides[at.axis or 0] if at.count > 1 else 0
        address = function.parameter((self.address, self.offset))
        for index, step in zip(at.index, self.strides, strict=True):
            address = function.offset(address, index, step)
        if stride in (0, self.itemsize):
            return address, stride
        distances = ", ".join(f"i64 {lane * stride}" for lane in range(at.count))
        each = function.value(f"getelementptr i8, ptr {address}, <{at.count} x i64> <{distances}>")
        return f"<{at.count} x ptr> {each}, i32 1, <{at.count} x i1> splat (i1 1)", stride


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """An elementwise operation that is worked out inside the loop that needs it."""

    operation: Callable[..., Vector]
    operands: Sequence["Tensor"]
    shape: Shape
    dtype: str

    def load(self, at: Lanes) -> Vector:
        return self.operation(*[operand.load(at) for operand in self.operands])


Tensor = View | Expression


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """Views end to end along `axis`, which are copied only once it is known where to."""

    parts: Sequence[View]
    axis: int
    shape: Shape
    dtype: str

    def into(self, out: View) -> list[tuple[View, View]]:
        places = out.split([part.shape[self.axis] for part in self.parts], self.axis)
        return list(zip(places, self.parts, strict=True))


class Memory:
    """Hands out places in the block. `constants` are to be written there before the first call."""

    def __init__(self) -> None:
        self.size = 0
        self.constants: list[tuple[View, np.ndarray]] = []
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def allocate(
        self, shape: Shape, dtype: Any, last: int | None = None, lasting: bool = False
    ) -> View:
        """In rows, or else with the axis `last` innermost. A `lasting` place is never shared."""
        if str(dtype) not in TYPES:
            raise Unsupported(f"arrays of {dtype}")
        strides, size = [0] * len(shape), np.dtype(dtype).itemsize
        for axis in sorted(range(len(shape)), key=lambda axis: (axis != last, -axis)):
            strides[axis], size = size * (shape[axis] > 1), size * shape[axis]
        size = math.ceil(size / ALIGNMENT) * ALIGNMENT
        if lasting or not self._free[size]:
            self._free[size].append(self.size)
            self.size += size
        allocation = Allocation(self._free[size].pop())
        if not lasting:
            weakref.finalize(allocation, self._free[size].append, allocation.start)
        return View(allocation, "%p0", allocation.start, tuple(shape), tuple(strides), str(dtype))

    def constant(self, value: Any, dtype: Any) -> View:
        view = self.allocate(np.shape(value), dtype, lasting=True)
        self.constants.append((view, np.asarray(value, dtype)))
        return view
