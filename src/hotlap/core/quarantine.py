"""The one guard that keeps a run folder's own code from running.

While a call has a run open, nothing is imported from inside it: not by the name of an environment,
not as a module that some library tries, and not by a worker. Only naming a file there lifts that.
"""

import contextlib
import importlib.machinery
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

VARIABLE = "HOTLAP_QUARANTINE"
"""It passes the folders, and the files that the user has named, on to a new process."""

_folders, _named = ([*map(Path, x)] for x in json.loads(os.environ.get(VARIABLE, "[[], []]")))
_calls, _lock = int(bool(_folders)), threading.Lock()


class Quarantined(ModuleNotFoundError):
    """A library that only tries a module goes on as if there were none."""


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Folders stay in quarantine until the last call that is under way has ended."""
    global _calls
    with _lock:
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _folders.clear()
                _named.clear()
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not _Finder]


def add(folder: Path) -> None:
    folder = folder.resolve()
    if _calls and folder not in _folders and not any(p.is_relative_to(folder) for p in _named):
        _folders.append(folder)
        _install()


def allow(file: Path) -> None:
    """The user has named this code, and so trusts any folder that it is in."""
    if _calls:
        _named.append(file := file.resolve())
        _folders[:] = [folder for folder in _folders if not file.is_relative_to(folder)]


def holds(path: str | Path) -> bool:
    """By where it really is, however it is spelt. Python's own installation is never held."""
    if not _folders:
        return False
    real, prefix = Path(os.path.realpath(path)), Path(sys.prefix).resolve()
    places = itertools.takewhile(lambda place: place != prefix, (real, *real.parents))
    there = [place for place in places if os.path.exists(place)]  # noqa: PTH110
    return any(p.samefile(folder) for folder in _folders if folder.exists() for p in there)


def variables() -> dict[str, str]:
    """For a new process, which reads its search path before any guard is in place."""
    paths = (os.path.abspath(path) for path in sys.path)  # noqa: PTH100
    return {
        "PYTHONPATH": os.pathsep.join(path for path in paths if not holds(path)),
        VARIABLE: json.dumps([_folders, _named], default=str),
    }


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        find = importlib.machinery.PathFinder.find_spec
        found = find(name, path, target)
        if found and found.origin and holds(found.origin):
            found = find(name, [entry for entry in path or sys.path if not holds(entry)], target)
            if not found or (found.origin and holds(found.origin)):
                raise Quarantined(f"{name} is inside a run folder", name=name)
        return found


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder)


if _folders:
    _install()
