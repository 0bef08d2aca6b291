"""Action masks in any convention, as one flat boolean vector with an entry for each choice."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from hotlap.core.errors import UsageError, suggest
from hotlap.spaces.actions import Actions, children
from hotlap.spaces.fields import BadData, Path, consecutive, name_of

USUAL_KEYS = {
    "info": ("action_mask", "legal_action_mask"),
    "method": ("action_masks",),
    "observation": ("action_mask", "mask"),
}


@dataclasses.dataclass(frozen=True)
class MaskSource:
    """Where an environment keeps its mask. "argument" means that an `Agent` is passed it."""

    place: Literal["info", "method", "observation", "argument"]
    key: str

    def fetch(self, observation: Any, info: Mapping[str, Any], call: Callable[[str], Any]) -> Any:
        if self.place == "method":
            return call(self.key)
        mask = (info if self.place == "info" else observation).get(self.key)
        if mask is None:
            raise BadData(f"the action mask {self} is missing")
        return mask

    def __str__(self) -> str:
        if self.place == "argument":
            return "action mask"
        return f"{self.key}()" if self.place == "method" else f"{self.place}[{self.key!r}]"


ARGUMENT = MaskSource("argument", "auto")
"""Its key is the `mask` setting that looks in all the usual places."""


def find_mask(
    setting: str,
    actions: Actions,
    observation: Any,
    info: Mapping[str, Any],
    has_method: Callable[[str], bool],
) -> MaskSource | None:
    """Find the mask that the `mask` setting asks for, in the result of a first reset."""
    if setting == "none" or (setting == "auto" and not actions.choices):
        return None
    if not actions.choices:
        raise UsageError(f"mask={setting} needs discrete actions, but these are {actions}.")
    auto, observed = setting == "auto", observation if isinstance(observation, Mapping) else {}
    places: dict[Any, Callable[[str], bool]] = {
        "info": info.__contains__,
        "method": has_method,
        "observation": lambda key: key in observed and (not auto or _fits(observed[key], actions)),
    }
    for place, has in places.items():
        for key in filter(has, USUAL_KEYS[place] if auto else [setting]):
            return MaskSource(place, key)
    if auto:
        return None
    hint = suggest(setting, map(str, [*info, *observed]), otherwise="Use mask=auto or mask=none.")
    raise UsageError(
        f"mask={setting} is not a key of the info or the observation that reset() gives, "
        f"nor a method of the environment. {hint}"
    )


def of_attribute(attribute: Any) -> Any:
    """The mask from an attribute, which may be a method, a property or an array."""
    return attribute() if callable(attribute) else attribute


def given_as_argument(actions: Actions) -> MaskSource | None:
    """The mask source for a caller that may pass a mask with any call."""
    return ARGUMENT if actions.choices else None


def of_agent(key: str | None, had_argument: bool) -> MaskSource | None:
    """An `Agent`'s mask source: a `key` of its observations, an argument, or none so far."""
    return MaskSource("observation", key) if key else ARGUMENT if had_argument else None


def late_keys(setting: str, actions: Actions, found: MaskSource | None) -> tuple[str, ...]:
    """The keys of info under which a mask that first came after the reset would be ignored."""
    return USUAL_KEYS["info"] if found is None and actions.choices and setting == "auto" else ()


def refuse_late(keys: Sequence[str], info: Mapping[str, Any]) -> None:
    for key in keys:
        if key in info:
            raise BadData(
                f"info holds {key!r}, which the first reset() did not give. "
                "Return the mask from reset() too, or set mask=none"
            )


def read_mask(mask: Any, actions: Actions, listed: int = 0) -> np.ndarray:
    """A new flat mask, in which every component of the action has a legal choice.

    `listed` is the length of the list that the action picks from.
    """
    if not actions.choices:
        raise BadData("a mask is for discrete actions, but these are continuous")
    array = flatten(mask, actions, listed)
    flat = array.astype(bool)
    if array.dtype != bool and not (array == flat).all():
        raise BadData(f"the action mask must hold only 0 and 1, but it is {array}")
    if actions.picks and listed:
        flat[actions.picked_entries][listed:] = False
    elif actions.picks and not flat[actions.picked_entries].any():
        flat[actions.picked_entries.start] = True
    for component, entries in enumerate(actions.entries):
        if not flat[entries].any():
            part = f" in component {component}" if actions.size > 1 else ""
            raise BadData(f"the action mask allows no action{part}, but the state is not terminal")
    return flat


