"""A trace as one Python module: `numpy_template.py`, and then the spaces, steps and weights."""

import base64
import dataclasses
import itertools
import math
from importlib import resources
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.exporting.lowering import Program, Step, Value
from hotlap.exporting.operations import ELEMENTWISE, REDUCTIONS
from hotlap.exporting.tracing import STATE, trace
from hotlap.policy.policy import Policy
from hotlap.spaces import masks
from hotlap.spaces.entities import Entities
from hotlap.spaces.fields import Field
from hotlap.spaces.spec import Spec


def module_of(policy: Policy, spec: Spec, extras: list[str]) -> str:
    # As `policy.act` does, it takes a mask whether or not training had one.
    actions, source = spec.actions, spec.mask
    traced = trace(policy, dataclasses.replace(spec, mask=masks.given_as_argument(actions)), extras)
    program, weights = Program(traced), []
    buffers = [*program.inputs, *(step.out for step in program.steps)]
    names = {buffer: f"x{number}" for number, buffer in enumerate(buffers)}

    def named(x: Value) -> str:
        if not x.buffer:
            array = x.compact()
            array = array.astype(array.dtype.newbyteorder("<"))
            data = base64.b64encode(array.tobytes()).decode()
            stored = f'_weights("{data}", {array.shape}, "{array.dtype.str}")'
            weights.append(
                stored if array.shape == x.shape else f"np.broadcast_to({stored}, {x.shape})"
            )
            return f"_w{len(weights) - 1}"
        if np.array_equal(x.array, x.buffer.whole.array):
            return names[x.buffer]
        (offset, strides), size = x.layout(), np.dtype(x.dtype).itemsize
        steps = tuple(size * stride for stride in strides)
        return f"_view({names[x.buffer]}, {x.shape}, {size * offset}, {steps})"

    mask: dict[str, Any] = {"choices": actions.choices, "required": bool(source), "pick": None}
    mask["key"] = source.key if source and source.place == "observation" else None
    if actions.picks:
        ends = itertools.accumulate(len(field.ports()) for field in traced.fields)
        listed = spec.observations.fields[actions.picks[1]]
        mask |= {"pick": actions.picks[0], "length": [*ends][traced.fields.index(listed)] - 1}
    parts = (sum(x.choices) if x.low else np.zeros(x.shape, x.dtype) for x in actions.parts)
    described = {
        "_FIELDS": list(map(_described, traced.fields)),
        "_ACTION": actions.nest(parts),
        "_MASK": mask if actions.choices else {},
        "_STATE_SIZE": sum(port.shape[0] for port in traced.inputs if port.path == STATE),
        "_OUTPUTS": [port.path[0] for port in traced.outputs if port.path[0] != "action"],
    }
    lines = [resources.files(__package__).joinpath("numpy_template.py").read_text("utf-8"), ""]
    lines += [f"{name} = {_literal(value)}" for name, value in described.items()]
    lines += ["", "", f"def _forward({', '.join(names[x] for x in program.inputs)}):"]
    for step in program.steps:
        expression = _expression(step, list(map(named, step.operands)))
        lines.append(f'    {names[step.out]} = np.asarray({expression}, "{step.out.dtype}", "C")')
    lines += [f"    return [{', '.join(f'{names[x]}.copy()' for x in program.outputs)}]", "", ""]
    return "\n".join([*lines, *(f"_w{n} = {text}" for n, text in enumerate(weights)), ""])


def _expression(step: Step, xs: list[str]) -> str:
    shapes, shape = [x.shape for x in step.operands], step.out.shape
    match step.operation:
        case "product":
            inner = math.prod(shapes[1][:-1])
            return f"({xs[0]}.reshape(-1, {inner}) @ {xs[1]}.reshape({inner}, -1)).reshape({shape})"
        case "concatenate":
            return f"np.concatenate([{', '.join(xs)}], {step.axis})"
        case "take":
            return f"{xs[0]}.take({xs[1]})"
        case name if name in REDUCTIONS:
            return f"{xs[0]}.reshape({(*shape, -1)}).{REDUCTIONS[name].numpy}(-1)"
    return ELEMENTWISE[step.operation].numpy.format(*xs)


def _described(field: Field) -> dict[str, Any]:
    about, depth = {"name": field.name, "path": field.path}, len(field.path)
    ports = [(x.path[depth:], x.shape, x.dtype.replace("bool", "uint8")) for x in field.ports()]
    if isinstance(field, Entities):
        stacks_tuples = field.stack and any(isinstance(key, int) for key in ports[0][0][:1])
        return about | {"parts": ports[:-1], "stacks_tuples": stacks_tuples}
    # An unchosen option of a OneOf is stored as zeros, which for a category is its first value.
    first = -field.to_stored(np.zeros(field.shape, int)).reshape(field.shape)
    blank = first.tolist() if first.any() else first
    return about | {"shape": field.shape, "dtype": ports[0][2], "blank": blank}


def _literal(value: Any) -> str:
    """Source for plain data. A user's key is written as text or a number, whatever its class."""
    match value:
        case dict():
            return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
        case tuple() | list():
            items = "".join(f"{_literal(item)}, " for item in value).rstrip()
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        case np.ndarray():
            return f'np.zeros({value.shape}, "{value.dtype.name}")'
        case None | bool():
            return repr(value)
        case int() | np.integer():
            return repr(int(value))
        case str():
            return ascii("".join(value))
    raise UsageError(f"The key {value!r} cannot be written in a NumPy file. Use text or a number.")
