"""Small traced functions, run by NumPy.

Between two steps of an environment, a call into XLA costs about 60 microseconds, most of it
dispatch. The same few array operations cost NumPy a third of that. So an algorithm is written
once, in JAX, and where its trace is small and plain, it is replayed here.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

_MOST_WORK = 400_000
"""Multiplications in one call. Around here XLA catches up."""

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "eq": np.equal,
    "lt": np.less,
    "gt": np.greater,
    "stop_gradient": lambda x: x,
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class NotForHost(Exception):
    """The trace is too large, or has an operation that is not translated."""


class _Operation(NamedTuple):
    equation: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


_Instruction = tuple[Callable[..., Any], tuple[int, ...], int]


class HostProgram:
    """A trace whose first `weights` inputs change seldom. What follows from them is kept."""

    def __init__(self, traced: Any, weights: int) -> None:
        self._inputs = len(traced.jaxpr.invars)
        self._slots: list[Any] = [None] * self._inputs
        operations: list[_Operation] = []
        self._outputs = self._inline(traced, range(self._inputs), operations)

        self._once: list[_Instruction] = []
        self._each_call: list[_Instruction] = []
        changing, work = set(range(weights, self._inputs)), 0
        for equation, inputs, outputs in _needed(operations, self._outputs):
            function = _translate(equation)
            if changing.isdisjoint(inputs):
                self._once.append((function, inputs, outputs[0]))
                continue
            if isinstance(function, np.ufunc):
                # NumPy takes twice as long over small arrays when it has to broadcast one.
                shape = equation.outvars[0].aval.shape
                inputs = tuple(
                    slot
                    if slot in changing or given.aval.shape == shape
                    else self._spread(slot, shape)
                    for slot, given in zip(inputs, equation.invars, strict=True)
                )
            self._each_call.append((function, inputs, outputs[0]))
            changing.update(outputs)
            work += _work(equation)
        if work > _MOST_WORK:
            raise NotForHost
        read = {index for _, inputs, _ in self._once + self._each_call for index in inputs}
        self._weights_read = sorted(read.union(self._outputs).intersection(range(weights)))

    def bind(self, weights: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """A function from the other inputs to the outputs."""
        first, last = len(weights), self._inputs
        bound = self._slots.copy()
        for index in self._weights_read:
            bound[index] = np.asarray(weights[index])
        _execute(self._once, bound)

        def call(arguments: Sequence[Any]) -> list[Any]:
            slots = bound.copy()
            slots[first:last] = arguments
            _execute(self._each_call, slots)
            return [slots[index] for index in self._outputs]

        return call

    def _inline(self, traced: Any, inputs: Sequence[int], into: list[_Operation]) -> list[int]:
        """Append the operations of a trace and of those it calls. Returns its outputs' slots."""
        jaxpr = traced.jaxpr
        slot_of = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            slot_of[variable] = self._new_slot(np.asarray(constant, variable.aval.dtype))

        def read(variable: Any) -> int:
            dtype = variable.aval.dtype
            if isinstance(variable, Literal):
                return self._new_slot(np.asarray(variable.val, dtype))
            return slot_of[variable]

        for equation in jaxpr.eqns:
            arguments = tuple(map(read, equation.invars))
            if key := _CALLS.get(equation.primitive.name):
                results = self._inline(equation.params[key], arguments, into)
            else:
                results = [self._new_slot(None) for _ in equation.outvars]
                into.append(_Operation(equation, arguments, tuple(results)))
            slot_of.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _spread(self, slot: int, shape: tuple[int, ...]) -> int:
        spread = self._new_slot(None)
        self._once.append((functools.partial(np.full, shape), (slot,), spread))
        return spread

    def _new_slot(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1


def _execute(instructions: Sequence[_Instruction], slots: list[Any]) -> None:
    for function, inputs, output in instructions:
        if len(inputs) == 2:
            slots[output] = function(slots[inputs[0]], slots[inputs[1]])
        elif len(inputs) == 1:
            slots[output] = function(slots[inputs[0]])
        else:
            slots[output] = function(*map(slots.__getitem__, inputs))


def _needed(operations: Sequence[_Operation], outputs: Sequence[int]) -> list[_Operation]:
    wanted, kept = set(outputs), []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def _work(equation: Any) -> int:
    depth = equation.invars[1].aval.shape[0] if equation.primitive.name == "dot_general" else 1
    return depth * math.prod(equation.outvars[0].aval.shape)


def _translate(equation: Any) -> Callable[..., Any]:
    """The NumPy function that does what a primitive does with these parameters."""
    name, params = equation.primitive.name, equation.params
    inputs, result = [v.aval for v in equation.invars], equation.outvars[0].aval
    if any(str(x.dtype) not in ("float32", "int32", "uint8", "int8", "bool") for x in inputs):
        raise NotForHost
    match name:
        case _ if name in _ELEMENTWISE and params.get("out_dtype") is None:
            return _ELEMENTWISE[name]
        case "div" if result.dtype == np.float32:
            return np.divide
        case "dot_general" if _is_matrix_product(params, inputs, result):
            return np.ndarray.dot
        case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
            return operator.methodcaller("reshape", result.shape)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
            if shape == result.shape:
                return operator.methodcaller("reshape", shape)
            return lambda x: np.full(result.shape, x.reshape(shape))
        case "slice" if params["strides"] is None:
            bounds = map(slice, params["start_indices"], params["limit_indices"])
            return operator.itemgetter(tuple(bounds))
        case "reduce_sum" if result.dtype == np.float32:
            return functools.partial(np.add.reduce, axis=tuple(params["axes"]))
        case "convert_element_type":
            return operator.methodcaller("astype", result.dtype)
        case "concatenate":
            join = functools.partial(np.concatenate, axis=params["dimension"])
            return lambda *parts: join(parts)
        case "select_n" if inputs[0].dtype == bool and len(inputs) == 3:
            return lambda which, no, yes: np.where(which, yes, no)
        case "argmax":
            axis, dtype = params["axes"][0], result.dtype
            return lambda x: x.argmax(axis).astype(dtype)
    raise NotForHost


def _is_matrix_product(params: Any, inputs: Sequence[Any], result: Any) -> bool:
    return params["dimension_numbers"] == (((1,), (0,)), ((), ())) and all(
        x.ndim == 2 and x.dtype == np.float32 for x in (*inputs, result)
    )
