"""Loops over elements and over reduced axes, and the splitting of large loops into tasks."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hotlap.compute.native.ir import Function, Vector
from hotlap.compute.native.memory import Memory
from hotlap.compute.native.tensors import BLOCK, Lanes, Pending, Shape, Site, Tensor, View

LANES = 16

LARGE, _TASK = 2**15, 2**12
"""The size from which a loop is split into tasks, and the rough size of a task, in elements."""


class Block(NamedTuple):
    """A task's part of each axis: which of the axis's pieces it is, its start and its length."""

    function: Function
    numbers: tuple[Any, ...]
    starts: tuple[Any, ...]
    lengths: Shape


class Kernels:
    """Each loop nest is a function that `main` calls. Equal ones are compiled once."""

    def __init__(self) -> None:
        self.main, self.memory = Function(), Memory()
        self.main.parameter(BLOCK)
        self._pool = self.main.parameter("pool")
        self.names: dict[str, str] = {}
        self.has_tasks = False

    def in_memory(self, x: Tensor | Pending) -> View:
        if isinstance(x, View):
            return x
        if isinstance(x, Pending):
            x.launch(x.value)
            return x.out
        return self.write(self.memory.allocate(x.shape, x.dtype, _order(x)), x)

    def copy(self, x: Tensor) -> View:
        """A row-major copy."""
        return self.write(self.memory.allocate(x.shape, x.dtype), x)

    def reshape(self, x: View, shape: Shape) -> View:
        long = [axis for axis, size in enumerate(x.shape) if size != 1]
        if [x.shape[axis] for axis in long] == [size for size in shape if size != 1]:
            return x.with_axes([None if size == 1 else long.pop(0) for size in shape])
        return (x if x.is_in_rows else self.copy(x)).in_rows(shape)

    def write(self, out: View, x: Tensor) -> View:
        """`x` may read of `out` only the element that is being written."""
        whole, site = out, out.allocation.site
        if site.first > self.memory.clock and out.is_all_of(site):
            site.made_from = _in_step(out, x)
        out, x = _in_long_rows(out, x)
        order = _order(out)

        def task(block: Block) -> None:
            start = Lanes(block.function, block.starts, _lane_axis(x.shape, order), 1)
            loop_over(start, block.lengths, order, lambda at: out.store(at, x.load(at)))

        self.launch(x.shape, _pieces(x.shape, order), task, order)
        return whole

    def reduce(self, x: Tensor, axes: Sequence[int], join: Any, identity: Any) -> View:
        """Tasks that split a reduced axis each give a partial result, which is reduced again."""
        order = _order(x)
        lane_axis, pieces = _lane_axis(x.shape, order), list(_pieces(x.shape, order))
        if math.prod(pieces[axis] for axis in axes) < LANES:  # Their totals would spare little.
            pieces = [x.shape[axis] if axis in axes else n for axis, n in enumerate(pieces)]
        kept, gone = ([axis for axis in order if (axis in axes) == b] for b in (False, True))
        counts = (math.ceil(size / piece) for size, piece in zip(x.shape, pieces, strict=True))
        shape = tuple(n if axis in axes else x.shape[axis] for axis, n in enumerate(counts))
        out = self.memory.allocate(shape, x.dtype, order)

        def add(at: Lanes, total: Vector) -> list[Vector]:
            return [join(total, x.load(at).resized(total.lanes, identity))]

        def task(block: Block) -> None:
            def finish(at: Lanes) -> None:
                lanes = 1 if lane_axis is None else min(block.lengths[lane_axis], LANES)
                first = Vector(at.function, "", x.dtype, power_of_two(lanes)).like(identity)
                (total,) = loop_over(at, block.lengths, gone, add, first)
                while lane_axis in axes and (half := total.lanes // 2):
                    total = join(total.resized(half), total.shuffle(range(half, 2 * half)))
                index = (block.numbers[a] if a in axes else i for a, i in enumerate(at.index))
                out.store(dataclasses.replace(at, index=tuple(index)), total.resized(at.count))

            loop_over(
                Lanes(block.function, block.starts, lane_axis, 1), block.lengths, kept, finish
            )

        self.launch(x.shape, pieces, task, order)
        if any(shape[axis] > 1 for axis in axes):
            return self.reduce(out, axes, join, identity)
        return out.with_axes(sorted(kept))

    def launch(
        self,
        shape: Shape,
        pieces: Sequence[int],
        task: Callable[[Block], Any],
        order: Sequence[int] | None = None,
    ) -> None:
        """A kernel that does `task` for each block. Threads share them, if there are several."""
        function, order = Function(), list(order or range(len(shape)))
        counts = [math.ceil(size / piece) for size, piece in zip(shape, pieces, strict=True)]
        digits = function.digits("%task", [counts[axis] for axis in order])
        numbers = tuple(digits[order.index(axis)] for axis in range(len(shape)))
        starts = tuple(map(function.multiply, numbers, pieces))
        _each_size(Block(function, numbers, starts, ()), shape, pieces, task)
        self._call(function, math.prod(counts))

    def address(self, site: Site, base: str, offset: int) -> str:
        """A pointer in the main function. It is emitted last, since the site may still move."""
        return self.main.later(lambda: f"getelementptr i8, ptr {base}, i64 {site.place + offset}")

    def _call(self, function: Function, tasks: int) -> None:
        main, text = self.main, function.text(as_task=tasks > 1)
        name = self.names.setdefault(text, f"kernel{len(self.names)}")
        self.memory.use([site for site, _, _ in function.parameters])
        addresses = [self.address(*parameter) for parameter in function.parameters]
        if tasks == 1:
            main.lines.append(f"call void @{name}({', '.join(f'ptr {a}' for a in addresses)})")
            return
        self.has_tasks, table = True, main.stack(8 * len(addresses))
        for position, address in enumerate(addresses):
            main.lines.append(f"store ptr {address}, ptr {main.offset(table, position, 8)}")
        shared = f"ptr {self._pool}, ptr @{name}, ptr {table}, i64 {tasks}"
        main.lines.append(f"call void @share({shared})")


def _each_size(
    block: Block, shape: Shape, pieces: Sequence[int], task: Callable[[Block], Any]
) -> None:
    """An axis's last piece may be shorter, and then has code of its own."""
    if (axis := len(block.lengths)) == len(shape):
        task(block)
        return
    function, (whole, left) = block.function, divmod(shape[axis], pieces[axis])
    longer = (block._replace(lengths=(*block.lengths, n)) for n in (pieces[axis], left))
    usual, last = (functools.partial(_each_size, b, shape, pieces, task) for b in longer)
    if whole and left:
        is_last = function.value(f"icmp eq i64 {block.numbers[axis]}, {whole}")
        function.switch(function.value(f"zext i1 {is_last} to i64"), [usual, last])
    else:
        (usual if whole else last)()


