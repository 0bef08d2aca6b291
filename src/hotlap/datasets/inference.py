"""Infers spaces from logged arrays, if no environment declares them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.datasets.archive import blocks
from hotlap.datasets.logged import MASKS
from hotlap.spaces.masks import USUAL_KEYS

_MOST_CHOICES, _MOST_FLOATS_AS_CHOICES = 4096, 64
_PLACES_OF_MASKS = MASKS, *(f"observations.{key}" for key in USUAL_KEYS["observation"])
_NAME_IT = "Or name an environment, which needs only observation_space and action_space."


def spaces_of(arrays: Mapping[str, Any]) -> tuple[spaces.Space, spaces.Space]:
    """The observation space and the action space. Text is left out."""
    found = {}
    for name, array in arrays.items():
        root = name.partition(".")[0]
        if name.count(".") > 1 and name.endswith((".length", ".length_")):
            raise UsageError(f"{name} may be a list's length. If not, rename it. {_NAME_IT}")
        if root == "actions":
            masks = (name.replace(root, x, 1) for x in _PLACES_OF_MASKS)
            found[name] = _action(
                name, array, next((arrays[x] for x in masks if x in arrays), None)
            )
        elif root == "observations" and array.dtype.kind not in "US":
            found[name] = _observation(name, array, arrays.get(f"next_{name}", array))
    tree = nested(found)
    if "observations" not in tree:
        raise UsageError("The observations are text. Save them as numbers.")
    return _space(tree["observations"]), _space(tree["actions"])


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted names into nested dicts."""
    tree: dict[str, Any] = {}
    for name, value in values.items():
        node, (*branch, last) = tree, name.split(".")
        if clash := next((other for other in values if other.startswith(f"{name}.")), None):
            raise UsageError(f"There is an array {name}, and also {clash}. Keep one.")
        for key in branch:
            node = node.setdefault(key, {})
        node[last] = value
    return tree


def _space(tree: Any) -> spaces.Space:
    if not isinstance(tree, dict):
        return tree
    if tree.keys() == set(places := list(map(str, range(len(tree))))):
        return spaces.Tuple([_space(tree[place]) for place in places])
    return spaces.Dict({key: _space(part) for key, part in tree.items()})


def _observation(name: str, array: Any, after: Any) -> spaces.Space:
    """An observation that is one integer is a discrete state. Other integers are quantities."""
    shape, is_whole = array.shape[1:], array.dtype.kind in "iub"
    if name == "observations" and is_whole and not shape:
        # A state that ends episodes, such as a goal, is only among the next observations.
        limits = np.hstack([*_extremes(name, array)[:2], *_extremes(f"next_{name}", after)[:2]])
        if (count := int(limits.max()) - (start := min(int(limits.min()), 0)) + 1) <= _MOST_CHOICES:
            return spaces.Discrete(count, start=start)
    if array.dtype == bool:
        return spaces.Box(0, 1, shape or (1,), np.int8)
    if len(shape) > 1:  # An image or a grid is scaled by its limits.
        low, high, _ = _extremes(name, array)
        for least, most in (0, 1), (-1, 1), (0, 255), *[(-128, 127)] * is_whole:
            if least <= low.min() and high.max() <= most:
                dtype: Any = (np.int8 if least else np.uint8) if is_whole else np.float32
                return spaces.Box(least, most, shape, dtype)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, shape or (1,), np.uint8)
    return spaces.Box(-np.inf, np.inf, shape or (1,))


def _action(name: str, array: Any, masks: Any) -> spaces.Space:
    """Integer actions are discrete, and so is one column of floats with a few whole values."""
    (low, high, is_whole), shape = _extremes(name, array), array.shape[1:]
    start, is_one = np.minimum(low, 0), len(low) == 1
    counts = high - start + 1
    are_few = is_one and counts[0] <= _MOST_FLOATS_AS_CHOICES
    if is_whole and not is_one and (low >= 0).all() and _is_one_hot(array):
        raise UsageError(f"{name} seems one-hot. Save its argmax(1). {_NAME_IT}")
    if array.dtype.kind == "f" and not (is_whole and (are_few or masks is not None)):
        low, high = (x.astype(np.float32).reshape(shape or 1) for x in (low, high))
        return spaces.Box(low, high)
    if counts.max() > _MOST_CHOICES:
        raise UsageError(
            f"{name} has integers from {low.min():,.0f} to {high.max():,.0f}, which are too many "
            f"for choices. If they are amounts, save them as floats. {_NAME_IT}"
        )
    if masks is not None and is_one:
        counts[0] = math.prod(masks.shape[1:])
    elif masks is not None and counts.sum() != (entries := math.prod(masks.shape[1:])):
        raise UsageError(
            f"The masks have {entries} entries, but {name} shows {counts.sum():.0f} choices. "
            f"Save each component as actions.KEY, with action_masks.KEY. {_NAME_IT}"
        )
    if is_one:
        return spaces.Discrete(int(counts[0]), start=int(start[0]))
    return spaces.MultiDiscrete(counts.reshape(shape), start=start.reshape(shape))


def _extremes(name: str, array: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each column's least and greatest finite number, and whether all of those are whole."""
    width, is_whole = math.prod(array.shape[1:]), True
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    for rows in blocks(array, len(array) if array.shape else 0):
        if (block := array[rows]).dtype.kind not in "fiub":
            raise UsageError(f"{name} holds {block.flat[0]!r}. Save it as numbers.")
        if (block := block.reshape(len(block), width)).dtype.kind == "f":
            block = np.where(np.isfinite(block), block, np.nan)
            is_whole = is_whole and not (block % 1 > 0).any()
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
    if not (width and (low <= high).all()):
        raise UsageError(f"{name} has a column with no finite number.")
    return low, high, is_whole


def _is_one_hot(array: Any) -> bool:
    sums = (
        array[rows].reshape(rows.stop - rows.start, -1).sum(1) for rows in blocks(array, len(array))
    )
    return all((each == 1).all() for each in sums)
