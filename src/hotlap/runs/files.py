"""Atomic writes: a crash or a full disk leaves the old file or the new, never half of one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import safetensors

from hotlap.core.errors import RunError, UsageError

FORMAT = 4
"""The version of everything stored in a run folder. Every earlier one is read too."""

PARTIAL = ".partial"
CONFIG, METRICS, SCORE = "config.toml", "metrics.jsonl", "closing-score.json"
STUDY = "optuna.log"


def slug(name: str) -> str:
    """A name that is safe for a folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-").lower()


def require_format(version: object, path: Path) -> None:
    if type(version) is not int or version not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has format {version!r}, and this Hotlap reads up to format {FORMAT}. "
            "If a newer Hotlap wrote it, upgrade."
        )


def write_durably(path: Path, data: bytes) -> None:
    """Write and fsync a file. A link of that name is replaced, not followed."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    sync(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` once it has been written."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # It could be a link to another file.
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a `RunError` that says how to recover."""
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"Cannot write {path}: {error}. What was saved before is unharmed: "
            "make room, and resume the run."
        ) from None


def save(path: Path, data: bytes) -> None:
    """Replace a file of a run atomically."""
    with writing(path), replacing(path) as partial:
        partial.write_bytes(data)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with contextlib.suppress(OSError):  # Windows and some network disks cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
