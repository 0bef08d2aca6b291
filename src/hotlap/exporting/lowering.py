"""Lowering a trace to the few kinds of step from which C and NumPy are generated.

Calls are inlined, constants folded and dead code dropped. An operation that only moves elements,
such as a transpose, becomes a strided view and needs no step.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from hotlap.compute import devices
from hotlap.core.errors import UsageError
from hotlap.exporting.operations import ELEMENTWISE, REDUCTIONS
from hotlap.exporting.tracing import Trace

Shape = tuple[int, ...]

_TYPES = {"float32", "bool", "int8", "uint8", "int32"}
_CALLS = {"jit": "jaxpr", "checkpoint": "jaxpr", "closed_call": "call_jaxpr"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_RESHAPES = {"squeeze", "broadcast_in_dim", "stop_gradient"}
_MOVES = {"broadcast_in_dim", "transpose", "slice", "rev", "split", "unstack", "tile"}
_MOVES |= {"reshape", "gather", "dynamic_slice"}


@dataclasses.dataclass(eq=False)
class Buffer:
    shape: Shape
    dtype: str

    @property
    def whole(self) -> "Value":
        return Value(np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape), self)


class Value(NamedTuple):
    """A view of a `buffer`, whose element indices `array` holds. With no buffer, a constant."""

    array: np.ndarray
    buffer: Buffer | None = None

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> str:
        return self.buffer.dtype if self.buffer else self.array.dtype.name

    def view(self, function: Any, *arguments: Any) -> "Value":
        return Value(np.asarray(function(self.array, *arguments)), self.buffer)

    def part(self, *index: Any) -> "Value":
        return self.view(lambda array: array[index])

    def layout(self) -> tuple[int, Shape]:
        """The view's offset and strides in its buffer."""
        origin = int(self.array.flat[0])
        seconds = (np.moveaxis(self.array, axis, 0)[:2][-1] for axis in range(self.array.ndim))
        return origin, tuple(int(second.flat[0]) - origin for second in seconds)

    def is_strided(self) -> bool:
        """Whether an offset and strides describe its indices. A constant needs none."""
        if not self.buffer or not self.array.size:
            return True
        origin, strides = self.layout()
        steps = map(np.multiply, np.indices(self.shape, sparse=True), strides)
        return bool(np.all(self.array == origin + sum(steps)))

    def compact(self) -> np.ndarray:
        """A constant, with length 1 for each axis along which it only repeats."""
        array = self.array
        for axis in range(array.ndim):
            first = array[(slice(None),) * axis + (slice(1),)]
            array = first if not array.strides[axis] or (array == first).all() else array
        return array


class Step(NamedTuple):
    """One operation, which fills `out`: elementwise, a reduction, or one of three others.

    `concatenate` joins along `axis`. `take` gathers from a buffer by constant indices. `product`
    sums over the last axes of one operand and all but the last axis of the other. A reduction is
    over the axes from `axis` on.
    """

    operation: str
    out: Buffer
    operands: Sequence[Value]
    axis: int = 0


