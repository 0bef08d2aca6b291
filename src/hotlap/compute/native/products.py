"""Matrix products. A convolution is a product whose rows and summed terms span several axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

from hotlap.compute.native import elementwise
from hotlap.compute.native.ir import Function, Vector
from hotlap.compute.native.kernels import LANES, Block, Kernels, in_pieces, loop_over, power_of_two
from hotlap.compute.native.tensors import Expression, Lanes, Pending, Shape, Tensor, View, as_matrix

_IS_WIDE = bool(llvm.get_host_cpu_features().get("avx512f"))
_COLUMNS, _SUMS = (64, 384) if _IS_WIDE else (16, 96)
"""The width and the size of a tile, which takes three quarters of the registers."""

_LARGE, _LARGE_OPERAND = 2**20, 2**18
"""Beyond this many multiplications, or entries on the right, a product is cut into tasks."""

_ROWS, _DEPTH = 144, 640
"""The rough limits of a task's rows and depth, which keep its operands in the CPU cache."""

_SQUARE = 8

_CACHED = 2**13
"""A result of up to this many entries stays in the CPU cache, so fusing into it gains nothing."""

_NARROW = 3
"""Up to this many columns would leave most of a register empty, so each is a dot product."""


def product(kernels: Kernels, a: View, b: View, over_batch: bool) -> View | Pending:
    """`over_batch` says that `a` was summed along its first axis."""
    (rows, depth), columns = a.shape, b.shape[1]
    if columns == 1 or (columns <= _NARROW and depth >= LANES and a.strides[1] == a.itemsize):
        right = b.with_axes([1, 0]) if columns == 1 else kernels.copy(b.with_axes([1, 0]))
        shape = columns, rows, depth
        factors = a.with_axes([None, 0, 1], shape), right.with_axes([0, None, 1], shape)
        terms = Expression(elementwise.mul, factors, shape, a.dtype)
        return kernels.reduce(terms, [2], elementwise.add, 0).with_axes([1, 0])
    # This is a weight's gradient, which JAX goes on to transpose. It is made in that order,
    # unless its rows would then be too short to fill a register.
    if over_batch and a.strides[0] == a.itemsize and depth > 1 and rows >= min(columns, LANES // 2):
        transposed = contract(kernels, b.with_axes([1, 0]), a.with_axes([1, 0]))
        return kernels.in_memory(transposed).with_axes([1, 0])
    return contract(kernels, a, b)


def contract(kernels: Kernels, a: View, b: View) -> View | Pending:
    """`a[*rows, *terms]` times `b[*terms, columns]`. Both may have any strides."""
    kept = len(a.shape) - len(b.shape) + 1
    rows, terms = (a.outermost_first(axes) for axes in (range(kept), range(kept, len(a.shape))))
    shape, columns = [a.shape[axis] for axis in rows], b.shape[-1]
    a = a.with_axes([*rows, *terms])
    b = b.with_axes([*(axis - kept for axis in terms), len(terms)])
    for term in reversed(range(len(terms) - 1)):
        if (first := a.merged(kept + term)) and (second := b.merged(term)):
            a, b = first, second
    for axis in reversed(range(kept - 1)):
        a = a.merged(axis) or a
    tiled = _Product(kernels, a, b)
    out, in_order = tiled.out, rows == sorted(rows)
    if out.shape[0] == 1 and in_order and math.prod(out.shape) > _CACHED and columns >= LANES:
        out = out.in_rows((*shape, columns))
        return Pending(tiled.launch, (tiled.a, tiled.b), out, out)
    tiled.launch(out)
    out = kernels.reduce(out, [0], elementwise.add, 0) if out.shape[0] > 1 else out
    return kernels.reshape(out, (*shape, columns)).with_axes([*map(rows.index, range(kept)), kept])


class _Product:
    """A tiled product. A task sums some of the terms, for some rows of one strip of columns.

    `out` has a matrix of partial sums for each piece of the terms.
    """

    def __init__(self, kernels: Kernels, a: View, b: View) -> None:
        *self._terms, self._columns = b.shape
        self._rows = a.shape[: -len(self._terms)]
        rows, inner = math.prod(self._rows), math.prod(self._terms[1:])
        self._shape = self._pieces = self._terms[0], rows, self._columns
        self._width, self._packs = 64 if rows == 1 else _COLUMNS, False
        in_rows = b.strides[-1] == b.itemsize
        if rows * math.prod(b.shape) > _LARGE or math.prod(b.shape) > _LARGE_OPERAND:
            height = self._height(min(self._width, self._columns))
            self._pieces = (
                _even(self._terms[0], max(_DEPTH // inner, 1)),
                height * _even(math.ceil(rows / height), _ROWS // height),
                self._width,
            )
            # Entries that lie far apart fall into a few of the cache's sets.
            is_sparse = self._columns > max(_COLUMNS, 64) and rows > height
            self._packs = inner <= _DEPTH and (is_sparse or not in_rows)
        self._kernels, self.a, self._buffer = kernels, a, ""
        self.b = b if in_rows or self._packs else kernels.copy(b)
        parts = math.ceil(self._shape[0] / self._pieces[0])
        self.out = kernels.memory.allocate((parts, *self._shape[1:]), "float32")

    def launch(self, value: Tensor) -> None:
        """`value` is `out` in any shape, or an elementwise expression of it to store instead."""
        epilogue = as_matrix(value) if isinstance(value, Expression) else None
        self._kernels.launch(self._shape, self._pieces, functools.partial(self._task, epilogue))

    def _height(self, width: int) -> int:
        return max(min(_SUMS // power_of_two(width), 10), 1)

    def _task(self, epilogue: Expression | None, block: Block) -> None:
        function, (term, top, left), (depth, rows, columns) = block.function, *block[2:]
        terms = depth, *self._terms[1:]

        def finished(at: Lanes, total: Vector) -> Vector:
            if epilogue is None:
                return total
            sums = Expression(lambda: total, [], epilogue.shape, total.dtype)
            value = epilogue.mapped(lambda x: sums if x.allocation is self.out.allocation else x)
            return value.load(Lanes(function, at.index[1:], 1, at.count))

        def strip(column: Any, width: int) -> None:
            column, lanes = function.add(left, column), power_of_two(width)

            def right(k: Sequence[Any], column: Any = column, width: int = width) -> Vector:
                index = function.add(term, k[0]), *k[1:], column
                return self.b.load(Lanes(function, index, len(terms), width))

            read = self._packed(function, terms, term, column, width) if self._packs else right

            def tile(first: Any, height: int) -> None:
                own = [function.add(function.add(top, first), row) for row in range(height)]
                places = [function.digits(row, self._rows) for row in own]

                def add(k: Sequence[Any], *totals: Vector) -> list[Vector]:
                    y, k = read(k).resized(lanes), (function.add(term, k[0]), *k[1:])
                    xs = (self.a.load(Lanes(function, (*at, *k), None, 1)) for at in places)
                    pairs = zip(xs, totals, strict=True)
                    return [x.shuffle([0] * lanes).call("fmuladd", y, t) for x, t in pairs]

                zeros = [Vector(function, "", "float32", lanes).like(0)] * height
                for row, total in zip(own, _nest(function, terms, add, *zeros), strict=True):
                    at = Lanes(function, (block.numbers[0], row, column), 2, width)
                    self.out.store(at, finished(at, total.resized(width)))

            in_pieces(function, rows, self._height(width), tile)

        in_pieces(function, columns, self._width, strip)

    def _packed(
        self, function: Function, terms: Shape, term: Any, column: Any, width: int
    ) -> Callable[[Sequence[Any]], Vector]:
        """Copy a task's part of `b` to the stack, in the order in which it will be read."""
        b, lanes, last = self.b, power_of_two(width), len(terms) - 1
        most = 4 * self._width * self._pieces[0] * math.prod(terms[1:])
        start = self._buffer = self._buffer or function.stack(most)

        def address(k: Sequence[Any]) -> str:
            steps = (4 * lanes * math.prod(terms[axis + 1 :]) for axis in range(len(terms)))
            return functools.reduce(
                lambda at, pair: function.offset(at, *pair), zip(k, steps, strict=True), start
            )

        def load(k: Sequence[Any], more: int, axis: int, count: int) -> Vector:
            index = function.add(term, k[0]), *k[1:], function.add(column, more)
            return b.load(Lanes(function, index, axis, count))

        def copy(outer: Sequence[Any], first: Any, count: int) -> None:
            each = [(*outer, function.add(first, k)) for k in range(count)]
            for more in range(0, width, _SQUARE) if count == _SQUARE else [0]:
                if count == _SQUARE:
                    square = [load(each[0], more + i, last, count) for i in range(_SQUARE)]
                    vectors = _transposed(square)
                else:
                    vectors = [load(k, 0, last + 1, width) for k in each]
                for k, vector in zip(each, vectors, strict=True):
                    vector.store(function.offset(address(k), more, 4))

        in_squares = b.strides[last] == b.itemsize and not width % _SQUARE
        piece = _SQUARE if in_squares else 1
        _nest(
            function,
            terms[:-1],
            lambda k: in_pieces(function, terms[-1], piece, functools.partial(copy, k)),
        )
        return lambda k: Vector(function, "", "float32", width).load(address(k))


def _even(size: int, most: int) -> int:
    """The piece size that splits `size` into the fewest, most equal pieces of at most `most`."""
    return math.ceil(size / math.ceil(size / most))


def _nest(
    function: Function, sizes: Shape, body: Callable[..., Any], *carried: Vector
) -> Sequence[Vector]:
    """`body(indices, *carried)` for each index of each axis."""
    first = Lanes(function, (0,) * len(sizes), None, 1)
    return loop_over(first, sizes, range(len(sizes)), lambda at, *c: body(at.index, *c), *carried)


def _transposed(square: list[Vector]) -> list[Vector]:
    """Each round swaps one bit of an entry's row with that bit of its lane."""
    size = len(square)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        square = [
            square[row & ~bit].shuffle(
                [(lane & ~bit | row & bit) + size * bool(lane & bit) for lane in range(size)],
                square[row | bit],
            )
            for row in range(size)
        ]
    return square
