"""A name for a program of Hotlap's own, by which a later process finds it without tracing.

Tracing is most of a second start. But a user's code may read anything, so only its trace can name
a program that has any: an algorithm, a network, an environment, or a patch to one of our functions.
"""

import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

_LIBRARIES = {"hotlap", "jax", "jaxlib", "equinox", "numpy", "builtins", "collections"}
_LIBRARIES |= {"abc", "contextlib", "copyreg", "dataclasses", "functools", "reprlib", "typing"}
_LIBRARIES |= {"jaxtyping", "types"}
_FORMULAS = "hotlap.algos", "hotlap.nets"
_AROUND_THEM = tuple(f"hotlap.{x}" for x in ("compute", "envs.base", "replay", "roles", "spaces"))
"""The rest of the traced code. Here only functions are checked for patches."""

# Read as the modules are, since the files may be edited while this process runs.
_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE = hashlib.sha256(b"\0".join(map(Path.read_bytes, _FILES))).digest()


def digest(*parts: Any) -> str | None:
    """A hash of these objects and Hotlap's source, or None if any other code may be traced."""
    if not _FILES or (formulas := _formulas()) is None:
        return None
    members = (x for each in _namespaces(_FORMULAS + _AROUND_THEM) for x in each.values())
    if not all(_is_known(x) for x in members if type(x) is FunctionType):
        return None
    try:
        _Describer(described := io.BytesIO()).dump((parts, formulas, sys.version, _SOURCE))
    except Exception:  # What cannot be pickled, such as a closure, fails in many ways.
        return None
    return hashlib.sha256(described.getvalue()).hexdigest()


class _Describer(pickle.Pickler):
    """Its bytes are only hashed. With no memo, they do not depend on which objects are shared."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, x: Any) -> Any:
        if not _is_known(x):
            raise pickle.PicklingError
        return NotImplemented


def _is_known(x: Any) -> bool:
    own = x if isinstance(x, type) else type(x)
    module = x.__globals__.get("__name__", "") if type(x) is FunctionType else own.__module__
    return module.partition(".")[0] in _LIBRARIES


def _namespaces(packages: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """The globals of these packages' modules, and the attributes of their classes."""
    for name in sorted(name for name in list(sys.modules) if name.startswith(packages)):
        yield (members := dict(vars(sys.modules[name])))
        classes = (x for x in members.values() if isinstance(x, type) and x.__module__ == name)
        yield from (dict(vars(x)) for x in classes)


def _formulas() -> list[Any] | None:
    """Their constants and their functions' names, as patched. None if a patch has unknown code."""
    found: list[Any] = []
    for members in _namespaces(_FORMULAS):
        for key, member in members.items():
            if key.startswith("__") and key != "__call__":
                continue
            for x in map(_unwrapped, member.values() if type(member) is dict else [member]):
                if callable(x) and not _is_known(x):
                    return None
                is_constant = isinstance(x, (int, float, tuple))
                found.append(x if is_constant else getattr(x, "__name__", None))
    return found


def _unwrapped(x: Any) -> Any:
    """The function inside a property, a partial, or a decorator of a known library."""
    if isinstance(x, property):
        return _unwrapped(x.fget)
    if isinstance(x, functools.partial):
        return _unwrapped(x.func)
    return _unwrapped(x.__wrapped__) if hasattr(x, "__wrapped__") and _is_known(x) else x
