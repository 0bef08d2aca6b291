"""Safetensors files with SHA-256 checksums."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import safetensors
import safetensors.numpy

from hotlap.compute.arrays import Arrays
from hotlap.core import machine
from hotlap.core.errors import HotlapError, UsageError
from hotlap.runs import files, stored


class Damaged(UsageError):
    """A stored file is not as it was written."""


def write(path: Path, arrays: Arrays) -> str:
    """Write the arrays, and return the file's checksum."""
    # save_file would make a file that only its owner can read.
    files.write_durably(path, contents := safetensors.numpy.save(arrays))
    return hashlib.sha256(contents).hexdigest()


def check(path: Path, checksum: str | None) -> None:
    """Check that a file exists, fits in RAM and matches its checksum. Format 1 has none."""
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    machine.require_memory(path.stat().st_size, str(path))
    if checksum and _checksum(path) != checksum:
        raise Damaged(f"{path} does not match its checksum")


def read(path: Path, prefix: str = "") -> Arrays:
    """The arrays whose names begin with `prefix`. Call `check` first."""
    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.offset_keys()
            return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
    except (OSError, *stored.MALFORMED, safetensors.SafetensorError) as error:
        raise Damaged(f"{path} cannot be read: {error}") from None


def shape_of(path: Path, name: str) -> tuple[int, ...]:
    """An array's shape, read from the file's header. Empty if that cannot be read."""
    unreadable = contextlib.suppress(OSError, safetensors.SafetensorError)
    with unreadable, safetensors.safe_open(path, "np") as file:
        return tuple(file.get_slice(name).get_shape())
    return ()


def _checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except PermissionError:
        raise UsageError(f"You have no permission to read {path}.") from None
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None


@contextlib.contextmanager
def reporting_damage(path: object) -> Iterator[None]:
    """Report errors in restoring the contents of `path` as damage, which a checksum can miss."""
    try:
        yield
    except HotlapError:
        raise
    except stored.MALFORMED as error:
        raise Damaged(f"{path} is damaged: its contents do not fit ({error!r}).") from error
