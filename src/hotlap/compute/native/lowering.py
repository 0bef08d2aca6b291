"""From the equations of a trace to kernels."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jax.extend.core import Literal
from jax.lax import GatherScatterMode

from hotlap.compute.native import elementwise
from hotlap.compute.native.elementwise import OPERATIONS
from hotlap.compute.native.ir import TYPES, Unsupported
from hotlap.compute.native.kernels import Kernels
from hotlap.compute.native.tensors import Expression, Joined, Shape, Tensor, View

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
_REDUCTIONS |= {"reduce_or": "or", "reduce_and": "and"}

_FEW = 256


class Lowering:
    def __init__(self) -> None:
        self.kernels = Kernels()
        self._memory = self.kernels.memory
        self._primitives = Primitives(self)

    def run(self, traced: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Write the kernels of a closed jaxpr. A value is dropped after its last use."""
        jaxpr, values = traced.jaxpr, {}
        reads = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
        uses = collections.Counter(v for v in reads if not isinstance(v, Literal))

        def define(variables: Sequence[Any], tensors: Sequence[Tensor]) -> None:
            for variable, x in zip(variables, tensors, strict=True):
                if uses[variable]:
                    values[variable] = x if uses[variable] == 1 or _is_cheap(x) else self.view(x)

        def read(variable: Any) -> Tensor:
            if isinstance(variable, Literal):
                return self._memory.constant(variable.val, cast(Any, variable.aval).dtype)
            uses[variable] -= 1
            return values[variable] if uses[variable] else values.pop(variable)

        dtypes = (variable.aval.dtype for variable in jaxpr.constvars)
        define(jaxpr.constvars, list(map(self._memory.constant, traced.consts, dtypes)))
        define(jaxpr.invars, arguments)
        for equation in jaxpr.eqns:
            define(equation.outvars, self._lower(equation, list(map(read, equation.invars))))
        return list(map(read, jaxpr.outvars))

    def assign(self, places: Sequence[View], values: Sequence[Any]) -> None:
        """All at once: no place is written while a value may still need what it holds."""
        written, moves = {place.allocation for place in places}, []
        for whole, value in zip(places, values, strict=True):
            for place, x in value.into(whole) if isinstance(value, Joined) else [(whole, value)]:
                if x != place:
                    is_safe = isinstance(x, View) and x.allocation not in written
                    moves.append((place, x if is_safe else self.kernels.copy(x)))
        for place, x in moves:
            self.kernels.write(place, x)

    def view(self, x: Any) -> View:
        if isinstance(x, Joined):
            self.assign([out := self._memory.allocate(x.shape, x.dtype)], [x])
            return out
        return self.kernels.in_memory(x)

    def _lower(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        name, params = equation.primitive.name, equation.params
        results = [variable.aval for variable in equation.outvars]
        if equation.effects or not all(str(getattr(r, "dtype", "")) in TYPES for r in results):
            raise Unsupported(f"{name}, for its effects or its types")
        if any(0 in x.shape for x in [*operands, *results]):
            raise Unsupported(f"{name} of an empty array")
        if name in _CALLS:
            return self.run(params[_CALLS[name]], operands)
        shape, dtype = results[0].shape, str(results[0].dtype)
        operands = [self.view(x) if isinstance(x, Joined) else x for x in operands]
        if name == "div" and math.prod(operands[1].shape) == 1 and math.prod(shape) > _FEW:
            # One division in place of thousands, as Adam would have.
            inverse = Expression(elementwise.reciprocal, operands[1:], operands[1].shape, dtype)
            name, operands[1] = "mul", inverse
        if name in _REDUCTIONS:
            return [self._primitives.reduction(operands[0], params["axes"], _REDUCTIONS[name])]
        if operation := _elementwise(name, params, dtype):
            return [Expression(operation, [self._spread(x, shape) for x in operands], shape, dtype)]
        if name not in vars(Primitives):
            raise Unsupported(name)
        found = getattr(self._primitives, name)(results, *map(self.view, operands), **params)
        return found if equation.primitive.multiple_results else [found]

    def _spread(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        return self.view(x).with_axes(range(len(shape)) if x.shape else [None] * len(shape), shape)


def _is_cheap(x: Any) -> bool:
    """Whether working it out at each use costs less than keeping it, as for adding a bias."""
    if not isinstance(x, Expression) or x.operation not in (elementwise.add, elementwise.mul):
        return False
    return all(isinstance(part, View) for part in x.operands) and any(
        isinstance(part, View) and 0 in part.strides for part in x.operands
    )


def _elementwise(name: str, params: Any, dtype: str) -> Any:
    match name:
        case "convert_element_type":
            return functools.partial(elementwise.convert, dtype=dtype)
        case "integer_pow":
            return functools.partial(elementwise.integer_pow, y=params["y"])
    return OPERATIONS.get(name) if params.get("out_dtype") is None else None


class Primitives:
    """Each is named as in JAX, and takes its results' shapes, its operands and its parameters."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._kernels = lowering, lowering.kernels
        self._main, self._memory = self._kernels.main, self._kernels.memory

    def stop_gradient(self, _: Any, x: View) -> View:
        return x

    copy = stop_gradient

    def iota(self, results: Any, dimension: int, **_: Any) -> View:
        shape, dtype = results[0].shape, results[0].dtype
        numbers = self._memory.constant(np.arange(shape[dimension]), dtype)
        return self.broadcast_in_dim(results, numbers, broadcast_dimensions=[dimension])

    def broadcast_in_dim(self, results: Any, x: View, broadcast_dimensions: Any, **_: Any) -> View:
        sources = {to: axis for axis, to in enumerate(broadcast_dimensions)}
        return x.with_axes(list(map(sources.get, range(results[0].ndim))), results[0].shape)

    def transpose(self, _: Any, x: View, permutation: Shape) -> View:
        return x.with_axes(permutation)

    def reshape(self, results: Any, x: View, dimensions: Shape | None = None, **_: Any) -> View:
        return self._reshaped(x.with_axes(dimensions) if dimensions else x, results[0].shape)

    def squeeze(self, results: Any, x: View, **_: Any) -> View:
        return self._reshaped(x, results[0].shape)

    def slice(self, results: Any, x: View, start_indices: Shape, strides: Any, **_: Any) -> View:
        return x.window(start_indices, results[0].shape, strides)

    def split(self, _: Any, x: View, sizes: Sequence[int], axis: int) -> list[View]:
        return x.split(sizes, axis)

    def unstack(self, _: Any, x: View, axis: int) -> list[View]:
        return [x.part(axis, row, 1).row(self._main, 0, axis) for row in range(x.shape[axis])]

    def concatenate(self, results: Any, *parts: View, dimension: int) -> Joined:
        return Joined(parts, dimension, results[0].shape, parts[0].dtype)

    def stack(self, results: Any, *parts: View, axis: int) -> Joined:
        axes = [*range(axis), None, *range(axis, len(parts[0].shape))]
        return self.concatenate(results, *(x.with_axes(axes) for x in parts), dimension=axis)

    def pad(self, results: Any, x: View, fill: View, padding_config: Any) -> View:
        if np.min(padding_config) < 0:
            raise Unsupported("negative padding")
        out, (starts, _, gaps) = self._new(results[0]), zip(*padding_config, strict=True)
        self._kernels.write(out, fill.with_axes([None] * len(out.shape), out.shape))
        self._kernels.write(out.window(starts, x.shape, tuple(gap + 1 for gap in gaps)), x)
        return out

    def reduction(self, x: Tensor, axes: Sequence[int], how: str) -> View:
        limits: Any = (-math.inf, math.inf) if x.dtype == "float32" else (0, 1)
        if "int" in x.dtype:
            limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        identity = {"max": limits[0], "min": limits[1], "and": -1}.get(how, 0)
        return self._kernels.reduce(x, axes, OPERATIONS[how], identity)

    def argmax(self, results: Any, x: View, axes: Shape, **_: Any) -> View:
        """The first place of the greatest, or of a NaN."""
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

    def dot_general(self, results: Any, a: View, b: View, dimension_numbers: Any, **_: Any) -> View:
        (summed_a, summed_b), (batch, _) = dimension_numbers
        if batch or {a.dtype, b.dtype, str(results[0].dtype)} != {"float32"}:
            raise Unsupported("a batch of products, or one of integers")
        left, right = self._matrix(a, summed_a), self._matrix(b, summed_b).with_axes([1, 0])
        return self._reshaped(self._kernels.product(left, right), results[0].shape)

    def gather(self, results: Any, x: View, indices: View, **params: Any) -> View:
        """Whole rows along one axis. An index that is out of bounds is clipped."""
        numbers, out = params["dimension_numbers"], self._new(results[0])
        (axis, *more), count = numbers.start_index_map, math.prod(indices.shape)
        taken = [a for a in range(len(out.shape)) if a not in numbers.offset_dims]
        if (
            (more, numbers.collapsed_slice_dims, indices.dtype) != ([], (axis,), "int32")
            or tuple(params["slice_sizes"]) != x.part(axis, 0, 1).shape
            or taken != list(range(axis, axis + len(taken)))
            or numbers.operand_batching_dims
            or params["mode"] not in (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS)
        ):
            raise Unsupported("this kind of gather")
        rows, indices = self._reshaped(out, x.part(axis, 0, count).shape), self._flat(indices)

        def take(number: Any) -> None:
            index = self._integer(indices.row(self._main, number), x.shape[axis])
            self._kernels.write(rows.row(self._main, number, axis), x.row(self._main, index, axis))

        self._main.loop(count, take)
        return out

    def cond(self, results: Any, which: View, *operands: View, branches: Any, **params: Any) -> Any:
        if params.get("branches_platforms"):
            raise Unsupported("a choice by platform")
        main, outs = self._main, list(map(self._new, results))
        labels, end = [main.label() for _ in branches], main.label()
        cases = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(labels))
        leave = f"switch i64 {self._integer(which, len(branches))}, label %{end} [{cases}]"
        for label, branch in zip(labels, branches, strict=True):
            main.enter(label, leave)
            for out, x in zip(outs, self._lowering.run(branch, operands), strict=True):
                self._kernels.write(out, self._lowering.view(x) if isinstance(x, Joined) else x)
            leave = f"br label %{end}"
        main.enter(end, leave)
        return outs

    def scan(self, results: Any, *operands: View, jaxpr: Any, length: int, **params: Any) -> Any:
        main, (fixed, carries) = self._main, _constants_and_carries(params)
        if length == 1:
            rows = [x.row(main, 0) for x in operands[fixed + carries :]]
            found = self._lowering.run(jaxpr, [*operands[: fixed + carries], *rows])
            once = map(self._lowering.view, found[carries:])
            return [*found[:carries], *(x.with_axes([None, *range(len(x.shape))]) for x in once)]
        carried = list(map(self._kernels.copy, operands[fixed : fixed + carries]))
        stacked = list(map(self._new, results[carries:]))

        def step(count: Any) -> None:
            now = main.value(f"sub i64 {length - 1}, {count}") if params["reverse"] else count
            rows = [x.row(main, now) for x in operands[fixed + carries :]]
            found = self._lowering.run(jaxpr, [*operands[:fixed], *carried, *rows])
            self._lowering.assign([*carried, *(out.row(main, now) for out in stacked)], found)

        main.loop(length, step)
        return [*carried, *stacked]

    def _new(self, result: Any) -> View:
        return self._memory.allocate(result.shape, result.dtype)

    def _flat(self, x: View) -> View:
        return self._reshaped(x, (math.prod(x.shape),))

    def _matrix(self, x: View, summed: Sequence[int]) -> View:
        free = [axis for axis in range(len(x.shape)) if axis not in summed]
        shape = tuple(math.prod(x.shape[axis] for axis in axes) for axes in (free, summed))
        return self._reshaped(x.with_axes([*free, *summed]), shape)

    def _reshaped(self, x: View, shape: Shape) -> View:
        long = [axis for axis, size in enumerate(x.shape) if size != 1]
        if [x.shape[axis] for axis in long] == [size for size in shape if size != 1]:
            return x.with_axes([None if size == 1 else long.pop(0) for size in shape])
        x = x if x.strides == _in_rows(x.shape, x.itemsize) else self._kernels.copy(x)
        return dataclasses.replace(x, shape=tuple(shape), strides=_in_rows(shape, x.itemsize))

    def _integer(self, x: View, limit: int) -> str:
        """One int32, as a value of the main function from 0 to below `limit`."""
        value = self._main.value
        number = value(f"load i32, ptr {self._main.offset(x.address, 1, x.offset)}")
        number = value(f"call i32 @llvm.smax(i32 {number}, i32 0)")
        return value(
            f"zext i32 {value(f'call i32 @llvm.smin(i32 {number}, i32 {limit - 1})')} to i64"
        )


def _constants_and_carries(params: Any) -> tuple[int, int]:
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def _in_rows(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[a + 1 :]) * (n > 1) for a, n in enumerate(shape))
