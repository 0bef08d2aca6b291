"""Rules for gather, scatter and slices, whose indices are known only at run time."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.lax import GatherScatterMode as Mode

from hotlap.compute.native import elementwise
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.rules import Rules
from hotlap.compute.native.tensors import Expression, Shape, View


class Indexing(Rules):
    def gather(self, results: Any, x: View, indices: View, **params: Any) -> View:
        if params["mode"] not in (Mode.CLIP, Mode.PROMISE_IN_BOUNDS, Mode.FILL_OR_DROP):
            raise Unsupported(f"gather in the mode {params['mode'].name}")
        out, numbers = self._new(results[0]), params["dimension_numbers"]
        if fills := params["mode"] == Mode.FILL_OR_DROP:
            self._fill(out, self._memory.constant(params["fill_value"], out.dtype))
        self._each_slice(
            x, indices, out, numbers, lambda a, b: self._kernels.write(b, a), not fills
        )
        return out

    def scatter(self, _: Any, *operands: View, update_jaxpr: Any, **params: Any) -> View:
        if update_jaxpr:
            raise Unsupported("scatter with a function to apply")
        return self._scattered(self._kernels.write, *operands, **params)

    def scatter_add(self, _: Any, *operands: View, **params: Any) -> View:
        return self._scattered(self._add_to, *operands, **params)

    def dynamic_slice(self, _: Any, x: View, *starts: View, slice_sizes: Shape) -> View:
        # A view would keep all of `x` from being written in place.
        return self._kernels.copy(self._window(x, starts, slice_sizes))

    def dynamic_update_slice(self, _: Any, x: View, update: View, *starts: View) -> View:
        out = self._lowering.writable(x)
        self._kernels.write(self._window(out, starts, update.shape), update)
        return out

    def cumsum(self, _: Any, x: View, *, axis: int, reverse: bool) -> View:
        out, steps = self._kernels.copy(x), x.shape[axis] - 1
        ordered = out.reversed([axis] * reverse)
        pair = [ordered.part(axis, start, steps) for start in (1, 0)]
        self._each(
            [steps], lambda at: self._add_to(*(y.row(self._main, at[0], axis) for y in pair))
        )
        return out

    def _scattered(self, visit: Any, x: View, indices: View, updates: View, **params: Any) -> View:
        out, clips = self._lowering.writable(x), params["mode"] == Mode.CLIP
        self._each_slice(out, indices, updates, params["dimension_numbers"], visit, clips)
        return out

    def _window(self, x: View, starts: Sequence[View], shape: Shape) -> View:
        each = enumerate(zip(starts, x.shape, shape, strict=True))
        steps = {axis: self._clipped(start, size - part)[0] for axis, (start, size, part) in each}
        return x.moved(self._main, steps).window([0] * len(shape), shape)

    def _each_slice(
        self, x: View, indices: View, rows: View, numbers: Any, visit: Any, clips: bool
    ) -> None:
        """`visit(slice of x, one of rows)` for each vector of indices, as in gather and scatter.

        An out-of-bounds slice is moved inside if `clips` is set, and is otherwise skipped.
        """
        main, (row_axes, dropped, indexed, batch_axes, batch_sources) = self._main, numbers
        kept = [axis for axis in range(len(x.shape)) if axis not in (*dropped, *batch_axes)]
        sizes = dict(zip(kept, (rows.shape[axis] for axis in row_axes), strict=True))
        rows = rows.with_axes(sorted(range(len(rows.shape)), key=row_axes.__contains__))

        def one(places: Sequence[Any]) -> None:
            starts = {axis: places[i] for axis, i in zip(batch_axes, batch_sources, strict=True)}
            inside = "1"
            for i, axis in enumerate(indexed):
                most = x.shape[axis] - sizes.get(axis, 1)
                starts[axis], fits = self._clipped(indices.at(main, [*places, i]), most)
                inside = main.value(f"and i1 {inside}, {fits}")
            part = x.moved(main, starts).with_axes(kept).window([0] * len(kept), (*sizes.values(),))
            step = functools.partial(visit, part, rows.at(main, places))
            if clips:
                step()
            else:
                main.switch(main.value(f"zext i1 {inside} to i64"), [lambda: None, step])

        self._each(indices.shape[:-1], one)

    def _add_to(self, total: View, x: View) -> None:
        self._kernels.write(total, Expression(elementwise.add, [total, x], x.shape, x.dtype))
