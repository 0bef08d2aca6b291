"""Arrays while a program is compiled: views of its one block of memory, and expressions of them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hotlap.compute.native.ir import ITEMSIZES, Function, Vector

Shape = tuple[int, ...]

BLOCK = "%p0"
"""The main function's first parameter: the address of the program's memory."""


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The elements in one vector: `count` of them along `axis`, from `index` on."""

    function: Function
    index: tuple[Any, ...]
    axis: int | None
    count: int


@dataclasses.dataclass(eq=False)
class Site:
    """`size` bytes from `start`, in the block or `inside` another site.

    Kernels are numbered as they are written. `first` and `last` are those that use the site.
    """

    start: int
    size: int
    movable: bool = True
    first: float = math.inf
    last: float = -1
    inside: "Site | None" = None
    made_from: dict["Site", int] = dataclasses.field(default_factory=dict)
    """The sites that its first kernel read elementwise, each with the offset of that read."""

    @property
    def place(self) -> int:
        return self.start + (self.inside.place if self.inside else 0)

    def note(self, first: float, last: float) -> None:
        self.first, self.last = min(self.first, first), max(self.last, last)
        if self.inside:
            self.inside.note(first, last)


@dataclasses.dataclass(eq=False)
class Allocation:
    """Owns a site, whose bytes are reused once no view refers to it or to one `inside` it.

    No view may be in a reference cycle, or the code would depend on when garbage is collected.
    """

    site: Site
    inside: "Allocation | None" = None

    @property
    def outermost(self) -> "Allocation":
        return self.inside.outermost if self.inside else self


