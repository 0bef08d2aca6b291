"""Where the arithmetic is done."""

import os
from typing import Any

import jax

from hotlap.core.errors import UsageError


def choose(name: str) -> Any:
    """The device called auto, cpu or gpu."""
    # Every result is needed at once, and handing a small call to another thread doubles its
    # cost. JAX reads this option when it first uses a device.
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    try:
        return jax.devices(None if name == "auto" else name)[0]
    except RuntimeError:
        raise UsageError(
            f"JAX finds no {name} device. For an NVIDIA GPU install Hotlap's cuda extra "
            '(pip install ".[cuda]" in its folder); otherwise use --device cpu.'
        ) from None


def threads() -> int:
    """The size of XLA's thread pool. Results repeat bit for bit only with the same number."""
    if given := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC"):
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
