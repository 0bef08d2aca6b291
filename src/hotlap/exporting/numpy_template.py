"""A policy exported by Hotlap. It needs only NumPy.

Call `reset()` as an episode begins, and then `act(observation)` or `act(observation, mask)`.
"""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

# These are filled in at the end of the file.
_FIELDS: list[dict[str, Any]]
_ACTION: Any
"""Nested as an action is. A leaf is the part's number of mask entries, or its empty array."""
_MASK: dict[str, Any]
_STATE_SIZE: int
_OUTPUTS: list[str]
"""The names of the outputs after the action."""
_forward: Callable[..., list[Any]]

_state = None


def reset() -> None:
    """Clear the recurrent state."""
    global _state
    _state = None


def act(observation: Any, mask: Any = None) -> Any:
    """The best action for one of the environment's observations."""
    global _state
    outputs = step(observation, mask, _state)
    _state = outputs.get("next_state")
    return outputs["action"]


def step(observation: Any, mask: Any = None, state: Any = None) -> dict[str, Any]:
    """Every output by name. The caller keeps `next_state`, and gives it as the next `state`."""
    inputs = [x for field in _FIELDS for x in _read(field, observation)]
    if _MASK:
        inputs.append(_legal(mask, observation, inputs))
    if _STATE_SIZE:
        state = np.zeros(_STATE_SIZE) if state is None else state
        inputs.append(_array(state, (_STATE_SIZE,), "float32", "state"))
    with np.errstate(all="ignore"):
        outputs = iter(_forward(*inputs))
    return {"action": _action(_ACTION, outputs), **{name: next(outputs)[()] for name in _OUTPUTS}}


def _follow(path: Any, value: Any) -> Any:
    """The part of `value` at `path`, or None if that is in an unchosen option of a OneOf."""
    for key in path:
        if isinstance(value, tuple | list) and str(key).startswith("one_of_"):
            if key != f"one_of_{int(value[0])}":
                return None
            key = 1
        value = value[key]
    return value


def _array(value: Any, shape: Any, dtype: str, name: str) -> np.ndarray:
    given = np.asarray(value)
    if given.shape != shape and not given.size == math.prod(shape) == 1:
        raise ValueError(f"The {name} has shape {given.shape}, but {shape} is expected.")
    array = np.asarray(given.reshape(shape), dtype, "C")
    if not (np.isfinite(array) if dtype == "float32" else array == given).all():
        raise ValueError(f"The {name} holds values that are not finite, or not {dtype}.")
    return array


def _read(field: dict[str, Any], observation: Any) -> Iterator[np.ndarray]:
    name, value = field["name"], _follow(field["path"], observation)
    if "parts" not in field:
        is_unchosen = value is None and "one_of_" in name
        value = field["blank"] if is_unchosen else value
        yield _array(value, field["shape"], field["dtype"], name)
        return
    is_stacked = isinstance(value, Mapping) or getattr(value, "dtype", "O") != "O"
    is_stacked |= field["stacks_tuples"] and isinstance(value, tuple) and bool(value)
    for path, (room, *shape), dtype in field["parts"]:
        rows = _follow(path, value) if is_stacked else [_follow(path, one) for one in value]
        if (count := len(rows)) > room:
            raise ValueError(f"The {name} has {count} entities. Export with a larger max_entities.")
        table = np.zeros((room, *shape), dtype)
        if count:
            table[:count] = _array(rows, (count, *shape), dtype, name)
        yield table
    yield np.array(count, np.int64)


def _legal(mask: Any, observation: Any, inputs: list[np.ndarray]) -> np.ndarray:
    if mask is None and _MASK["key"] is not None:
        mask = observation[_MASK["key"]]
    if mask is None and _MASK["required"]:
        raise ValueError("This policy was trained with action masks, and needs one to act.")
    flat, parts = _flat(mask, _ACTION), []
    for component, room in enumerate(_MASK["choices"]):
        size = used = room
        if component == _MASK["pick"]:  # It may have an entry for each entity, and no more.
            size += len(flat) - sum(_MASK["choices"][component:])
            used = int(inputs[_MASK["length"]])
        own, flat = flat[:size], flat[size:]
        if min(size, len(own)) < used or (component == len(_MASK["choices"]) - 1 and len(flat)):
            raise ValueError(f"The mask does not fit actions of {_MASK['choices']} choices.")
        if used and not own[:used].any():
            raise ValueError("The mask allows no action.")
        parts += [own[:room], np.zeros(max(room - size, 0), bool)]
    return np.concatenate(parts).view(np.uint8)


def _flat(mask: Any, tree: Any) -> np.ndarray:
    """A mask's entries, end to end. A part that it leaves out is not masked."""
    own, given = _children(tree), _children(mask)
    if mask is None and not own:
        return np.ones(tree if isinstance(tree, int) else 0, bool)
    by_key = isinstance(mask, Mapping) or any(x is None or _is_deep(x) for x in given.values())
    if own and (mask is None or by_key):
        if unknown := given.keys() - own:
            raise ValueError(f"The mask has {unknown}, which the action does not.")
        return np.concatenate([_flat(given.get(key), part) for key, part in own.items()])
    return np.concatenate([np.ravel(x) for x in given.values() or [mask]]).astype(bool)


def _is_deep(mask: Any) -> bool:
    return isinstance(mask, Mapping) or not all(map(np.isscalar, _children(mask).values()))


def _children(tree: Any) -> dict[Any, Any]:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    return dict(tree) if isinstance(tree, Mapping) else {}


def _action(tree: Any, outputs: Iterator[np.ndarray]) -> Any:
    if isinstance(tree, int):
        return next(outputs)[() if tree else ...]
    if isinstance(tree, np.ndarray):
        return tree
    parts = {key: _action(part, outputs) for key, part in _children(tree).items()}
    if "one_of_0" in parts:
        return parts[0], parts[f"one_of_{parts[0]}"]
    return parts if isinstance(tree, dict) else tuple(parts.values())


def _weights(data: str, shape: Any, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)


def _view(buffer: np.ndarray, shape: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, buffer.dtype, buffer, offset, strides)
