"""Arrays that several processes read and write.

The memory has no name in any file system, so nothing is left of it however the processes end.
"""

import math
import mmap
import os
import secrets
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ALIGNMENT = 64


class SharedArrays(NamedTuple):
    """A handle that can be sent to a process which inherits `descriptors`."""

    layout: tuple[tuple[int, tuple[int, ...], str], ...]
    size: int
    descriptors: tuple[int, ...]
    tag: str

    @classmethod
    def like(cls, arrays: Sequence[np.ndarray]) -> "SharedArrays":
        """Zeros of these shapes and types."""
        layout, size = [], 0
        for array in arrays:
            layout.append((size, array.shape, array.dtype.name))
            size += math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT
        descriptors = () if os.name == "nt" else (_nameless_file(size),)
        return cls(tuple(layout), size, descriptors, f"hotlap-{secrets.token_hex(8)}")

    def attach(self) -> list[np.ndarray]:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, self.size, self.tag)
        else:
            memory = mmap.mmap(self.descriptors[0], self.size)
        return [np.ndarray(shape, dtype, memory, start) for start, shape, dtype in self.layout]

    def close(self) -> None:
        """Arrays that are attached stay usable."""
        for descriptor in self.descriptors:
            os.close(descriptor)


def _nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("hotlap")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor
