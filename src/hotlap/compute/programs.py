"""A function of arrays, compiled once for its shapes: natively if it can be, and else by XLA."""

import collections
import contextlib
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from hotlap.compute import cache, compilers, devices, memory, precision, traces
from hotlap.compute.devices import Placement
from hotlap.compute.settings import Reads, numbers
from hotlap.core import identity
from hotlap.core.settings import Settings

_flatten = jax.tree_util.default_registry.flatten


class _Signature(NamedTuple):
    kind: type
    """The function's, since named tuples of two classes may be equal."""
    function: Any
    placement: Placement
    held: int
    shapes: tuple[Any, ...]
    structure: Any


class _Compiled(NamedTuple):
    signature: _Signature
    reads: Reads
    key: Any
    code: Any
    choice: compilers.Choice
    needed: list[int]
    updated: list[int]
    result: Any


_recent: collections.deque[_Compiled] = collections.deque(maxlen=64)
"""Code that falls out of here is freed, so a long sweep does not run out of memory maps."""

_compiling = threading.RLock()


class CompiledCall:
    """A compiled `function(settings, state, *arguments)`, which keeps its state between calls.

    The function returns the state's changed arrays by position, and a result. Arguments are shaped
    as in `example`, and results are NumPy arrays. Equal functions share their code. An array of the
    state that is given only as a shape must be put in `state` before a call.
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
        signature = _Signature(type(function), function, placement, len(state), shapes, structure)
        with _compiling:
            alike = (c for c in _recent if c.signature == signature and c.reads.agree(settings))
            if (compiled := next(alike, None)) is None:
                _recent.append(compiled := _stored_or_compiled(signature, settings))
        compilers.report([compiled.choice])
        self.compiler = compiled.choice[0]
        self._needed, self.updated, self._shapes = compiled[-3:]
        self._result: Any = jax.tree.structure(self._shapes)
        own = numbers(settings)
        vector = np.array([own.get(slot, 0) for slot in compiled.reads.slots], np.float32)
        self._program = memory.load(
            compiled.code, [*state, vector], leaves[len(state) :], placement
        )
        self._lock = threading.Lock()
        self.state: list[Any] = self._program.state
        """The next call may write over these arrays."""
        self.run = self._program.run
        """The raw call, from leaves (or None) to leaves that the next call may write over."""

    def load(self, state: Sequence[Any]) -> None:
        """Take new values for the state's first arrays, apart from those given as None."""
        for position in self._needed:
            if position < len(state) and state[position] is not None:
                self._program.load(position, state[position])

    def blank(self) -> Any:
        """A result that is all zeros."""
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._shapes)

    def start(self, *arguments: Any) -> Any:
        """Call without waiting, and leave the result on the device. Only XLA programs can."""
        return self._result.unflatten(self._program.start(_flatten(arguments)[0]))

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            return self._result.unflatten(map(np.ndarray.copy, self.run(_flatten(arguments)[0])))


def _stored_or_compiled(signature: _Signature, settings: Settings) -> _Compiled:
    """A native program of Hotlap's own is stored whole. Any other is traced in each process."""
    reads, placement, name = Reads(settings), signature.placement, None
    if reads.is_reusable and placement.compiler in ("auto", "native") and cache.is_usable():
        where = placement._replace(device=placement.device.platform)
        libraries = eqx.__version__, np.__version__, repr(sorted(jax.config.values.items()))
        program = signature._replace(placement=where), type(settings), reads.values
        name = identity.digest(program, libraries)
    # An entry holds machine code, so it is trusted as far as a pickle has to be.
    if name and (stored := cache.Entry(name).read()):
        reads.names, *rest = pickle.loads(stored)
        return _Compiled(signature, reads, None, *rest)
    compiled = _compile(signature, reads)
    if name and reads.is_reusable and compiled.choice[0] == "native":
        cache.Entry(name).write(pickle.dumps((reads.names, *compiled[3:])))
    return compiled


def _compile(signature: _Signature, reads: Reads) -> _Compiled:
    placement, held, shapes = signature[2:5]
    traced, (changed, result) = _trace(signature, reads)
    jaxpr, updated = dce_jaxpr(traced.jaxpr, True, instantiate=True)[0], sorted(changed)
    if any((x.shape, x.dtype) != (shapes[i].shape, shapes[i].dtype) for i, x in changed.items()):
        raise TypeError("An update must keep the shape and the type of each array of its state.")
    traced = ClosedJaxpr(jaxpr, traced.consts)
    used = {id(x) for equation in jaxpr.eqns for x in equation.invars} | set(map(id, jaxpr.outvars))
    needed = [i for i in range(held) if i in changed or id(jaxpr.invars[i]) in used]
    # Settings that cannot be reused are traced in each run, but equal traces still share code.
    key = None if reads.is_reusable else (traces.fingerprint(traced), placement, held, updated)
    equal = ((c.code, c.choice) for c in _recent if key and c.key == key)
    code, choice = next(equal, None) or compilers.build(traced, held + 1, updated, placement)
    return _Compiled(signature, reads, key, code, choice, needed, updated, result)


def _trace(signature: _Signature, reads: Reads) -> Any:
    """Trace with the float settings as an argument after the state, if the code allows that."""
    _, function, placement, held, shapes, structure = signature

    def trace(settings_from: Callable[[Any], Settings]) -> Any:
        def call(*leaves: Any) -> Any:
            arguments = structure.unflatten([*leaves[:held], *leaves[held + 1 :]])
            return function(settings_from(leaves[held]), *arguments)

        vector = jax.ShapeDtypeStruct((len(reads.slots),), np.float32)
        return precision.trace(call, placement.precision, *shapes[:held], vector, *shapes[held:])

    # Code that branches on a number, or hands it to NumPy, needs its value. So may a callback.
    # Any other error is raised again by the second trace.
    with contextlib.suppress(Exception):
        if reads.slots:
            found = trace(lambda vector: reads.stand_in(jnp.unstack(vector)))
            if not traces.calls_back(found[0]):
                return found
    reads.is_reusable &= not reads.settings.as_dict()
    return trace(lambda _: reads.settings)
