"""Choosing the device, the threads and the compiler of a program."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax

from hotlap.compute.mesh import Mesh
from hotlap.compute.signals import blocked
from hotlap.core import machine, variables
from hotlap.core.errors import UsageError
from hotlap.core.machine import cores

_SMALL_MODEL = 50_000
"""With fewer weights than this, handing work between threads costs more than it saves."""


class Placement(NamedTuple):
    """Results repeat bit for bit on the same kind of device with the same number of threads.

    On a `mesh`, each device has a program's whole state, or with `splits_state` a shard of it.
    """

    device: Any
    threads: int = 1
    compiler: str = "auto"
    mesh: Mesh = ()
    splits_state: bool = False
    precision: str = "float32"
    compiles_quickly: bool = False
    borrowed: int = 0
    """Threads of a program that runs beside this one, which join it when they are done."""

    def for_environments(self) -> "Placement":
        """An environment may use any operation, so it falls back to XLA without a warning."""
        can_be_native = self.compiler != "xla" and self.device.platform == "cpu"
        return self._replace(compiler="either" if can_be_native else "xla")


_chosen: dict[Any, Placement] = {}
"""The latest placement on each device, so that a model's device says how to compile for it."""


def find(name: str) -> Any:
    """The device called auto, cpu or gpu."""
    try:
        return jax.devices(None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise UsageError(
            f"JAX finds no {'usable' if name == 'auto' else name} device. It says: {error}\n"
            'An NVIDIA GPU needs Hotlap\'s cuda extra (pip install ".[cuda]" in its folder). '
            "To do without one, use --device cpu, and if JAX still fails, set JAX_PLATFORMS=cpu."
        ) from None


def gpus() -> int:
    """The number of GPUs that JAX sees."""
    return jax.device_count() if find("auto").platform == "gpu" else 0


def choose(
    name: str,
    threads: int | Literal["auto"],
    model: Any,
    parts: int = 1,
    role: str = "learner",
    compiler: str = "auto",
    precision: str = "float32",
) -> Placement:
    """A small model gets a thread for each of its parts, and with auto the CPU.

    On a CPU each role has threads of its own, so that its calls never queue behind another's.
    A GPU has no use for `threads`.
    """
    small = sum(leaf.size for leaf in jax.tree.leaves(model)) < _SMALL_MODEL
    if threads == "auto":
        threads = min(parts, cores()) if small else cores()
    if (device := find("cpu" if small and name == "auto" else name)).platform == "cpu":
        precision = "float32" if precision == "tf32" else precision
        device = cpu(threads, role, compiler, precision)
    threads = threads if device.platform == "cpu" else 1
    _chosen[device] = Placement(device, threads, compiler, precision=precision)
    return _chosen[device]


def several(name: str, count: int, compiler: str, precision: str) -> Placement:
    """A placement for updates on `count` devices. Acting uses only the first of them."""
    visible = jax.devices((first := find(name)).platform)
    if count > len(visible):
        raise UsageError(
            f"devices={count}, but JAX sees {len(visible)} {first.platform} device"
            f"{'s' * (len(visible) > 1)}. Lower it. For more cores of a CPU, there is threads."
        )
    _chosen[first] = Placement(first, 1, compiler, precision=precision)
    return _chosen[first]._replace(compiler="xla", mesh=tuple(visible[:count]))


def free_memory(device: Any) -> int:
    """The bytes that this process can still take on a device: on a CPU, of the RAM.

    JAX counts only its own arrays. The driver counts other processes too, but counts JAX's whole
    pool as used. If neither reports a figure, there is no known limit.
    """
    if device.platform == "cpu":
        return machine.usable_memory()
    own = device.memory_stats() or {}
    used = own.get("bytes_in_use", 0)
    free = [int(own.get("bytes_limit", 2**63) * machine.share.get().gpu) - used]
    if (untaken := machine.free_gpu_memory(device.local_hardware_id)) is not None:
        free.append(untaken + own.get("pool_bytes", used) - used)
    return max(min(free), 0)


def placement_on(device: Any) -> Placement:
    return _chosen.get(device, Placement(device))


def placement_of(model: Any) -> Placement:
    return placement_on(jax.device_put(jax.tree.leaves(model)[0]).device)


@contextlib.contextmanager
def usual_options(x64: bool = False) -> Iterator[None]:
    """Use JAX's default options. The caller's own apply only to its code and its environment."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


@functools.cache
def cpu(threads: int, role: str, *options: str) -> Any:
    """A CPU device of our own: JAX's has one thread count, set for the user's whole process.

    Other `options` give another device, so that its placement stays as it was chosen.
    """
    try:
        from jaxlib.xla_client import make_cpu_client  # It is not public.

        # Every result is needed at once, so dispatching to another thread would only add delay.
        with variables.changed({"PJRT_NPROC": str(threads)}), blocked():
            client: Any = make_cpu_client(asynchronous=False)
    except (ImportError, TypeError):
        return jax.devices("cpu")[0]
    return client.devices()[0]