def nested(flat: np.ndarray, actions: Actions) -> Any:
    """A flat mask nested as an action is, with None for the continuous parts."""
    parts = (flat[own].copy() for own in consecutive(sum(x.choices) for x in actions.parts))
    return actions.nest(part if part.size else None for part in parts)


def flatten(mask: Any, actions: Actions, listed: int = 0, xp: Any = np) -> Any:
    """An entry for each choice, in the array library `xp`. Only the shapes are checked."""
    is_nested = type(mask) is not np.ndarray and _is_nest(mask)
    if is_nested and (isinstance(mask, Mapping) or actions.is_nested):
        array = xp.concatenate(list(_parts(mask, actions, listed, xp)))
    else:
        array = _concatenate(mask, xp)
        array = _with_padded_pick(array, actions, listed) if actions.picks else array
    if array.size != sum(actions.choices):
        raise BadData(
            f"the action mask has {array.size} entries, but the action space ({actions}) "
            f"needs {sum(actions.choices)}. To train without it, set mask=none"
        )
    return array


def _parts(mask: Any, actions: Actions, listed: int, xp: Any) -> Iterator[Any]:
    """A nested mask's flat array for each discrete part. A part that is left out is all legal."""
    discrete, component = [leaf for leaf in actions.leaves if leaf[1].choices], 0
    # A list of arrays for a Dict, or one for each discrete part of a Tuple.
    in_order = not isinstance(mask, Mapping) and len(mask) == len(discrete)
    if not (in_order and all(part is not None and not _is_nest(part) for part in mask)):
        mask = list(_in_order(mask, actions.tree, ()))
    for (path, leaf), own in zip(discrete, mask, strict=True):
        size = sum(leaf.choices)
        own = np.ones(size, bool) if own is None else _concatenate(own, xp)
        if (component,) == actions.picks[:1] and own.size >= listed:
            own = _resized(own, size)
        if own.size != size:
            raise BadData(f"the {name_of('action mask', path)} has {own.size} entries, not {size}")
        component += len(leaf.choices)
        yield own


def _is_nest(mask: Any) -> bool:
    has_parts = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    return has_parts or isinstance(mask, Mapping)


def _in_order(mask: Any, tree: Any, path: Path) -> Iterator[Any]:
    """The mask of each discrete part. A misspelt key is refused: its part would go unmasked."""
    given, own = children(mask), children(tree)
    if own and not (mask is None or isinstance(mask, Mapping | tuple | list)):
        raise BadData(f"the {name_of('action mask', path)} is not nested as the action is")
    for key in given.keys() - own if own or not path else ():
        raise BadData(f"the {name_of('action mask', (*path, key))} is no part of the action")
    if not own and tree.choices:
        yield mask
    for key, child in own.items():
        yield from _in_order(given.get(key), child, (*path, key))


def _with_padded_pick(array: np.ndarray, actions: Actions, listed: int) -> np.ndarray:
    """Pad a flat mask whose pick has an entry for each entity, not for each choice."""
    entries, count = actions.picked_entries, array.size - sum(actions.unpicked)
    if count != listed and count < max(listed, actions.offered if actions.unpicked else 0):
        return array
    before, own, after = np.split(array, [entries.start, entries.start + count])
    return np.concatenate([before, _resized(own, entries.stop - entries.start), after])


def _resized(part: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([part[:size], np.zeros(max(size - part.size, 0), part.dtype)])


def _concatenate(mask: Any, xp: Any) -> Any:
    # Gymnasium writes a MultiDiscrete mask as a tuple of arrays of different lengths.
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return xp.concatenate([_concatenate(part, xp) for part in mask])
    return xp.asarray(mask).ravel()


def _fits(mask: Any, actions: Actions) -> bool:
    try:
        return bool(np.isin(flatten(mask, actions), (0, 1)).all())
    except BadData:
        return False
