"""Splits nested state into JSON and named arrays for saving, and joins them again."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from hotlap.replay.ring import Ring

_ARRAY = "$array"

Count = Annotated[int, msgspec.Meta(ge=0)]
Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]

MALFORMED = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError
"""The exceptions that using malformed stored data may raise."""


def extract_arrays(
    node: Any, arrays: dict[str, Any], rings: dict[str, Ring] | None = None, path: str = ""
) -> Any:
    """`node` with each array moved to `arrays`, and its name left in its place.

    A ring buffer is moved to `rings`, if that is given, and is otherwise saved as an array.
    """
    if isinstance(node, Ring) and rings is not None:
        rings[path] = node
    elif isinstance(node, Ring):
        arrays[path] = node.rows[: node.added]
    elif isinstance(node, np.ndarray):
        arrays[path] = np.asarray(node, order="C")
    elif isinstance(node, Mapping):
        return {
            key: extract_arrays(part, arrays, rings, f"{path}/{key}") for key, part in node.items()
        }
    elif isinstance(node, list | tuple):
        return [extract_arrays(part, arrays, rings, f"{path}/{i}") for i, part in enumerate(node)]
    else:
        return node
    return {_ARRAY: path}


def insert_arrays(node: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        if _ARRAY in node:
            return arrays[node[_ARRAY]]
        return {key: insert_arrays(part, arrays) for key, part in node.items()}
    return [insert_arrays(part, arrays) for part in node] if isinstance(node, list) else node


def require_like(found: Any, example: Any) -> None:
    """Check that the entries of `found` have the types of the same entries of `example`.

    Lists of different lengths are checked against the example's first item. None is accepted for
    anything but a number. An integer is a count, and must not be negative.
    """
    if isinstance(example, Mapping) and isinstance(found, Mapping):
        for key in example.keys() & found.keys():
            require_like(found[key], example[key])
    elif isinstance(example, list | tuple) and isinstance(found, list | tuple):
        examples = example if len(example) == len(found) else example[:1] * len(found)
        for item, like in zip(found, examples, strict=False):
            require_like(item, like)
    elif isinstance(example, float) or type(example) is int:
        msgspec.convert(found, Finite if isinstance(example, float) else Count)
    elif not isinstance(example, Ring | None):
        msgspec.convert(found, type(example) | None)
