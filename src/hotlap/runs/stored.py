"""State made of dicts, lists, JSON's values, NumPy arrays and rings, as JSON and named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.replay.ring import Ring

_ARRAY = "$array"


def take_out(node: Any, arrays: dict[str, Any], rings: dict[str, Ring] | None = None) -> Any:
    """`node` with each array moved to `arrays`, and its name left in its place.

    A ring is moved to `rings`, or else is an array like any other.
    """

    def walk(node: Any, path: str) -> Any:
        if isinstance(node, Ring) and rings is not None:
            rings[path] = node
        elif isinstance(node, Ring):
            arrays[path] = node.rows[: node.added]
        elif isinstance(node, np.ndarray):
            arrays[path] = np.asarray(node, order="C")
        elif isinstance(node, Mapping):
            return {key: walk(part, f"{path}/{key}") for key, part in node.items()}
        elif isinstance(node, list | tuple):
            return [walk(part, f"{path}/{index}") for index, part in enumerate(node)]
        else:
            return node
        return {_ARRAY: path}

    return walk(node, "")


def put_back(node: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(node, dict):
        if _ARRAY in node:
            return arrays[node[_ARRAY]]
        return {key: put_back(part, arrays) for key, part in node.items()}
    return [put_back(part, arrays) for part in node] if isinstance(node, list) else node
