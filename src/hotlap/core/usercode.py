"""Users' code, named as `FILE.py:name` or `package.module:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from hotlap.core import paths
from hotlap.core.errors import FAILURES, UsageError, described, suggest

_FILE_PREFIX = "hotlap_user_"
_LIBRARIES = {"hotlap", "gymnasium", "ale_py", "minigrid", "pettingzoo", "mpe2"}
_LIBRARIES |= {"gymnax", "brax", "pgx"}


def split(reference: str) -> tuple[str, str]:
    """Split into the file or module, and the name. A Windows path has a colon of its own."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise UsageError(
            f"{reference!r} does not name any code. Write FILE.py:name or package.module:name."
        )
    return place, name


def load(reference: str) -> Any:
    place, name = split(reference)
    module = import_place(place)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value)]
        hint = suggest(name, names, otherwise="Check the name after the colon.")
        raise UsageError(f"{place} has no {name!r}. {hint}") from None


def import_place(place: str) -> ModuleType:
    """Import a file or a module. The working directory is searched last."""
    try:
        if place.endswith(".py"):
            return _import_file(paths.anchored(place).resolve())
        if not (is_library(place) or _installed(place)):
            _search_also(paths.base())
        return importlib.import_module(place)
    except UsageError:
        raise
    except ModuleNotFoundError as error:
        remedy = "Install it, or run from the folder that holds it."
        if error.name and "-" in error.name:
            remedy = f"Give the name that is imported, such as {error.name.replace('-', '_')}."
        raise UsageError(
            f"Cannot import {place}: there is no module {error.name!r}. {remedy}"
        ) from None
    except FAILURES as error:
        raise UsageError(f"Importing {place} failed: {described(error)}") from error


def name_of(code: Any) -> str:
    """The reference by which a run folder records a class or a function."""
    if isinstance(code, str):
        place, name = split(code)
        return f"{paths.anchored(place).resolve()}:{name}" if place.endswith(".py") else code
    if not hasattr(code, "__qualname__"):
        code = type(code)
    place = code.__module__
    # On another machine, a class that came from a file has no module.
    if place.startswith(_FILE_PREFIX) and place in sys.modules:
        place = str(sys.modules[place].__file__)
    return f"{place}:{code.__qualname__}"


def is_importable(module: str) -> bool:
    """Whether another process would find the same module under this name."""
    return module != "__main__" and not module.startswith(_FILE_PREFIX)


def is_library(place: str) -> bool:
    """Whether it is a library that Hotlap knows, never looked for in the working directory."""
    return place.partition(".")[0] in _LIBRARIES and not place.endswith(".py")


def locate(place: str) -> list[str]:
    """Where `import_place` would find a file, or a module's package. Nothing is imported."""
    if place.endswith(".py"):
        return [os.path.realpath(paths.anchored(place))]
    spec = _installed(place) or PathFinder.find_spec(place.partition(".")[0], [str(paths.base())])
    found = (spec.submodule_search_locations or [str(spec.origin)]) if spec else []
    return sorted(set(map(os.path.realpath, found)))


def search_path() -> dict[str, str]:
    """The PYTHONPATH with which a subprocess finds the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _installed(module: str) -> ModuleSpec | None:
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(module.partition(".")[0])
    return None


def _search_also(folder: Path) -> None:
    if folder.is_absolute() and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    # A unique module name keeps a file called random.py or env.py from shadowing another module.
    name = _FILE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    for known in (name, path.stem, "__main__"):
        file = getattr(sys.modules.get(known), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[known]
    _search_also(path.parent)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)
    return module