def _in_long_rows(out: View, x: Any) -> tuple[View, Tensor]:
    """Merge contiguous axes, so that a short last axis does not leave vector lanes unused."""
    order = out.outermost_first(range(len(out.shape)))
    out, x = out.with_axes(order), x.with_axes(order)
    for axis in reversed(range(len(order) - 1)):
        if all(view.merged(axis) for view in x.views()) and (longer := out.merged(axis)):
            out, x = longer, x.merged(axis)
    return out, x


def _in_step(out: View, x: Tensor) -> dict[Site, int]:
    """The offset at which each site is read, if `x` reads it element for element with `out`."""
    offsets = collections.defaultdict(set)
    for view in x.views():
        is_alike = (view.address, view.strides, view.dtype) == (BLOCK, out.strides, out.dtype)
        offsets[view.allocation.site].add(view.offset if is_alike else -1)
    return {site: min(found) for site, found in offsets.items() if len(found) == 1}


def _order(x: Tensor) -> list[int]:
    """The loop order: the least broadcast operand's layout, with the vectorised axis last."""
    fullest = max(x.views(), key=lambda view: sum(map(bool, view.strides)))
    order = fullest.outermost_first(range(len(x.shape)))
    if long := [axis for axis in reversed(order) if x.shape[axis] > 1]:
        order.remove(last := max(long, key=lambda axis: min(x.shape[axis], LANES // 2)))
        order.append(last)
    return order


def _lane_axis(shape: Shape, order: Sequence[int]) -> int | None:
    return order[-1] if math.prod(shape) > 1 else None


def _pieces(shape: Shape, order: Sequence[int]) -> Shape:
    pieces, room = list(shape), _TASK
    for axis in reversed(order) if math.prod(shape) >= LARGE else ():
        even = (n for n in range(room, room // 2, -1) if not shape[axis] % n)
        pieces[axis] = min(shape[axis], room if axis == order[-1] else next(even, room))
        room //= pieces[axis]
    return tuple(pieces)


def power_of_two(lanes: int) -> int:
    """LLVM splits a vector of any other length into scalars if a loop carries it."""
    return 1 << (lanes - 1).bit_length()


def in_pieces(
    function: Function, size: int, piece: int, body: Callable[..., Any], *carried: Vector
) -> Sequence[Vector]:
    """`body(start, length, *carried)` for each whole piece, and for what is left."""
    whole, left = divmod(size, piece)
    after = function.loop(whole, lambda start, *c: body(start, piece, *c), carried, piece)
    return body(size - left, left, *after) if left else after


def loop_over(
    at: Lanes, lengths: Shape, axes: Sequence[int], body: Callable[..., Any], *carried: Vector
) -> Sequence[Vector]:
    """`body(lanes, *carried)` for the elements from `at` on, along these axes."""
    if not axes:
        return body(at, *carried)
    axis, *inner = axes

    def deeper(start: Any, length: int, *carried: Vector) -> Sequence[Vector]:
        index = (*at.index[:axis], at.function.add(at.index[axis], start), *at.index[axis + 1 :])
        moved = dataclasses.replace(at, index=index, count=length if axis == at.axis else at.count)
        return loop_over(moved, lengths, inner, body, *carried)

    return in_pieces(at.function, lengths[axis], LANES if axis == at.axis else 1, deeper, *carried)
