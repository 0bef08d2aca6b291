"""Rules for changes of shape, reductions and products."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotlap.compute.native import elementwise, products
from hotlap.compute.native.elementwise import OPERATIONS
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.rules import Rules
from hotlap.compute.native.tensors import Expression, Joined, Pending, Shape, Tensor, View


class Arithmetic(Rules):
    def stop_gradient(self, _: Any, x: View) -> View:
        return x

    copy = stop_gradient

    def bitcast_convert_type(self, results: Any, x: View, *, new_dtype: Any) -> View:
        if results[0].shape != x.shape:
            raise Unsupported("bitcast_convert_type to another size")
        return dataclasses.replace(x, dtype=str(new_dtype))

    def empty(self, results: Any) -> View:
        zero = self._memory.constant(0, results[0].dtype)
        return self.broadcast_in_dim(results, zero, broadcast_dimensions=[])

    empty2 = empty

    def iota(self, results: Any, *, dimension: int) -> View:
        shape, dtype = results[0].shape, results[0].dtype
        numbers = self._memory.constant(np.arange(shape[dimension]), dtype)
        return self.broadcast_in_dim(results, numbers, broadcast_dimensions=[dimension])

    def broadcast_in_dim(self, results: Any, x: View, *, broadcast_dimensions: Any) -> View:
        sources = {to: axis for axis, to in enumerate(broadcast_dimensions)}
        return x.with_axes(list(map(sources.get, range(results[0].ndim))), results[0].shape)

    def reshape(self, results: Any, x: View, *, dimensions: Shape | None) -> View:
        return self._kernels.reshape(x.with_axes(dimensions) if dimensions else x, results[0].shape)

    def squeeze(self, results: Any, x: View, *, dimensions: Shape) -> View:
        return self._kernels.reshape(x, results[0].shape)

    def slice(self, results: Any, x: View, *, start_indices: Shape, strides: Any) -> View:
        return x.window(start_indices, results[0].shape, strides)

    def rev(self, _: Any, x: View, *, dimensions: Sequence[int]) -> View:
        return x.reversed(dimensions)

    def unstack(self, _: Any, x: View, *, axis: int) -> list[View]:
        return [x.part(axis, row, 1).row(self._main, 0, axis) for row in range(x.shape[axis])]

    def concatenate(self, results: Any, *parts: View, dimension: int) -> Joined:
        return Joined(parts, dimension, results[0].shape, parts[0].dtype)

    def stack(self, results: Any, *parts: View, axis: int) -> Joined:
        axes = [*range(axis), None, *range(axis, len(parts[0].shape))]
        return self.concatenate(results, *(x.with_axes(axes) for x in parts), dimension=axis)

    def pad(self, _: Any, x: View, fill: View, *, padding_config: Any) -> View:
        return self._padded(x, fill, padding_config)

    def reduction(self, x: Tensor, axes: Sequence[int], how: str) -> View:
        limits: Any = (-math.inf, math.inf) if x.dtype == "float32" else (0, 1)
        if "int" in x.dtype:
            limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        identity = {"max": limits[0], "min": limits[1], "and": -1}.get(how, 0)
        return self._kernels.reduce(x, axes, OPERATIONS[how], identity)

    def argmax(self, results: Any, x: View, *, axes: Shape) -> View:
        """The index of the first maximum, or of the first NaN."""
        (axis,), rank = axes, len(x.shape)
        others = [None if a == axis else a - (a > axis) for a in range(rank)]
        greatest = self.reduction(x, axes, "max").with_axes(others, x.shape)
        places = self._memory.constant(np.arange(x.shape[axis]), results[0].dtype)
        places = places.with_axes([0 if a == axis else None for a in range(rank)], x.shape)

        def candidate(value: Any, best: Any, place: Any) -> Any:
            found = elementwise.eq(value, best).binary("or", elementwise.ne(value, value))
            return found.select(place, x.shape[axis])

        candidates = Expression(candidate, [x, greatest, places], x.shape, places.dtype)
        return self.reduction(candidates, axes, "min")

    def dot_general(self, results: Any, a: View, b: View, *, dimension_numbers: Any) -> Any:
        (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
        if {a.dtype, b.dtype, str(results[0].dtype)} != {"float32"}:
            raise Unsupported("dot_general of integers")
        a, b = self._matrices(a, batch_a, summed_a), self._matrices(b, batch_b, summed_b)

        def product(places: Sequence[Any]) -> View | Pending:
            left, right = a.at(self._main, places), b.at(self._main, places).with_axes([1, 0])
            return products.product(self._kernels, left, right, 0 in summed_a)

        kernels, shape = self._kernels, results[0].shape
        if not batch_a:
            x = product([])
            return x if x.shape == shape else kernels.reshape(kernels.in_memory(x), shape)
        out = self._memory.allocate((*a.shape[:-1], b.shape[-2]), "float32")
        self._each(
            a.shape[:-2],
            lambda at: kernels.write(out.at(self._main, at), kernels.in_memory(product(at))),
        )
        return out.in_rows(shape)

    def conv_general_dilated(self, results: Any, x: View, kernel: View, **params: Any) -> Any:
        """The patches are a strided view of the image, so no pixel is copied (no im2col)."""
        groups = params["feature_group_count"], params["batch_group_count"]
        if groups != (1, 1) or {x.dtype, kernel.dtype, str(results[0].dtype)} != {"float32"}:
            raise Unsupported("conv_general_dilated in groups, or of integers")
        image, (filters, *taps), (batch, features, *places) = params["dimension_numbers"]
        edges = zip(params["padding"], params["lhs_dilation"], strict=True)
        around = [(0, 0, 0)] * 2 + [(*pair, spacing - 1) for pair, spacing in edges]
        x = self._padded(x.with_axes(image), self._memory.constant(0, "float32"), around)
        sizes, spatial = [results[0].shape[axis] for axis in places], range(2, len(image))
        shape = x.shape[0], *sizes, *(kernel.shape[axis] for axis in taps)
        steps = 1, *params["window_strides"], 1, *params["rhs_dilation"]
        patches = x.with_axes([0, *spatial, 1, *spatial]).window([0] * len(shape), shape, steps)
        out = products.contract(self._kernels, patches, kernel.with_axes([*taps, filters]))
        axes = list(map([batch, *places, features].index, range(len(image))))
        return out if axes == sorted(axes) else self._kernels.in_memory(out).with_axes(axes)

    def _padded(self, x: View, fill: View, config: Any) -> View:
        """`config` has each axis's padding before, after and between elements. Negative crops."""
        before, after, gaps = np.array(config, int).reshape(-1, 3).T
        low, high = np.maximum(before, 0), np.maximum(after, 0)
        shape = tuple((low + x.shape + gaps * np.subtract(x.shape, 1) + high).tolist())
        if shape != x.shape:
            whole = self._memory.allocate(shape, x.dtype, x.outermost_first(range(len(shape))))
            self._fill(whole, fill)
            self._kernels.write(whole.window(low, x.shape, tuple(gaps + 1)), x)
            x = whole
        return x.window(low - before, tuple((before - low + shape + after - high).tolist()))

    def _matrices(self, x: View, batch: Sequence[int], summed: Sequence[int]) -> View:
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        groups = *([axis] for axis in batch), free, summed
        shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in groups)
        return self._kernels.reshape(x.with_axes([*batch, *free, *summed]), shape)
