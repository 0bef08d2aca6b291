"""An algorithm's functions of a model, made as cheap to call as they can be."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hotlap.agents import xla
from hotlap.agents.host import HostProgram, NotForHost
from hotlap.algos.base import Algorithm

_flatten = jax.tree_util.default_registry.flatten


class Bound:
    """`algo.method` of `model`, for arguments shaped like `example`. It gives NumPy arrays.

    Taking a model apart costs more than a small network's arithmetic, so it is done once here.
    """

    def __init__(self, algo: Algorithm, method: str, model: Any, *example: Any) -> None:
        leaves, structure = jax.tree.flatten((model, *example))
        weights = jax.tree.leaves(model)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        self._device = device = weights[0].device
        self._program, self._result = _program(
            algo, method, structure, shapes, len(weights), device
        )
        self.use(weights)

    def use(self, weights: Sequence[Any]) -> None:
        """Go on with the leaves of a newer model."""
        self._run: Callable[[Sequence[Any]], list[np.ndarray]]
        if isinstance(self._program, HostProgram):
            self._run = self._program.bind(weights)
        else:
            placed = jax.device_put(weights, self._device)
            self._run = functools.partial(_run_compiled, self._program, placed)

    def __call__(self, *arguments: Any) -> Any:
        return self._result.unflatten(self._run(_flatten(arguments)[0]))


@functools.lru_cache(maxsize=128)
def _program(
    algo: Algorithm, method: str, structure: Any, shapes: tuple[Any, ...], weights: int, device: Any
) -> tuple[Any, Any]:
    def function(*leaves: Any) -> Any:
        return getattr(algo, method)(*structure.unflatten(leaves))

    leaves = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    traced = jax.jit(function).trace(*leaves)
    result = jax.tree.structure(traced.out_info)
    try:
        return HostProgram(traced.jaxpr, weights), result
    except NotForHost:
        return jax.jit(function, compiler_options=xla.options(leaves[:weights], device)), result


def _run_compiled(jitted: Any, weights: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    # A copy, because a view would keep a whole device buffer alive.
    return [np.array(leaf) for leaf in jax.tree.leaves(jitted(*weights, *arguments))]