@dataclasses.dataclass(frozen=True)
class View:
    """A strided array at `address` (a pointer in the main function) + site place + `offset`.

    `offset` and `strides` are in bytes.
    """

    allocation: Allocation
    address: str
    offset: int
    shape: Shape
    strides: Shape
    dtype: str

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def is_in_rows(self) -> bool:
        return self.strides == self.in_rows(self.shape).strides

    def views(self) -> Iterator["View"]:
        yield self

    @property
    def is_dense(self) -> bool:
        """Whether it has a fixed address, and covers a contiguous range with no repeats."""
        in_order = self.with_axes(self.outermost_first(range(len(self.shape))))
        return self.address == BLOCK and in_order.is_in_rows

    def is_all_of(self, site: Site) -> bool:
        return self.is_dense and math.prod(self.shape) * self.itemsize == site.size

    def may_overlap(self, other: "View") -> bool:
        if self.allocation.outermost is not other.allocation.outermost:
            return False
        (start, end), (other_start, other_end) = self._span(), other._span()
        return start < other_end and other_start < end

    def _span(self) -> tuple[int, int]:
        site = self.allocation.site
        if not self.is_dense:
            return site.place, site.place + site.size
        start = site.place + self.offset
        return start, start + math.prod(self.shape) * self.itemsize

    def outermost_first(self, axes: Iterable[int]) -> list[int]:
        """These axes by falling stride. Broadcast axes keep their positions."""
        axes = list(axes)
        moving = sorted((a for a in axes if self.strides[a]), key=lambda a: -abs(self.strides[a]))
        return [moving.pop(0) if self.strides[axis] else axis for axis in axes]

    def in_rows(self, shape: Shape) -> "View":
        """The same bytes as a row-major array of this shape."""
        steps = (math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))
        strides = tuple(self.itemsize * step for step in steps)
        return dataclasses.replace(self, shape=tuple(shape), strides=strides)

    def merged(self, axis: int) -> "View | None":
        """With this axis and the next as one, if one stride can step through both."""
        (outer, inner), (far, near) = self.shape[axis : axis + 2], self.strides[axis : axis + 2]
        if min(outer, inner) > 1 and far != near * inner:
            return None
        shape = *self.shape[:axis], outer * inner, *self.shape[axis + 2 :]
        strides = *self.strides[:axis], near if inner > 1 else far, *self.strides[axis + 2 :]
        return dataclasses.replace(self, shape=shape, strides=strides)

    def with_axes(self, axes: Sequence[int | None], shape: Shape | None = None) -> "View":
        """These axes in this order. None adds an axis, and size 1 is broadcast to `shape`."""
        sizes = [1 if axis is None else self.shape[axis] for axis in axes]
        strides = (self.strides[a or 0] if n > 1 else 0 for a, n in zip(axes, sizes, strict=True))
        return dataclasses.replace(self, shape=tuple(shape or sizes), strides=tuple(strides))

    def window(self, starts: Sequence[int], shape: Shape, steps: Shape | None = None) -> "View":
        offset = self.offset + int(np.dot(starts, self.strides))
        strides = tuple(np.multiply(self.strides, steps or 1).tolist())
        return dataclasses.replace(self, offset=offset, shape=tuple(shape), strides=strides)

    def reversed(self, axes: Sequence[int]) -> "View":
        starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(self.shape)]
        return self.window(starts, self.shape, tuple(-1 if start else 1 for start in starts))

    def part(self, axis: int, start: int, size: int) -> "View":
        starts, shape = [0] * len(self.shape), list(self.shape)
        starts[axis], shape[axis] = start, size
        return self.window(starts, tuple(shape))

    def moved(self, main: Function, steps: dict[int, Any]) -> "View":
        """Shifted along these axes, by steps that are known only at run time."""
        address = self.address
        for axis, step in steps.items():
            address = main.offset(address, step, self.strides[axis])
        return dataclasses.replace(self, address=address)

    def row(self, main: Function, index: Any, axis: int = 0) -> "View":
        others = [other for other in range(len(self.shape)) if other != axis]
        return self.moved(main, {axis: index}).with_axes(others)

    def at(self, main: Function, places: Sequence[Any]) -> "View":
        """Indexed along its leading axes."""
        return functools.reduce(lambda x, place: x.row(main, place), places, self)

    def load(self, at: Lanes) -> Vector:
        stored = Vector(at.function, "", "uint8" if self.dtype == "bool" else self.dtype, at.count)
        address, stride = self._locate(at)
        if stride == self.itemsize:
            vector = stored.load(address)
        elif stride:
            vector = stored.new(
                f"call {stored.type} @llvm.masked.gather({address}, {stored.like(0)})"
            )
        else:
            vector = dataclasses.replace(stored, lanes=1).load(address).shuffle([0] * at.count)
        return vector.binary("icmp ne", 0, "bool") if self.dtype == "bool" else vector

    def store(self, at: Lanes, vector: Vector) -> None:
        vector = vector.cast("zext", "uint8") if self.dtype == "bool" else vector
        address, stride = self._locate(at)
        if stride in (0, self.itemsize):
            vector.store(address)
        else:
            at.function.lines.append(f"call void @llvm.masked.scatter({vector}, {address})")

    def _locate(self, at: Lanes) -> tuple[str, int]:
        function, stride = at.function, self.strides[at.axis or 0] if at.count > 1 else 0
        address = function.parameter((self.allocation.site, self.address, self.offset))
        for index, step in zip(at.index, self.strides, strict=True):
            address = function.offset(address, index, step)
        if stride in (0, self.itemsize):
            return address, stride
        distances = ", ".join(f"i64 {lane * stride}" for lane in range(at.count))
        each = function.value(f"getelementptr i8, ptr {address}, <{at.count} x i64> <{distances}>")
        return f"<{at.count} x ptr> {each}, i32 1, <{at.count} x i1> splat (i1 1)", stride


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A lazy elementwise operation, which is evaluated inside the loop that reads it."""

    operation: Callable[..., Vector]
    operands: Sequence["Tensor"]
    shape: Shape
    dtype: str

    def load(self, at: Lanes) -> Vector:
        return self.operation(*[operand.load(at) for operand in self.operands])

    def mapped(self, change: Callable[[View], Any]) -> "Expression":
        """With the same change of shape made to each view that it reads."""
        operands = [change(x) if isinstance(x, View) else x.mapped(change) for x in self.operands]
        return Expression(self.operation, operands, operands[0].shape, self.dtype)

    def with_axes(self, axes: Sequence[int]) -> "Expression":
        return self.mapped(lambda x: x.with_axes(axes))

    def merged(self, axis: int) -> "Expression":
        return self.mapped(lambda x: x.merged(axis))

    def part(self, axis: int, start: int, size: int) -> "Expression":
        return self.mapped(lambda x: x.part(axis, start, size))

    def views(self) -> Iterator[View]:
        for operand in self.operands:
            yield from operand.views()


Tensor = View | Expression


def split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    return [x.part(axis, start, int(n)) for start, n in zip(starts, sizes, strict=False)]


def as_matrix(x: Any) -> Any:
    """With all its axes but the last as one, or None if that needs a copy."""
    while len(x.shape) > 2:
        if not all(view.merged(0) for view in x.views()):
            return None
        x = x.merged(0)
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """A matrix product that is launched once the elementwise operations after it are known.

    `value` is those operations on `out`. `launch(value)` does them to each tile of the product
    while it is still in registers, and leaves the result in `out`.
    """

    launch: Callable[[Tensor], None]
    factors: Sequence[View]
    out: View
    value: Tensor
    dtype: str = "float32"

    @property
    def shape(self) -> Shape:
        return self.out.shape

    def views(self) -> Iterator[View]:
        return itertools.chain(self.factors, self.value.views())


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """A lazy concatenation along `axis`. The parts are copied once their destination is known."""

    parts: Sequence[View]
    axis: int
    shape: Shape
    dtype: str

    def views(self) -> Iterator[View]:
        return iter(self.parts)

    def into(self, out: View) -> list[tuple[View, View]]:
        places = split(out, [part.shape[self.axis] for part in self.parts], self.axis)
        return list(zip(places, self.parts, strict=True))