class Program:
    """The steps, and a buffer for each of the trace's ports, in the environment's own type."""

    def __init__(self, trace: Trace) -> None:
        self.steps: list[Step] = []
        self.inputs = [Buffer(p.shape, p.dtype.replace("bool", "uint8")) for p in trace.inputs]
        given = [
            self._cast(x.whole, p.inner) for x, p in zip(self.inputs, trace.inputs, strict=True)
        ]
        live, _ = dce_jaxpr(trace.jaxpr.jaxpr, [True] * len(trace.outputs), instantiate=True)
        with devices.usual_options(), jax.default_device(devices.cpu(1, "export")):
            results = self._run(live, trace.jaxpr.consts, given)
        self.outputs = [Buffer(port.shape, port.dtype) for port in trace.outputs]
        self.steps += [Step("copy", *pair) for pair in zip(self.outputs, zip(results), strict=True)]

    def _run(self, jaxpr: Any, constants: Sequence[Any], given: list[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, given, strict=True))
        values |= zip(jaxpr.constvars, map(Value, constants), strict=True)

        def read(variable: Any) -> Value:
            x = Value(variable.val) if type(variable) is Literal else values[variable]
            return x if x.buffer else Value(np.asarray(x.array, variable.aval.dtype))

        for equation in (x for x in jaxpr.eqns if x.outvars):  # Not `jax.debug.print`.
            results = self._lower(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _lower(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _CALLS:
            inner = params[_CALLS[name]]
            return self._run(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), operands)
        keeps_order = name in _RESHAPES or (name == "reshape" and not params["dimensions"])
        if keeps_order and operands[0].array.size == out.size:
            return [self._reshaped(operands[0], out.shape)]
        buffers = [x.buffer for x in operands]
        if not any(buffers) or (name in _MOVES and not any(buffers[1:])):
            if name == "gather" and buffers[0]:
                params = params | {"fill_value": -1}
            found = equation.primitive.bind(*(x.array for x in operands), **params)
            found = found if equation.primitive.multiple_results else [found]
            views = [Value(np.asarray(x), buffers[0] if buffers else None) for x in found]
            return [x if x.is_strided() and name != "gather" else self._taken(x) for x in views]
        if str(out.dtype) not in _TYPES:
            raise _unknown(f"{name} in {out.dtype}")
        if not out.size:
            return [Value(np.zeros(out.shape, out.dtype))]
        return [self._computed(name, operands, out.shape, str(out.dtype), params)]

    def _computed(self, name: str, xs: list[Value], shape: Shape, dtype: str, params: Any) -> Value:
        x = xs[0]
        match name:
            case "convert_element_type":
                return self._cast(x, dtype)
            case "integer_pow" if dtype == "float32":
                name, xs = "pow", [x, Value(np.asarray(params["y"], dtype))]
            case "concatenate":
                return self._joined(xs, params["dimension"])
            case "stack":
                axis = params["axis"]
                return self._joined([x.view(np.expand_dims, axis) for x in xs], axis)
            case "pad" if not any(between for *_, between in params["padding_config"]):
                return self._padded(x, xs[1], params["padding_config"])
            case "dot_general":
                return self._reshaped(
                    self._dot(x, xs[1], dtype, *params["dimension_numbers"]), shape
                )
            case "conv_general_dilated":
                return self._convolution(x, xs[1], **params)
            case "reduce_window_sum" | "reduce_window_max" if max(params["base_dilation"]) == 1:
                fill = 0 if name.endswith("sum") else -np.inf
                keys = "window_dimensions", "window_strides", "window_dilation", "padding"
                windows = self._windows(x, fill, *map(params.get, keys))
                return self._step(name.replace("_window", ""), [windows], shape, dtype, len(shape))
            case _ if name in REDUCTIONS:
                axes = params["axes"]
                last = x.view(np.moveaxis, axes, range(len(shape), len(x.shape)))
                return self._step(name, [last], shape, dtype, len(shape))
        is_unusual = {
            "not": dtype != "bool",
            "select_n": len(xs) != 3,
            "round": params.get("rounding_method") != jax.lax.RoundingMethod.TO_NEAREST_EVEN,
        }
        if is_unusual.get(name, name not in ELEMENTWISE):
            raise _unknown(name)
        return self._step(name, [x.view(np.broadcast_to, shape) for x in xs], shape, dtype)

    def _step(self, name: str, xs: list[Value], shape: Shape, dtype: str, axis: int = 0) -> Value:
        self.steps.append(Step(name, Buffer(shape, dtype), xs, axis))
        return self.steps[-1].out.whole

    def _cast(self, x: Value, dtype: str) -> Value:
        if x.dtype != dtype == "bool":
            return self._step("ne", [x, Value(np.zeros(x.shape, x.dtype))], x.shape, dtype)
        return x if x.dtype == dtype else self._step("copy", [x], x.shape, dtype)

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        if (same := x.view(np.reshape, shape)).is_strided():
            return same
        return self._step("copy", [x], x.shape, x.dtype).view(np.reshape, shape)

    def _taken(self, x: Value) -> Value:
        if not x.buffer:
            return x
        if not ((x.array >= 0) & (x.array < math.prod(x.buffer.shape))).all():
            raise _unknown("gather beyond the end of an array")
        return self._step("take", [x.buffer.whole, Value(x.array)], x.shape, x.dtype)

    def _joined(self, parts: list[Value], axis: int) -> Value:
        parts = [part for part in parts if part.array.size]
        if len(parts) == 1:
            return parts[0]
        shape = np.concatenate([part.array for part in parts], axis).shape
        return self._step("concatenate", parts, shape, parts[0].dtype, axis)

    def _padded(self, x: Value, fill: Value, padding: Any) -> Value:
        for axis, (before, after, *_) in enumerate(padding):
            kept = slice(max(-before, 0), x.shape[axis] + min(after, 0))
            x = x.part(*[slice(None)] * axis, kept)
            shapes = ((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]) for n in (before, after))
            first, last = (fill.view(np.broadcast_to, shape) for shape in shapes)
            x = self._joined([first, x, last], axis)
        return x

    def _windows(self, x: Value, fill: float, *geometry: Any) -> Value:
        """Sliding windows: the axes of their positions, and then the axes within a window."""
        sides, strides, dilation, padding = geometry
        x = self._padded(x, Value(np.asarray(fill, x.dtype)), padding)
        spans = [(side - 1) * gap + 1 for side, gap in zip(sides, dilation, strict=True)]
        windows = x.view(np.lib.stride_tricks.sliding_window_view, spans)
        return windows.part(*(slice(None, None, step) for step in (*strides, *dilation)))

    def _convolution(self, x: Value, kernel: Value, **params: Any) -> Value:
        groups = params["feature_group_count"], params["batch_group_count"]
        if max(*groups, *params["lhs_dilation"]) > 1:
            raise _unknown("a grouped or transposed convolution")
        of_x, of_kernel, of_out = (
            (*axes[2:], *axes[1::-1]) for axes in params["dimension_numbers"]
        )
        # The axes are now those of space, then the channels, and then the batch or the filters.
        x, kernel = x.view(np.transpose, of_x), kernel.view(np.transpose, of_kernel)
        strides, dilation = ((*params[key], 1, 1) for key in ("window_strides", "rhs_dilation"))
        padding = (*params["padding"], (0, 0), (0, 0))
        windows = self._windows(x, 0, (*kernel.shape[:-1], 1), strides, dilation, padding)
        rank = len(x.shape)
        windows = windows.view(np.squeeze, (rank - 2, -1))
        shape = (*windows.shape[: rank - 1], kernel.shape[-1])
        out = self._step("product", [windows, kernel], shape, x.dtype)
        return out.view(np.swapaxes, -1, -2).view(np.transpose, np.argsort(of_out))

    def _dot(self, a: Value, b: Value, dtype: str, summed: Any, batch: Any) -> Value:
        """A `dot_general` as a matrix, with a column for each element of `b`'s free axes."""

        def arranged(x: Value, first: Shape, last: Shape) -> Value:
            own = [axis for axis in range(len(x.shape)) if axis not in (*first, *last)]
            shape = tuple(math.prod(x.shape[i] for i in axes) for axes in (first, own, last))
            return self._reshaped(x.view(np.transpose, (*first, *own, *last)), shape)

        def product(x: Value, y: Value) -> Value:
            if not x.buffer:  # A product is quickest with the weights on the right.
                return product(y, x).view(np.transpose)
            shape = x.shape[0], y.shape[0]
            return self._step("product", [x, y.view(np.transpose)], shape, dtype)

        a, b = map(arranged, (a, b), batch, summed)
        return self._joined([product(a.part(i), b.part(i)) for i in range(a.shape[0])], 0)


def _unknown(what: str) -> UsageError:
    return UsageError(
        f"This policy's network uses {what}, which Hotlap cannot write in C or NumPy. "
        "Do without it, or try --format onnx."
    )
