"""Writing so that a crash or a full disk leaves the old state or the new, never half of one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from hotlap.core.errors import UsageError

FORMAT = 1
"""The version of everything stored in a run folder."""

PARTIAL = ".partial"
CONFIG = "config.toml"


def slug(name: str) -> str:
    """A name that is safe for a folder."""
    return re.sub(r"[^\w.-]+", "-", name).strip("-").lower()


def require_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise UsageError(
            f"{path} has format {version!r}, and this Hotlap reads format {FORMAT}. "
            "If a newer Hotlap wrote it, upgrade."
        )


def write_durably(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
