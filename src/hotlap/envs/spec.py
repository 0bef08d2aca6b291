"""What a policy has to know about an environment, in a form that a run folder can store."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.envs.actions import Actions, Continuous, Discrete
from hotlap.envs.masks import MaskSource
from hotlap.envs.observations import REVISION, Categories, Image, Numbers, Observations

_FIELDS = {kind.kind: kind for kind in (Numbers, Categories, Image)}


@dataclasses.dataclass(frozen=True)
class Spec:
    observations: Observations
    actions: Actions
    mask: MaskSource | None = None
    revision: int = REVISION

    def __post_init__(self) -> None:
        fields, actions = self.observations.fields, self.actions
        counts = [n for f in fields for n in (*f.shape, *f.counts)] + list(actions.shape)
        if not all(type(count) is int and count > 0 for count in counts):
            raise UsageError("A space's shape and choices must be whole numbers above 0.")
        if self.revision not in range(1, REVISION + 1):
            raise UsageError(f"The spaces have revision {self.revision!r}. Upgrade Hotlap.")
        seen = sum(math.prod(field.shape) + sum(field.counts) for field in fields)
        limits.require(seen, limits.VALUES, "The values of one observation")
        chosen = max(math.prod(actions.shape), actions.width)
        limits.require(chosen, limits.VALUES, "The values of one action")

    @property
    def observation_bytes(self) -> int:
        return sum(array.nbytes for array in self.observations.zeros())

    def all_legal(self, *batch: int) -> np.ndarray | None:
        """Masks that allow everything, or None if the environment has no masks."""
        return None if self.mask is None else np.ones((*batch, sum(self.actions.choices)), bool)

    def require(self, other: "Spec", mine: str, theirs: str) -> None:
        """Refuse an environment in which a policy for this one would not mean the same."""
        for part in ("observations", "actions"):
            expected, found = getattr(self, part), getattr(other, part)
            if expected != found:
                show = repr if str(expected) == str(found) else str
                raise UsageError(
                    f"The {part} of {theirs} ({show(found)}) differ from those of {mine} "
                    f"({show(expected)}). Use the same environment and arguments."
                )

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = {
            "observations": [_given(field, "kind") for field in self.observations.fields],
            "actions": _given(self.actions, "discrete"),
            "revision": self.revision,
        }
        return data | ({"mask": _given(self.mask)} if self.mask else {})

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Spec":
        spec = cls(
            Observations(tuple(_rebuilt(field, "kind", _FIELDS) for field in data["observations"])),
            _rebuilt(data["actions"], "discrete", {True: Discrete, False: Continuous}),
            MaskSource(**data["mask"]) if "mask" in data else None,
            data.get("revision", 1),
        )
        parts: list[Any] = [*spec.observations.fields, spec.actions]
        if len(parts) == 1 or not all(part.is_sound() for part in parts):
            raise ValueError("spaces that no environment has")
        if spec.mask and not (spec.actions.choices and isinstance(spec.mask.key, str)):
            raise ValueError("a mask that no environment has")
        return spec


def _given(record: Any, *tags: str) -> dict[str, Any]:
    fields = [f.name for f in dataclasses.fields(record) if getattr(record, f.name) != f.default]
    return {name: getattr(record, name) for name in [*tags, *fields]}


def _rebuilt(data: Mapping[str, Any], tag: str, classes: Mapping[Any, Any]) -> Any:
    fields = {key: tuple(x) if isinstance(x, list) else x for key, x in data.items()}
    return classes[fields.pop(tag)](**fields)
