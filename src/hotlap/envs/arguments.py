"""The arguments that a user gives to an environment or a wrapper."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

from hotlap.core import values
from hotlap.core.errors import UsageError, suggest
from hotlap.core.values import Pair


def typed(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Text such as "3000" or "false" is read as the kind of value that its parameter has."""
    text = ",".join(map(str, value)) if isinstance(value, Pair) else value
    value = tuple(value) if isinstance(value, Pair) else value
    if not (isinstance(text, str) and parameter):
        return value
    is_annotated = parameter.annotation is not parameter.empty
    kind = parameter.annotation if is_annotated else type(parameter.default)
    for known in (bool, int, float):
        if kind in (known, known.__name__):
            with contextlib.suppress(ValueError):
                return values.convert(text, known)
    return value


def require_known(name: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in (key for key in given if key not in known):
        hint = suggest(key, known) if known else "It takes none."
        raise UsageError(f"{name} has no argument {key!r}. {hint}")


def own_containers(value: Any) -> Any:
    """Copy lists, dicts and sets, so that environments do not share them. Objects are shared."""
    if type(value) is dict:
        return {key: own_containers(item) for key, item in value.items()}
    return type(value)(map(own_containers, value)) if type(value) in (list, set, tuple) else value
