"""An algorithm's functions of a model, made as cheap to call as they can be."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hotlap.agents.host import HostProgram, NotForHost
from hotlap.algos.base import Algorithm

Flat = Callable[[Sequence[Any]], list[np.ndarray]]


def bind(algo: Algorithm, method: str, model: Any, *example: Any) -> Callable[..., Any]:
    """`algo.method` of `model`, for arguments shaped like `example`. It gives NumPy arrays.

    Taking a model apart costs more than a small network's arithmetic, so it is done once here.
    """
    leaves, structure = jax.tree.flatten((model, *example))
    weights = leaves[: len(leaves) - len(jax.tree.leaves(example))]
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    with_weights, result = _program(algo, method, structure, shapes, len(weights))
    run, flatten = with_weights(weights), jax.tree_util.default_registry.flatten
    return lambda *arguments: result.unflatten(run(flatten(arguments)[0]))


@functools.lru_cache(maxsize=128)
def _program(
    algo: Algorithm, method: str, structure: Any, shapes: tuple[Any, ...], weights: int
) -> tuple[Callable[[Sequence[Any]], Flat], Any]:
    jitted = jax.jit(lambda *leaves: getattr(algo, method)(*structure.unflatten(leaves)))
    traced = jitted.trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    result = jax.tree.structure(traced.out_info)
    try:
        return HostProgram(traced.jaxpr, weights).bind, result
    except NotForHost:
        return lambda weights: functools.partial(_run_compiled, jitted, weights), result


def _run_compiled(jitted: Any, weights: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    # A copy, because a view would keep a whole device buffer alive.
    return [np.array(leaf) for leaf in jax.tree.leaves(jitted(*weights, *arguments))]
