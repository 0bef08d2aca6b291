"""Inspecting a jaxpr: its size, constants and callbacks, and a fingerprint of it."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def calls_back(traced: Any) -> bool:
    """Whether the trace has effects or Python callbacks, which may read anything."""
    equations = (equation for part in _parts(traced) for equation in part.eqns)
    return any(each.effects or "callback" in each.primitive.name for each in equations)


def size(traced: Any) -> int:
    return sum(len(part.eqns) for part in _parts(traced))


def has_64_bits(traced: Any) -> bool:
    values = (x for part in _parts(traced) for each in part.eqns for x in each.outvars)
    return any(str(getattr(x.aval, "dtype", "")).endswith(("t64", "128")) for x in values)


def fingerprint(traced: Any) -> Hashable:
    if calls_back(traced):
        return object()
    keyless = (jax.random.key_data(x) if is_key(x) else x for x in constants(traced))
    return str(traced), *(hashlib.sha256(np.asarray(x).tobytes()).digest() for x in keyless)


def is_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def constants(traced: Any) -> Iterator[Any]:
    return (value for part in _parts(traced) for value in getattr(part, "consts", ()))


def constants_and_carries(params: Any) -> tuple[int, int]:
    """The numbers of constants and of carries at the start of a scan's operands."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    fixed, carries, _ = params["ft_in"].unpack()
    return len(fixed), len(carries)


def inside(equation: Any) -> Iterator[Any]:
    for parameter in equation.params.values():
        for inner in parameter if isinstance(parameter, tuple) else [parameter]:
            if hasattr(inner, "eqns"):
                yield inner


def _parts(traced: Any) -> Iterator[Any]:
    """The trace, and every trace nested in it."""
    yield traced
    for equation in traced.eqns:
        for inner in inside(equation):
            yield from _parts(inner)
