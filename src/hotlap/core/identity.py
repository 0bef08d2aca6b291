"""A name for a program of Hotlap's own, by which a later process finds it without tracing.

Tracing is most of a second start. But a user's code may read anything, so only its trace can name
a program that has any: an algorithm, a network, an environment, or a patch to one of our functions.
"""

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
_TRACED = tuple(f"hotlap.{x}" for x in ("algos", "compute", "nets", "replay", "roles", "spaces"))

# Read as the modules are, since the files may be edited while this process runs.
_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE = hashlib.sha256(b"\0".join(map(Path.read_bytes, _FILES))).digest()


def digest(*parts: Any) -> str | None:
    """Of these objects and Hotlap's source. None if any other code may take part."""
    if not _FILES or not all(map(_is_known, _functions())):
        return None
    try:
        _Describer(described := io.BytesIO()).dump((parts, sys.version, _SOURCE))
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


def _functions() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if name.startswith(_TRACED):
            classes = (x for x in vars(module).values() if isinstance(x, type))
            for owner in [module, *(x for x in classes if x.__module__ == name)]:
                yield from (x for x in vars(owner).values() if type(x) is FunctionType)
