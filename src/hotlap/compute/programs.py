"""A function of arrays, compiled once for its shapes: natively if it is small, and else by XLA."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from hotlap.compute import xla
from hotlap.compute.devices import Placement
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.program import NativeCode

_flatten = jax.tree_util.default_registry.flatten


class CompiledCall:
    """`function(state, *arguments)` gives the state's changed arrays by position, and a result.

    Arguments are shaped as in `example`, and results are NumPy's. Equal functions share their code.
    """

    def __init__(
        self, function: Any, state: Sequence[Any], example: Any, placement: Placement
    ) -> None:
        leaves, structure = jax.tree.flatten((list(state), *example))
        shapes = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
        code, self._needed, self.updated, self._result = _compile(
            function, structure, shapes, len(state), placement
        )
        self._program, self._lock = code(state), threading.Lock()
        self.state: list[Any] = self._program.state
        """The next call may write over these arrays."""
        self.run = self._program.run
        """The bare call, from leaves (or None) to leaves, which the next call may write over."""

    def load(self, state: Sequence[Any]) -> None:
        """Take new values for the state's first arrays, apart from those given as None."""
        for position in self._needed:
            if position < len(state) and state[position] is not None:
                self._program.load(position, state[position])

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            return self._result.unflatten(map(np.ndarray.copy, self.run(_flatten(arguments)[0])))


@functools.lru_cache(maxsize=64)
def _compile(
    function: Any, structure: Any, shapes: tuple[Any, ...], held: int, placement: Placement
) -> tuple[Any, list[int], list[int], Any]:
    trace = jax.make_jaxpr(
        lambda *leaves: function(*structure.unflatten(leaves)), return_shape=True
    )
    traced, (changed, result) = trace(*shapes)
    jaxpr, updated = dce_jaxpr(traced.jaxpr, True, instantiate=True)[0], sorted(changed)
    if any((x.shape, x.dtype) != (shapes[i].shape, shapes[i].dtype) for i, x in changed.items()):
        raise TypeError("An update must keep the shape and the type of each array of its state.")
    traced = ClosedJaxpr(jaxpr, traced.consts)
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars} | set(map(id, jaxpr.outvars))
    needed = [i for i in range(held) if i in changed or id(jaxpr.invars[i]) in read]
    code: Any = None
    # Beside a GPU too, a small network acts in less time than a call to the device takes.
    if placement.device.platform == "cpu" or not changed:
        with contextlib.suppress(Unsupported):
            code = NativeCode(traced, held, updated)
    code = code or xla.XlaCode(traced, held, updated, placement)
    return code, needed, updated, jax.tree.structure(result)
