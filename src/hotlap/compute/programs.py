"""A function of arrays, compiled once for its shapes: natively if it is small, and else by XLA."""

import collections
import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from hotlap.compute import devices, xla
from hotlap.compute import settings as traced_settings
from hotlap.compute.devices import Placement
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.program import NativeCode
from hotlap.compute.settings import Slot
from hotlap.core import machine
from hotlap.core.settings import Settings

_flatten = jax.tree_util.default_registry.flatten

_WORTH_A_CHECK = 50_000_000


class _Signature(NamedTuple):
    function: Any
    placement: Placement
    held: int
    shapes: tuple[Any, ...]
    structure: Any


class _Compiled(NamedTuple):
    """It serves any settings that have `read` as theirs; or, if that is None, only its own."""

    signature: _Signature
    settings: Settings
    read: dict[str, Any] | None
    slots: list[Slot]
    code: Any
    needed: list[int]
    updated: list[int]
    result: Any

    def serves(self, signature: _Signature, settings: Settings) -> bool:
        if type(settings) is not type(self.settings) or signature != self.signature:
            return False
        if self.read is None:
            return settings == self.settings
        outline = traced_settings.outline(settings)
        return all(outline[name] == value for name, value in self.read.items())


_recent: collections.deque[_Compiled] = collections.deque(maxlen=64)
"""Code that falls out of here is freed, so a long sweep does not run out of memory maps."""


class CompiledCall:
    """`function(settings, state, *arguments)` gives changed arrays by position, and a result.

    Arguments are shaped as in `example`, and results are NumPy's. Equal functions share their code.
    """

    @devices.usual_options()
    def __init__(
        self,
        function: Any,
        settings: Settings,
        state: Sequence[Any],
        example: Any,
        placement: Placement,
    ) -> None:
        leaves, structure = jax.tree.flatten((list(state), *example))
        shapes = tuple(jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
        signature = _Signature(function, placement, len(state), shapes, structure)
        compiled = next((c for c in list(_recent) if c.serves(signature, settings)), None)
        if compiled is None:
            _recent.append(compiled := _compile(signature, settings))
        self._needed, self.updated, self._result = compiled[-3:]
        if compiled.code.host_bytes > _WORTH_A_CHECK:
            machine.require_memory(compiled.code.host_bytes, "One call of the networks")
        numbers = traced_settings.numbers(settings)
        vector = np.array([numbers.get(slot, 0) for slot in compiled.slots], np.float32)
        self._program, self._lock = compiled.code([*state, vector]), threading.Lock()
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


def _compile(signature: _Signature, settings: Settings) -> _Compiled:
    _, placement, held, shapes, _ = signature
    slots, names, found = list(traced_settings.numbers(settings)), set[str](), None
    # A user's algorithm may branch on a number, or hand it to NumPy. Then all are constants.
    with contextlib.suppress(TypeError, ValueError):
        found = _trace(signature, settings, slots, names)
    traced, (changed, result) = found or _trace(signature, settings, slots, None)
    outline = traced_settings.outline(settings)
    read = {name: outline[name] for name in names} if found and not traced.effects else None
    jaxpr, updated = dce_jaxpr(traced.jaxpr, True, instantiate=True)[0], sorted(changed)
    if any((x.shape, x.dtype) != (shapes[i].shape, shapes[i].dtype) for i, x in changed.items()):
        raise TypeError("An update must keep the shape and the type of each array of its state.")
    traced = ClosedJaxpr(jaxpr, traced.consts)
    used = {id(x) for equation in jaxpr.eqns for x in equation.invars} | set(map(id, jaxpr.outvars))
    needed = [i for i in range(held) if i in changed or id(jaxpr.invars[i]) in used]
    code: Any = None
    # Beside a GPU too, a small network acts in less time than a call to the device takes.
    if placement.device.platform == "cpu" or not changed:
        with contextlib.suppress(Unsupported):
            code = NativeCode(traced, held + 1, updated)
    code = code or xla.XlaCode(traced, held + 1, updated, placement)
    outputs = jax.tree.structure(result)
    return _Compiled(signature, settings, read, slots, code, needed, updated, outputs)


def _trace(
    signature: _Signature, settings: Settings, slots: list[Slot], read: set[str] | None
) -> Any:
    """The settings' numbers come after the state. With None for `read`, they are not used."""
    function, _, held, shapes, structure = signature

    def call(*leaves: Any) -> Any:
        arguments = structure.unflatten([*leaves[:held], *leaves[held + 1 :]])
        if read is None:
            return function(settings, *arguments)
        values = traced_settings.replaced(settings, slots, jnp.unstack(leaves[held]).__getitem__)
        try:
            return function(traced_settings.stand_in(settings, values, read), *arguments)
        finally:
            values.update(settings.as_dict())  # For a callback, which runs later.

    vector = jax.ShapeDtypeStruct((len(slots),), np.float32)
    return jax.make_jaxpr(call, return_shape=True)(*shapes[:held], vector, *shapes[held:])
