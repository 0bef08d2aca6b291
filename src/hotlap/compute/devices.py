"""Where the arithmetic is done."""

import faulthandler
import functools
import os
import threading
from typing import Any, Literal, NamedTuple

import jax
from jaxlib import xla_client

from hotlap.core.errors import UsageError
from hotlap.core.machine import cores

_SMALL_MODEL = 50_000
"""With fewer weights than this, handing work between threads costs more than it saves."""


class Placement(NamedTuple):
    """Results repeat bit for bit on the same kind of device with the same number of threads."""

    device: Any
    threads: int = 1


def choose(
    name: str, threads: int | Literal["auto"], model: Any, parts: int = 1, role: str = "learner"
) -> Placement:
    """The device called auto, cpu or gpu. A small model gets a thread for each of its parts.

    On a CPU each role has threads of its own, so that its calls never queue behind another's.
    """
    try:
        device = jax.devices(None if name == "auto" else name)[0]
    except RuntimeError:
        raise UsageError(
            f"JAX finds no {name} device. For an NVIDIA GPU install Hotlap's cuda extra "
            '(pip install ".[cuda]" in its folder); otherwise use --device cpu.'
        ) from None
    if device.platform != "cpu":
        if threads not in ("auto", 1):
            raise UsageError(f"threads is for the CPU, not a {device.platform}. Set threads=auto.")
        return Placement(device, 1)
    if threads == "auto":
        small = sum(leaf.size for leaf in jax.tree.leaves(model)) < _SMALL_MODEL
        threads = min(parts, cores()) if small else cores()
    _give_signals_a_stack()
    return Placement(_cpu(threads, role), threads)


def _give_signals_a_stack() -> None:
    """XLA's long products point the stack at a block of the heap, which a signal would overrun.

    Python handles signals on a stack of their own if there is one, and faulthandler leaves one.
    """
    if threading.current_thread() is threading.main_thread() and not faulthandler.is_enabled():
        faulthandler.enable(2)
        faulthandler.disable()


@functools.cache
def _cpu(threads: int, role: str) -> Any:
    """A CPU device of our own: JAX's has one thread count, set for the user's whole process."""
    before = os.environ.get("PJRT_NPROC")
    os.environ["PJRT_NPROC"] = str(threads)
    try:
        # Every result is needed at once, so dispatching to another thread would only add delay.
        client: Any = xla_client.make_cpu_client(asynchronous=False)
        return client.devices()[0]
    finally:
        if before is None:
            del os.environ["PJRT_NPROC"]
        else:
            os.environ["PJRT_NPROC"] = before
