"""What this process may use of its machine."""

import contextlib
import os
import platform
import subprocess
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def usable_memory() -> int:
    """The bytes that this process can still take, on the machine and within its container."""
    free = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(min(free), 0)


def free_gpu_memory() -> int | None:
    """That of the first NVIDIA GPU, found without taking any. None if there is none."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        return int(subprocess.run(query, capture_output=True, timeout=10).stdout.split()[0]) * 2**20
    return None
