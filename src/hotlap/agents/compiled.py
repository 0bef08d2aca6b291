"""An algorithm's functions of a model, compiled so that a call costs as little as it can."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from hotlap.algos.base import Algorithm


def bind(algo: Algorithm, method: str, model: Any) -> Callable[..., Any]:
    """`algo.method` with `model` as its first argument.

    Taking the model apart costs more than a small network's arithmetic, so it is done once.
    """
    leaves, structure = jax.tree.flatten(model)
    return functools.partial(_compiled(algo, method, structure), leaves)


@functools.lru_cache(maxsize=32)
def _compiled(algo: Algorithm, method: str, structure: Any) -> Callable[..., Any]:
    def call(leaves: list[Any], *arguments: Any) -> Any:
        return getattr(algo, method)(jax.tree.unflatten(structure, leaves), *arguments)

    return jax.jit(call)
