"""A trace as one C99 header. Its loops have fixed bounds, so compilers vectorise them."""

import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from hotlap.compute.native import elementwise
from hotlap.exporting.lowering import Buffer, Program, Step, Value
from hotlap.exporting.operations import ELEMENTWISE, REDUCTIONS
from hotlap.exporting.tracing import NEXT_STATE, STATE, Trace
from hotlap.spaces.fields import consecutive, dotted

_HEADER = """\
/* A policy exported by Hotlap.
 *
 * Call {name}_reset as an episode begins. At each step, fill in the inputs, call {name}_act, and
 * read the outputs. Arrays are flat, in row-major order. Link with -lm.
 */
#ifndef {guard}
#define {guard}

#include <math.h>
#include <stdint.h>

/* One for each episode that is played at the same time. They share nothing but the weights. */
typedef struct {{
{members}
}} {name}_context;

static inline void {name}_reset({name}_context *p) {{
    {reset};
}}

static inline void {name}_act({name}_context *p) {{
{body}
}}

#endif
"""
_TYPES = {"float16": "float", "float32": "float", "float64": "double", "bool": "uint8_t"}
_LANES = Buffer((32,), "float32")
"""A product's sums for this many outputs stay in registers."""
_TERMS = 4
"""A product's terms in one statement. With only one, gcc -O2 stores each sum after every term."""


def header_of(trace: Trace, stem: str) -> str:
    """The header's text. The names that it defines begin with `stem`."""
    program, name = Program(trace), re.sub(r"^(?![A-Za-z])", "policy_", _identifier(stem))
    writer, steps, reset, members = _Writer(), program.steps, "(void)p", []
    ports = dict(zip(program.inputs + program.outputs, trace.inputs + trace.outputs, strict=True))
    for buffer, port in ports.items():
        if port.path == STATE:
            state, reset = buffer, f"for (int i = 0; i < {port.shape[0]}; i++) p->state[i] = 0"
        if port.path == NEXT_STATE:
            steps = [*steps, Step("copy", state, [buffer.whole])]
            continue
        member = _identifier(dotted(port.path))
        while f"p->{member}" in writer.names.values():
            member += "_2"
        writer.names[buffer], size = f"p->{member}", math.prod(port.shape)
        role = "recurrent" if port.path == STATE else "input" if port in trace.inputs else "output"
        about = f"{role}, of shape {list(port.shape)}" if len(port.shape) > 1 else role
        members.append(
            f"{_type(port.dtype)} {member}{f'[{size}]' * bool(port.shape)}; /* {about} */"
        )
    writer.scalars = {buffer for buffer in writer.names if not buffer.shape}
    members += ["/* Working memory. */", *writer.allocate(steps)]
    statements = [line for step in steps for line in writer.write(step)]
    body = "\n".join(f"    {line}" for line in [*writer.constants, *statements])
    # With a hash in the guard, including two policies of one name is an error, and not silent.
    guard = f"HOTLAP_{name}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    listed = "\n".join(f"    {line}" for line in members)
    return _HEADER.format(name=name, guard=guard, members=listed, reset=reset, body=body)


