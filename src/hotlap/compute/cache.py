"""The disk cache of compiled code.

An entry's key is a hash of all its inputs. An entry will be executed, so it is used only if its
checksum matches and no other user could have written it.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

import jax
import jaxlib.version
import llvmlite.binding as llvm
import platformdirs

VARIABLE = "HOTLAP_CACHE"
MOST_BYTES = 256 * 2**20

_OFF = ("off", "false", "no", "none", "0")
_SUFFIX = ".compiled"
_DIGEST = hashlib.sha256().digest_size

PROCESSOR = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
_COMPILERS = jax.__version__, jaxlib.version.__version__, llvm.llvm_version_info


def _folder() -> Path | None:
    if (chosen := os.environ.get(VARIABLE, "").strip()).casefold() in _OFF:
        return None
    return Path(os.path.expanduser(chosen) or platformdirs.user_cache_dir("hotlap", False))  # noqa: PTH111


def is_usable() -> bool:
    with contextlib.suppress(OSError):
        if folder := _folder():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return os.access(folder, os.W_OK)
    return False


class Entry:
    """`sources` are strings, or objects whose `repr` describes them completely."""

    def __init__(self, *sources: object) -> None:
        here = llvm.get_process_triple(), PROCESSOR, _COMPILERS
        self._key = hashlib.sha256(repr((sources, here)).encode()).hexdigest()
        self._path = folder / (self._key + _SUFFIX) if (folder := _folder()) else None

    def read(self) -> bytes | None:
        if self._path is None:
            return None
        try:
            with self._path.open("rb") as file:
                content = file.read(MOST_BYTES) if _is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        if content[:_DIGEST] != self._checksum(code := content[_DIGEST:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        return code

    def write(self, code: bytes) -> None:
        if self._path is None or not is_usable():
            return
        with contextlib.suppress(OSError):
            descriptor, partial = tempfile.mkstemp(_SUFFIX, self._key, folder := self._path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(self._checksum(code) + code)
                Path(partial).replace(self._path)
            finally:
                Path(partial).unlink(missing_ok=True)
            _prune(folder)

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key.encode() + code).digest()


def _is_private(about: os.stat_result) -> bool:
    shared = stat.S_IWGRP | stat.S_IWOTH
    return os.name != "posix" or (about.st_uid == os.geteuid() and not about.st_mode & shared)


def _prune(folder: Path) -> None:
    """Delete the least recently used entries beyond `MOST_BYTES`. Other files are left alone."""
    entries, total = [], 0
    for path in folder.iterdir():
        if re.fullmatch(rf"[0-9a-f]{{64}}\w*\{_SUFFIX}", path.name):
            with contextlib.suppress(FileNotFoundError):
                entries.append(((about := path.stat()).st_mtime_ns, about.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MOST_BYTES:
            path.unlink(missing_ok=True)
