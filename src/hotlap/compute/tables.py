"""A trace's large constants, such as an environment's data, as arguments of its program.

As constants they would be copied many times while it is compiled, and be part of the cached code.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from hotlap.compute import traces

_SMALL = 1024
"""The most bytes of a constant that stays in the code, where the compiler can fold it."""


def are_in(traced: Any) -> bool:
    return any(map(_is_table, traces.constants(traced)))


def as_arguments(traced: Any) -> tuple[Any, list[Any]]:
    """A trace that takes the tables after its own arguments, and the tables."""
    if not are_in(traced):
        return traced, []
    flat, count = jax.make_jaxpr(_inlined(traced))(*traced.in_avals), len(traced.in_avals)
    tables = list(filter(_is_table, flat.consts))

    def call(*arguments: Any) -> Any:
        given = iter(arguments[count:])
        constants = [next(given) if _is_table(x) else x for x in flat.consts]
        return jax.core.eval_jaxpr(flat.jaxpr, constants, *arguments[:count])

    return jax.make_jaxpr(call)(*traced.in_avals, *tables), tables


def _is_table(x: Any) -> bool:
    return not traces.is_key(x) and getattr(x, "nbytes", 0) > _SMALL


class _Inlining(Primitive):
    """Replaces a `jit`, which hides its constants, or control flow that contains one."""

    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        if self.name == "cond":
            return jax.lax.switch(operands[0], [*map(_inlined, params["branches"])], *operands[1:])
        if self.name == "while":
            test, body = _inlined(params["cond_jaxpr"]), _inlined(params["body_jaxpr"])
            i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return jax.lax.while_loop(
                lambda carry: test(*operands[:i], *carry)[0],
                lambda carry: body(*operands[i:j], *carry),
                list(operands[j:]),
            )
        body = _inlined(params["jaxpr"])
        if self.name == "jit":
            return body(*operands)
        fixed, carries = traces.constants_and_carries(params)

        def step(carry: Any, row: Any) -> Any:
            results = body(*operands[:fixed], *carry, *row)
            return results[:carries], results[carries:]

        first, rows = list(operands[fixed : fixed + carries]), operands[fixed + carries :]
        last, stacked = jax.lax.scan(step, first, rows, params["length"], params["reverse"])
        return [*last, *stacked]


def _inlined(traced: Any) -> Callable[..., Any]:
    """The trace as a function. Tracing that lifts the tables of inner traces to the top."""

    def opened(equation: Any) -> Any:
        name = equation.primitive.name
        is_known = name in ("jit", "scan", "while", "cond")
        is_known &= not equation.params.get("branches_platforms")
        is_needed = is_known and any(map(are_in, traces.inside(equation)))
        return equation.replace(primitive=_Inlining(name)) if is_needed else equation

    jaxpr = traced.jaxpr.replace(eqns=list(map(opened, traced.eqns)))
    return lambda *arguments: jax.core.eval_jaxpr(jaxpr, traced.consts, *arguments)
