"""Writing so that a crash or a full disk leaves the old state or the new, never half of one."""

import os
from pathlib import Path

from hotlap.core.errors import UsageError

FORMAT = 1
"""The version of everything stored in a run folder."""

PARTIAL = ".partial"


def require_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise UsageError(
            f"{path} has format {version!r}, and this Hotlap reads format {FORMAT}. "
            "If a newer Hotlap wrote it, upgrade."
        )


def write_durably(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


def replace_file(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        write_durably(partial, data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
