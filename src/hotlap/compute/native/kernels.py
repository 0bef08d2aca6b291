"""The loops that do the arithmetic: over elements, over reduced axes, and over a matrix product."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm

from hotlap.compute.native import elementwise
from hotlap.compute.native.ir import Function, Unsupported, Vector
from hotlap.compute.native.tensors import Expression, Lanes, Memory, Shape, Tensor, View

_LANES = 16
_IS_WIDE = bool(llvm.get_host_cpu_features().get("avx512f"))
_COLUMNS, _SUMS = (64, 384) if _IS_WIDE else (16, 96)
"""The width and the size of a product's tile, which takes three quarters of the registers."""

_LARGEST_PRODUCT, _LARGEST_OPERAND = 10_000_000, 2**18
"""Beyond these XLA is the faster, as it blocks for the cache and uses threads."""


class Kernels:
    """Each loop nest is a function that `main` calls. Equal ones are compiled once."""

    def __init__(self) -> None:
        self.main, self.memory = Function(), Memory()
        self.main.parameter("memory")
        self.names: dict[str, str] = {}

    def in_memory(self, x: Tensor) -> View:
        if isinstance(x, View):
            return x
        return self.write(self.memory.allocate(x.shape, x.dtype, _lane_axis(x.shape)), x)

    def copy(self, x: Tensor) -> View:
        """In rows."""
        return self.write(self.memory.allocate(x.shape, x.dtype), x)

    def write(self, out: View, x: Tensor) -> View:
        """`x` must not read `out`."""
        with self._kernel() as function:
            start = Lanes(function, (0,) * len(x.shape), _lane_axis(x.shape), 1)
            _over(start, x.shape, range(len(x.shape)), lambda at: out.store(at, x.load(at)))
        return out

    def reduce(self, x: Tensor, axes: Sequence[int], join: Any, identity: Any) -> View:
        kept, lane_axis = [a for a in range(len(x.shape)) if a not in axes], _lane_axis(x.shape)
        shape = tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape))
        out = self.memory.allocate(shape, x.dtype, lane_axis)

        def add(at: Lanes, total: Vector) -> list[Vector]:
            return [join(total, x.load(at).resized(total.lanes, identity))]

        def finish(at: Lanes) -> None:
            lanes = _power_of_two(1 if lane_axis is None else min(x.shape[lane_axis], _LANES))
            first = Vector(at.function, "", x.dtype, lanes).like(identity)
            (total,) = _over(at, x.shape, axes, add, first)
            while lane_axis in axes and (half := total.lanes // 2):
                total = join(total.resized(half), total.shuffle(range(half, 2 * half)))
            out.store(at, total.resized(at.count))

        with self._kernel() as function:
            _over(Lanes(function, (0,) * len(shape), lane_axis, 1), x.shape, kept, finish)
        return out.with_axes(kept)

    def product(self, a: View, b: View) -> View:
        (rows, depth), columns = a.shape, b.shape[1]
        if rows * depth * columns > _LARGEST_PRODUCT or depth * columns > _LARGEST_OPERAND:
            raise Unsupported("a large product")
        if columns == 1:
            terms = Expression(elementwise.mul, [a, b.with_axes([1, 0], a.shape)], a.shape, a.dtype)
            return self.reduce(terms, [1], elementwise.add, 0).with_axes([0, None])
        # This is a weight's gradient, which JAX goes on to transpose. It is made in that order,
        # unless its rows would then be too short to fill a register.
        if a.strides[0] == a.itemsize and depth > 1 and rows >= min(columns, _LANES // 2):
            return self._tiled(b.with_axes([1, 0]), a.with_axes([1, 0])).with_axes([1, 0])
        return self._tiled(a, b if b.strides[1] == b.itemsize else self.copy(b))

    def _tiled(self, a: View, b: View) -> View:
        (rows, depth), columns = a.shape, b.shape[1]
        out = self.memory.allocate((rows, columns), "float32")

        function: Function

        def tile(column: Any, width: int, first: Any, height: int) -> None:
            own = [function.value(f"add nsw i64 {first}, {row}") for row in range(height)]
            lanes = _power_of_two(width)

            def add(k: Any, *totals: Vector) -> list[Vector]:
                right = b.load(Lanes(function, (k, column), 1, width)).resized(lanes)
                left = (a.load(Lanes(function, (row, k), 1, 1)).shuffle([0] * lanes) for row in own)
                return [x.call("fmuladd", right, t) for x, t in zip(left, totals, strict=True)]

            zeros = [Vector(function, "", "float32", lanes).like(0)] * height
            for row, total in zip(own, function.loop(depth, add, zeros), strict=True):
                out.store(Lanes(function, (row, column), 1, width), total.resized(width))

        def strip(column: Any, width: int) -> None:
            height = max(min(_SUMS // _power_of_two(width), 10), 1)
            _in_pieces(function, rows, height, functools.partial(tile, column, width))

        with self._kernel() as function:
            _in_pieces(function, columns, 64 if rows == 1 else _COLUMNS, strip)
        return out

    @contextlib.contextmanager
    def _kernel(self) -> Iterator[Function]:
        yield (function := Function())
        name = self.names.setdefault(function.text(), f"kernel{len(self.names)}")
        addresses = [self.main.offset(base, 1, offset) for base, offset in function.parameters]
        self.main.lines.append(f"call void @{name}({', '.join(f'ptr {a}' for a in addresses)})")


def _lane_axis(shape: Shape) -> int | None:
    """The last axis, unless it is too short to fill a register. Then the longest."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    if long and shape[long[-1]] < _LANES // 2:
        return max(reversed(long), key=shape.__getitem__)
    return long[-1] if long else None


def _power_of_two(lanes: int) -> int:
    """LLVM takes a vector of any other length apart, to carry it round a loop."""
    return 1 << (lanes - 1).bit_length()


def _in_pieces(
    function: Function, size: int, piece: int, body: Callable[..., Any], *carried: Vector
) -> Sequence[Vector]:
    """`body(start, length, *carried)` for each whole piece, and for what is left."""
    whole, left = divmod(size, piece)
    after = function.loop(whole, lambda start, *c: body(start, piece, *c), carried, piece)
    return body(size - left, left, *after) if left else after


def _over(
    at: Lanes, shape: Shape, axes: Sequence[int], body: Callable[..., Any], *carried: Vector
) -> Sequence[Vector]:
    """`body(lanes, *carried)` for all the elements along these axes."""
    if not axes:
        return body(at, *carried)
    axis, *inner = sorted(axes, key=lambda axis: axis == at.axis)

    def deeper(start: Any, length: int, *carried: Vector) -> Sequence[Vector]:
        index = (*at.index[:axis], start, *at.index[axis + 1 :])
        moved = dataclasses.replace(at, index=index, count=length if axis == at.axis else at.count)
        return _over(moved, shape, inner, body, *carried)

    return _in_pieces(at.function, shape[axis], _LANES if axis == at.axis else 1, deeper, *carried)
