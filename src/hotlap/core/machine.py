"""The cores, RAM and GPU memory that this process may use, within its container's limits."""

import contextlib
import contextvars
import math
import os
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import proclimits
import psutil

from hotlap.core import variables
from hotlap.core.errors import UsageError


class Budget(NamedTuple):
    cores: int
    memory: int = 2**63
    gpu: float = 1
    """The fraction of a GPU's memory. Jobs that start together would each see all of it as free."""


share = contextvars.ContextVar("share", default=Budget(2**31))  # noqa: B039  (It is immutable.)
"""The budget of the current job, when several jobs share the machine."""


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = share.get().cores
    return min(allowed or 1, math.ceil(proclimits.get_cpu_limit() or own), own)


def usable_memory() -> int:
    """The bytes of RAM that this process can still allocate."""
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, share.get().memory - used.rss]
    if group := proclimits.get_memory_budget():
        free.append(group.available)
    if psutil.LINUX:
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    return max(min(free), 0)


def require_memory(needed: float, what: str, sizes: dict[str, int] | None = None) -> None:
    """Refuse if `needed` bytes do not fit in RAM. `sizes` are the settings that it grows with."""
    if needed > (usable := usable_memory()):
        text = f"{what} would need {needed / 1e9:,.1f} GB of RAM; {usable / 1e9:,.1f} GB is free."
        error = TooLarge(text, usable / needed)
        raise error.with_remedy(sizes) if sizes else error


class TooLarge(UsageError):
    def __init__(self, message: str, share_that_fits: float = 0) -> None:
        super().__init__(message)
        self._share = 0.8 * share_that_fits

    def with_remedy(self, sizes: dict[str, int]) -> UsageError:
        fitting = {name: int(size * self._share) for name, size in sizes.items()}
        offers = ", or ".join(f"{name} to {size:,}" for name, size in fitting.items() if size)
        return UsageError(f"{self} Lower {offers or ' and '.join(sizes)}.")


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@contextlib.contextmanager
def no_gpu_preallocation() -> Iterator[None]:
    """If JAX starts in this context, it allocates GPU memory on demand, and not most at once."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    with variables.changed({} if name in os.environ else {name: "false"}):
        yield


def free_gpu_memory(number: int = 0) -> int | None:
    """The free bytes of an NVIDIA GPU, numbered as CUDA does. None if they are not known."""
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        which = f"--id={visible.split(',')[number].strip() if visible else number}"
        query = ["nvidia-smi", which, "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
        return int(subprocess.run(query, capture_output=True, timeout=10).stdout.split()[0]) * 2**20
    return None
