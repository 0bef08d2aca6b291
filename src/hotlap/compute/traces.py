"""Telling whether two traces compute the same."""

from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def calls_back(traced: Any) -> bool:
    """Python code that runs with the program may read anything."""
    equations = (equation for part in _parts(traced) for equation in part.eqns)
    return any(each.effects or "callback" in each.primitive.name for each in equations)


def fingerprint(traced: Any) -> Hashable:
    if calls_back(traced):
        return object()
    constants = (value for part in _parts(traced) for value in getattr(part, "consts", ()))
    keyless = (jax.random.key_data(x) if _is_key(x) else x for x in constants)
    return str(traced), *(np.asarray(x).tobytes() for x in keyless)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


def _parts(traced: Any) -> Iterator[Any]:
    """It, and every trace inside it."""
    yield traced
    for equation in traced.eqns:
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else [parameter]:
                if hasattr(inner, "eqns"):
                    yield from _parts(inner)
