"""Fields and actions as plain data. msgspec checks each value against its annotation."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from hotlap.spaces import fields
from hotlap.spaces.action_parts import Part
from hotlap.spaces.actions import children
from hotlap.spaces.entities import Entities

_FIELDS = fields.Numbers, fields.Flags, fields.Categories, fields.Grid, fields.Image, Entities


def dump(record: Any) -> dict[str, Any]:
    """A dataclass without its default values, or the tree of an action's parts, as plain data."""
    if own := children(record):
        keys = list(own) if isinstance(record, dict) else []
        return {"keys": keys, "parts": list(map(dump, own.values()))}
    names = [f.name for f in dataclasses.fields(record) if getattr(record, f.name) != f.default]
    data = {name: getattr(record, name) for name in ["kind"] * hasattr(record, "kind") + names}
    return data | {"parts": list(map(dump, data["parts"]))} if "parts" in data else data


def load_field(data: Mapping[str, Any]) -> Any:
    field: Any = msgspec.convert({**data, "parts": ()}, {x.kind: x for x in _FIELDS}[data["kind"]])
    if "parts" in data:
        field = dataclasses.replace(field, parts=tuple(map(load_field, data["parts"])))
    if data.keys() - {"kind", *vars(field)} or not _is_consistent(field):
        raise ValueError("observations that no environment has")
    return field


def load_tree(data: Mapping[str, Any]) -> Any:
    tree: Any
    if "parts" in data:
        parts, keys = tuple(map(load_tree, data["parts"])), data["keys"]
        tree = dict(zip(msgspec.convert(keys, fields.Path), parts, strict=True)) if keys else parts
    else:
        limits = tuple[int, ...] if data["discrete"] else tuple[float, ...]
        low, high = (msgspec.convert(data[name], limits) for name in ("low", "high"))
        tree = dataclasses.replace(msgspec.convert(data, Part), low=low, high=high)
    if not (children(tree) or (tree and _is_consistent(tree))):
        raise ValueError("actions that no environment has")
    return tree


def _is_consistent(x: Any) -> bool:
    """Whether its values agree with one another, which no annotation can say."""
    match x:
        case Part():
            is_ordered = all(low <= high for low, high in zip(x.low, x.high, strict=True))
            is_shaped = math.prod(x.shape) == len(x.low) and min(x.shape, default=1) >= x.discrete
            return is_ordered and is_shaped and np.dtype(x.dtype).name == x.dtype
        case Entities():
            return x.dtype == "float32" and x.shape[1:] == (x.columns[-1].stop,)
        case fields.Categories():
            return x.dtype == "int32" and len(x.choices) == len(x.start) == math.prod(x.shape)
        case fields.Image() if min(fields.sides(x.shape, x.layout)) < fields.MIN_IMAGE_SIDE:
            return False
        case fields.Planes() if len(x.layout) != len(x.shape) or x.limits[0] >= x.limits[1]:
            return False
    return x.dtype != "int32"
