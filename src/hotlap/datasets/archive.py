"""The arrays of an .npz file, without holding the wide ones in RAM."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from hotlap.core import machine
from hotlap.core.errors import UsageError, described

_BLOCK = 2**21
"""Bytes."""


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Any]]:
    """The file's arrays by name. Each is a NumPy array, or `Rows` that are read on demand."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = (name for name in archive.namelist() if name.endswith(".npy"))
            yield {name.removesuffix(".npy"): _array(archive, name) for name in names}
    except UsageError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"Cannot read {path}. {described(error)}\nSave plain arrays with numpy.savez, one for "
            "each key of a Dict, as in observations.KEY."
        ) from None


def _array(archive: zipfile.ZipFile, name: str) -> Any:
    rows = Rows(archive.open(name))
    is_wide = math.prod(rows.shape[1:]) > 1 and rows.order == "C"
    return rows if is_wide or rows.dtype.hasobject else np.asarray(rows)


class Rows:
    """An array that stays in its file. Seeking backwards reads from the start again."""

    def __init__(self, file: Any) -> None:
        is_first = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        self.shape, by_columns, self.dtype = header(file)
        self.size, self.order = math.prod(self.shape), "F" if by_columns else "C"
        self._file, self._start = file, file.tell()

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self._read(0, self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise ValueError(f"{self._file.name} holds Python objects.")
        if (size := math.prod(shape) * self.dtype.itemsize) > 8 * _BLOCK:
            machine.require_memory(2 * size, f"The array {self._file.name}")
        self._file.seek(self._start + first * self.dtype.itemsize)
        flat: Any = np.frombuffer(self._file.read(size), self.dtype)
        return flat.reshape(shape, order=self.order)


def blocks(array: Any, rows: int) -> Iterator[slice]:
    """Slices that cover the first `rows`, a few megabytes at a time."""
    each = max(_BLOCK // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    return (slice(start, min(start + each, rows)) for start in range(0, rows, each))
