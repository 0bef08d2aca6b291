"""What a policy has to know about an environment, in a form that a run folder can store."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.envs.actions import Actions
from hotlap.envs.masks import MaskSource
from hotlap.envs.observations import Field, Observations


@dataclasses.dataclass(frozen=True)
class Spec:
    observations: Observations
    actions: Actions
    mask: MaskSource | None = None

    def __post_init__(self) -> None:
        fields, actions = self.observations.fields, self.actions
        counts = [n for f in fields for n in (*f.shape, *f.choices)] + list(actions.shape)
        if not all(type(count) is int and count > 0 for count in counts):
            raise UsageError("A space's shape and choices must be whole numbers above 0.")
        seen = sum(math.prod(field.shape) + sum(field.choices) for field in fields)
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
            "observations": [_given(field) for field in self.observations.fields],
            "actions": _given(self.actions),
        }
        return data | ({"mask": _given(self.mask)} if self.mask else {})

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Spec":
        return cls(
            Observations(tuple(Field(**_tuples(field)) for field in data["observations"])),
            Actions(**_tuples(data["actions"])),
            MaskSource(**data["mask"]) if "mask" in data else None,
        )


def _given(record: Any) -> dict[str, Any]:
    return {
        field.name: getattr(record, field.name)
        for field in dataclasses.fields(record)
        if getattr(record, field.name) != field.default
    }


def _tuples(data: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
