"""State made of dicts, lists, JSON's values and NumPy arrays, as JSON and named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.agents.arrays import Arrays

_ARRAY = "$array"


def take_out(node: Any, arrays: Arrays, path: str = "") -> Any:
    """`node` with each array moved to `arrays`, and its name left in its place."""
    if isinstance(node, np.ndarray):
        arrays[path] = np.asarray(node, order="C")
        return {_ARRAY: path}
    if isinstance(node, Mapping):
        return {key: take_out(part, arrays, f"{path}/{key}") for key, part in node.items()}
    if isinstance(node, list | tuple):
        return [take_out(part, arrays, f"{path}/{index}") for index, part in enumerate(node)]
    return node


def put_back(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, dict):
        if _ARRAY in node:
            return arrays[node[_ARRAY]]
        return {key: put_back(part, arrays) for key, part in node.items()}
    return [put_back(part, arrays) for part in node] if isinstance(node, list) else node
