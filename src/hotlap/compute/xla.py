"""Compiling and calling by way of XLA."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import jaxpr_as_fun

from hotlap.compute import cache, mesh, signals, tables, traces
from hotlap.compute.devices import Placement

_TILE = 64


class XlaCode:
    """The trace's first outputs take the place of its inputs at the positions `updated`."""

    def __init__(self, traced: Any, held: int, updated: list[int], placement: Placement) -> None:
        self.device, self.mesh, self.updated = placement.device, placement.mesh, updated
        whole: Any = jax.sharding.make_single_device_sharding(self.device)
        whole = mesh.sharding(placement.mesh, False) if placement.mesh else whole
        state = mesh.sharding(placement.mesh, True) if placement.splits_state else whole
        outputs = [state] * len(updated) + [whole] * (len(traced.out_avals) - len(updated))
        with jax.enable_x64(traces.has_64_bits(traced)):
            traced, own = tables.as_arguments(traced)
            self.tables = [jax.device_put(np.asarray(table), whole) for table in own]
            self.places = [state if i in updated else whole for i in range(len(traced.in_avals))]
            pairs = zip(traced.in_avals, self.places, strict=True)
            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at) for x, at in pairs]
            jitted = jax.jit(jaxpr_as_fun(traced), donate_argnums=updated, out_shardings=outputs)
            chosen = options(shapes[:held], self.device, placement.threads)
            if placement.compiles_quickly and self.device.platform == "cpu":
                # The older code generator compiles in half the time. Only updates run slower, by up
                # to a factor of two.
                chosen["xla_cpu_use_fusion_emitters"] = False
            self.function = _compile(traced, jitted.lower(*shapes), chosen, placement)
        sizes: Any = self.function.memory_analysis()
        self.host_bytes = sizes.temp_size_in_bytes + sizes.output_size_in_bytes if sizes else 0
        self.call_bytes = self.host_bytes - sizes.alias_size_in_bytes if sizes else 0
        """What a call takes on each device, beside its inputs."""

    def __call__(self, state: Sequence[Any]) -> "XlaProgram":
        return XlaProgram(self, state)


class XlaProgram:
    def __init__(self, code: XlaCode, state: Sequence[Any]) -> None:
        self._code, self.state = code, list(state)
        for position, array in enumerate(state):
            if not isinstance(array, jax.ShapeDtypeStruct):
                self.load(position, array)

    def load(self, position: int, array: Any) -> None:
        # On a CPU, XLA would go on to write over the caller's own array.
        array = np.array(array) if position in self._code.updated else array
        self.state[position] = jax.device_put(array, self._code.places[position])

    def start(self, arguments: Sequence[Any]) -> list[Any]:
        code, given = self._code, [x for x in arguments if x is not None]
        if code.mesh:  # What an actor has left on its device goes to the others.
            pairs = zip(given, code.places[len(self.state) :], strict=False)
            given = [jax.device_put(x, at) if isinstance(x, jax.Array) else x for x, at in pairs]
        with signals.blocked(), jax.transfer_guard_host_to_device("allow"):
            results = iter(code.function(*self.state, *given, *code.tables))
        for position in code.updated:
            self.state[position] = next(results)
        return list(results)

    def run(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        return list(map(np.asarray, self.start(arguments)))


def _compile(traced: Any, lowered: Any, chosen: dict[str, Any], placement: Placement) -> Any:
    """JAX's own cache is set for the whole process, and does not tell thread counts apart."""
    # Such code points into this process, or holds the user's data.
    if traces.calls_back(traced) or tables.are_in(traced):
        return _compile_with(lowered, chosen)
    device, used = placement.device, placement.mesh or [placement.device]
    version = device.client.platform_version
    machine = device.device_kind, [each.id for each in used], version, placement.threads
    flags = chosen, os.environ.get("XLA_FLAGS"), sorted(jax.config.values.items())
    # The text leaves out unused arguments, and in newer versions of JAX the constants.
    program = lowered.as_text(), traces.fingerprint(traced)
    kept = cache.Entry(program, machine, flags)
    if code := kept.read():
        trees = lowered.in_tree, lowered.out_tree
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return serialize_executable.deserialize_and_load(code, *trees, device.client, used)
    compiled = _compile_with(lowered, chosen)
    with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        kept.write(serialize_executable.serialize(compiled)[0])
    return compiled


def options(weights: Iterable[Any], device: Any, threads: int = 1) -> dict[str, Any]:
    """For a call with these weights on a CPU.

    512-bit vectors, oneDNN, and other fusion options or optimisation levels gain little, or slow
    other workloads, so they keep XLA's defaults.
    """
    if device.platform != "cpu":
        return {}
    # YNNPACK's convolutions take up to seven times as long as Eigen's. Its products are the faster
    # ones, unless a wide layer ends in a part of a tile.
    widths = {array.shape[1] for array in weights if array.ndim == 2}
    ragged = any(width > _TILE and width % (_TILE // 2) for width in widths)
    kinds = ["REDUCE"] if ragged else ["REDUCE", "INDIVIDUAL_DOT"]
    wanted = {
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{k}" for k in kinds)
    }
    if threads == 1:
        # The default scheduler runs kernels in parallel, and wakes a thread for them. That takes as
        # long as a small network's whole update.
        wanted["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return wanted


def _compile_with(lowered: Any, options: dict[str, Any]) -> Any:
    """An option that this release of XLA lacks is left out."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if (known := {k: v for k, v in options.items() if k not in str(error)}) == options:
            raise
        return _compile_with(lowered, known)
