"""Action masks in any convention, as one flat boolean vector with an entry for each choice."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from hotlap.core.errors import UsageError, suggest
from hotlap.envs.actions import Actions
from hotlap.envs.observations import BadData

_INFO_KEYS = ("action_mask", "legal_action_mask")
_METHODS = ("action_masks",)
_OBSERVATION_KEYS = ("action_mask", "mask")


@dataclasses.dataclass(frozen=True)
class MaskSource:
    """Where an environment keeps its mask."""

    place: Literal["info", "method", "observation"]
    key: str

    def fetch(self, observation: Any, info: Mapping[str, Any], call: Callable[[str], Any]) -> Any:
        if self.place == "method":
            return call(self.key)
        mask = (info if self.place == "info" else observation).get(self.key)
        if mask is None:
            raise BadData(f"the action mask {self} is missing")
        return mask

    def __str__(self) -> str:
        return f"{self.key}()" if self.place == "method" else f"{self.place}[{self.key!r}]"


def find_mask(
    setting: str,
    actions: Actions,
    observation: Any,
    info: Mapping[str, Any],
    has_method: Callable[[str], bool],
) -> MaskSource | None:
    """Find the mask that the `mask` setting asks for, in the result of a first reset."""
    if setting == "none" or (setting == "auto" and not actions.discrete):
        return None
    if not actions.discrete:
        raise UsageError(f"mask={setting} needs discrete actions, but these are {actions}.")
    auto = setting == "auto"
    observed = observation if isinstance(observation, Mapping) else {}
    for key in _INFO_KEYS if auto else (setting,):
        if key in info:
            return MaskSource("info", key)
    for key in _METHODS if auto else (setting,):
        if has_method(key):
            return MaskSource("method", key)
    for key in _OBSERVATION_KEYS if auto else (setting,):
        if key in observed and (not auto or _fits(observed[key], actions)):
            return MaskSource("observation", key)
    if auto:
        return None
    hint = suggest(setting, map(str, [*info, *observed]), otherwise="Use mask=auto or mask=none.")
    raise UsageError(
        f"mask={setting} is not a key of the info or the observation that reset() gives, "
        f"nor a method of the environment. {hint}"
    )


def of_attribute(attribute: Any) -> Any:
    """A mask's method may as well be a property, or an array that is kept up to date."""
    return attribute() if callable(attribute) else attribute


def given_as_argument(actions: Actions) -> MaskSource | None:
    """For a caller that may pass a mask at any time."""
    return MaskSource("method", "mask") if actions.discrete else None


def late_keys(setting: str, actions: Actions, found: MaskSource | None) -> tuple[str, ...]:
    """The keys of info under which a mask, arriving after the first reset, would go unheeded."""
    return _INFO_KEYS if found is None and actions.discrete and setting == "auto" else ()


def refuse_late(keys: Sequence[str], info: Mapping[str, Any]) -> None:
    for key in keys:
        if key in info:
            raise BadData(
                f"info holds {key!r}, which the first reset() did not give. "
                "Return the mask from reset() too, or set mask=none"
            )


def read_mask(mask: Any, actions: Actions) -> np.ndarray:
    """A new flat mask, in which every component of the action has a legal choice."""
    if not actions.discrete:
        raise BadData("a mask is for discrete actions, but these are continuous")
    flat = _flatten(mask, actions)
    stop = 0
    for component, choices in enumerate(actions.choices):
        stop += choices
        if not flat[stop - choices : stop].any():
            part = f" in component {component}" if actions.size > 1 else ""
            raise BadData(f"the action mask allows no action{part}, but the state is not terminal")
    return flat


def _flatten(mask: Any, actions: Actions) -> np.ndarray:
    array = _concatenate(mask)
    if array.size != sum(actions.choices):
        raise BadData(
            f"the action mask has {array.size} entries, but the action space ({actions}) "
            f"needs {sum(actions.choices)}. To train without it, set mask=none"
        )
    flat = array.astype(bool)
    if array.dtype != bool and not (array == flat).all():
        raise BadData(f"the action mask must hold only 0 and 1, but it is {array}")
    return flat


def _concatenate(mask: Any) -> np.ndarray:
    # Gymnasium writes a MultiDiscrete mask as a tuple of arrays of different lengths.
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return np.concatenate([_concatenate(part) for part in mask])
    return np.ravel(mask)


def _fits(mask: Any, actions: Actions) -> bool:
    try:
        _flatten(mask, actions)
    except BadData:
        return False
    return True