class _Writer:
    def __init__(self) -> None:
        self.names, self.scalars = {_LANES: "s"}, set[Buffer]()
        self.constants: list[str] = []

    def allocate(self, steps: list[Step]) -> list[str]:
        """Declare scratch arrays for the buffers that are not ports, reusing any that is free."""
        last = {x.buffer: now for now, step in enumerate(steps) for x in step.operands}
        sizes, free_after = dict[tuple[str, str], int](), dict[tuple[str, str], int]()
        for now, (_, out, *_) in enumerate(steps):
            if out not in self.names:
                kind, size = _type(out.dtype), math.prod(out.shape)
                free = (slot for slot in sizes if slot[0] == kind and free_after[slot] < now)
                new = kind, f"work{len(sizes)}"
                slot = min(free, key=lambda slot: abs(sizes[slot] - size), default=new)
                sizes[slot], free_after[slot] = max(sizes.get(slot, 0), size), last.get(out, now)
                self.names[out] = f"p->{slot[1]}"
        return [f"{kind} {name}[{size}];" for (kind, name), size in sizes.items()]

    def write(self, step: Step) -> Iterator[str]:
        (name, buffer, xs, axis), out = step, step.out.whole
        if name == "product":
            yield from self._product(out, *xs)
        elif name in REDUCTIONS:
            yield self._reduction(name, out, xs[0])
        elif name == "concatenate":
            for x, at in zip(xs, consecutive(x.shape[axis] for x in xs), strict=True):
                yield self._each(out.part(*[slice(None)] * axis, at), "{0}", x)
        elif name == "take":
            assert xs[0].buffer
            yield self._each(out, self.names[xs[0].buffer] + "[{0}]", xs[1])
        elif name in ("tanh", "logistic"):
            yield from self._sigmoid(out, xs[0], name == "logistic")
        else:
            cast = f"({_type(buffer.dtype)})" * (name == "copy")
            yield self._each(out, cast + ELEMENTWISE[name].c, *xs)

    def _each(self, out: Value, expression: str, *operands: Value) -> str:
        (loops,), (target, *elements) = self._nest([out, *operands], len(out.shape))
        return f"{loops}{target} = {expression.format(*elements)};"

    def _sigmoid(self, out: Value, x: Value, is_logistic: bool) -> Iterator[str]:
        """By the native compiler's rational approximation, as libm's tanh is not vectorised."""
        *polynomials, limit = elementwise.tanh.args
        above, below = (
            functools.reduce("({} * ({{0}} * {{0}}) + {})".format, map(_literal, terms))
            for terms in polynomials
        )
        # In one loop, the limits would become branches.
        yield self._each(out, "0.5f * " * is_logistic + "{0}", x)
        for name, bound in ("min", limit), ("max", -limit):
            yield self._each(out, ELEMENTWISE[name].c, out, Value(np.asarray(bound, np.float32)))
        yield self._each(out, "0.5f + 0.5f * " * is_logistic + f"({{0}} * {above} / {below})", out)

    def _reduction(self, name: str, out: Value, x: Value) -> str:
        kept, inner = len(out.shape), len(x.shape) - len(out.shape)
        values = [out.part(..., *[None] * inner), x, x.part(..., *[slice(1)] * inner)]
        (outer, loops), (target, element, first) = self._nest(values, kept, inner)
        # A float's running sum over a whole image would lose digits.
        kind = "double" if (name, x.dtype) == ("reduce_sum", "float32") else _type(x.dtype)
        start = f"{kind} s = " + {"reduce_sum": "0", "reduce_prod": "1"}.get(name, first)
        start, result = (f"{start}; int at = 0, n = 0", "at") if "arg" in name else (start, "s")
        each, cast = REDUCTIONS[name].c.format(element), f"({_type(out.dtype)})"
        each += "" if each.endswith("}") else ";"
        return f"{outer}{{ {start}; {loops}{each} {target} = {cast}{result}; }}"

    def _product(self, out: Value, x: Value, matrix: Value) -> Iterator[str]:
        """Each column in a block has its own sum, so vectorising does not reorder any sum."""
        rows, summed = len(out.shape) - 1, matrix.shape[:-1]
        terms, axis = max((math.gcd(n, _TERMS), 1 + rows + i) for i, n in enumerate(summed))
        out, matrix = out.part(..., *[None] * len(summed), slice(None)), matrix.part(*[None] * rows)
        start, columns = 0, out.shape[-1]
        while left := columns - start:
            width = min(left, *_LANES.shape)
            width -= width % 8 if width > 8 else 0  # gcc -O2 vectorises only whole vectors.
            blocks = slice(start, start := start + left // width * width)
            target, weights = (
                y.part(..., blocks)
                .view(np.reshape, (*y.shape[:-1], -1, width))
                .view(np.moveaxis, -2, 0)
                for y in (out, matrix)
            )
            factors = (
                y.part(*[slice(None)] * axis, slice(term, None, terms))
                for term in range(terms)
                for y in (x.part(None, ..., None), weights)
            )
            values = [target, _LANES.whole.part(slice(width)), *factors]
            (outer, inner, lanes), (result, s, *each) = self._nest(values, 1 + rows, len(summed), 1)
            total = " + ".join(["{} * {}"] * terms).format(*each)
            yield f"{outer}{{"
            yield f"    {_type(out.dtype)} s[{width}] = {{0}};"
            yield f"    {inner}{lanes}{s} += {total};"
            yield f"    {lanes}{result} = {s};"
            yield "}"

    def _nest(self, values: Sequence[Value], *ranks: int) -> tuple[list[str], list[str]]:
        """The loops for each group of axes, and each value's element inside them all."""
        shape = np.broadcast_shapes(*(x.shape for x in values))
        values = [self._stored(x.view(np.broadcast_to, shape)) for x in values]
        offsets, strides = zip(
            *(x.layout() if x.buffer else (0, [0] * len(shape)) for x in values), strict=True
        )
        steps, places = np.array(strides, int).T, [[str(n)] * bool(n) for n in offsets]
        groups, counters = [], (f"i{n}" for n in itertools.count())
        for group in consecutive(ranks):
            axes, size, loops = [a for a in range(len(shape))[group] if shape[a] > 1], 1, ""
            for axis, following in itertools.zip_longest(axes, axes[1:]):
                size *= shape[axis]
                if following and (steps[axis] == steps[following] * shape[following]).all():
                    continue
                i = next(counters)
                loops, size = f"{loops}for (int {i} = 0; {i} < {size}; {i}++) ", 1
                for place, step in zip(places, steps[axis], strict=True):
                    place += [i if step == 1 else f"{step} * {i}"] * bool(step)
            groups.append(loops)
        return groups, list(map(self._element, values, places))

    def _stored(self, x: Value) -> Value:
        """A constant of several numbers goes into a table, in the order in which it is read."""
        if x.buffer or (array := x.compact()).size == 1:
            return x
        table, numbers = Buffer(array.shape, x.dtype), list(map(_literal, array.ravel().tolist()))
        self.names[table] = name = f"w{len(self.constants)}"
        lines = ",\n        ".join(", ".join(numbers[i : i + 6]) for i in range(0, array.size, 6))
        self.constants.append(f"static const {_type(x.dtype)} {name}[] = {{\n        {lines}}};")
        return table.whole.view(np.broadcast_to, x.shape)

    def _element(self, x: Value, place: list[str]) -> str:
        if not x.buffer:
            return f"({_literal(x.array.flat[0].item())})"
        return self.names[x.buffer] + f"[{' + '.join(place) or 0}]" * (x.buffer not in self.scalars)


def _type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def _literal(number: float) -> str:
    """Nine digits tell any two floats apart."""
    if isinstance(number, int):
        return f"{number:d}"
    if math.isfinite(number):
        return f"{number:#.9g}f"
    return str(number).replace("inf", "INFINITY").replace("nan", "NAN")


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
