"""Observations of any space, as a tuple of batched arrays: one for each leaf of the space."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.spaces.entities import Entities
from hotlap.spaces.fields import LARGEST, Field, Numbers, is_option, labelled
from hotlap.spaces.reading import USUAL, SpaceOptions, fields_of

Observation = tuple[np.ndarray, ...]


@dataclasses.dataclass(frozen=True)
class Observations:
    """How the observations of one space are stored."""

    fields: tuple[Field, ...]

    @classmethod
    def of(
        cls, space: spaces.Space, stacked: bool = False, reading: SpaceOptions = USUAL
    ) -> "Observations":
        return cls(fields_of(space, stacked, reading))

    @functools.cached_property
    def lists(self) -> dict[int, Entities]:
        """The lists of entities, by their index in an observation."""
        return {i: field for i, field in enumerate(self.fields) if isinstance(field, Entities)}

    @property
    def has_critic_only(self) -> bool:
        return any(field.critic_only for field in self.fields)

    @functools.cached_property
    def has_one_of(self) -> bool:
        """A batch of observations with a OneOf cannot be stored leaf by leaf."""
        return any(is_option(key) for field in self.fields for key in field.path)

    @functools.cached_property
    def _short_vector(self) -> tuple[int, ...] | None:
        """The shape, if the observation is one short float vector, which needs no converting."""
        field = self.fields[0]
        is_plain = isinstance(field, Numbers) and not field.path and field.dtype == "float32"
        is_plain &= len(self.fields) == 1
        return field.shape if is_plain and len(field.shape) == 1 and field.shape[0] < 64 else None

    def zeros(self, *batch: int) -> Observation:
        return tuple([np.zeros(batch + field.stored_shape, field.dtype) for field in self.fields])

    def write(self, batch: Observation, row: int, seen: Any) -> bool:
        """Copy one observation into a row of a batch. Returns True if it is known to be finite."""
        if type(seen) is np.ndarray and seen.shape == self._short_vector and seen.dtype.kind == "f":
            batch[0][row] = seen
            return math.hypot(*seen.tolist()) < LARGEST
        for field, array in zip(self.fields, batch, strict=True):
            array[row] = field.convert(field.pick(seen))
        return False

    def stack(self, observations: Sequence[Any]) -> Observation:
        """Copy a sequence of single observations."""
        batch = self.zeros(len(observations))
        for row, observation in enumerate(observations):
            self.write(batch, row, observation)
        return batch

    def write_batch(self, batch: Observation, rows: Any, seen: Any) -> Observation:
        """Copy observations that are batched leaf by leaf, as a vector environment's are."""
        size = len(batch[0] if isinstance(rows, slice) else rows)
        for field, array in zip(self.fields, batch, strict=True):
            array[rows] = field.convert(field.pick(seen), (size,))
        return batch

    def copy(self, observations: Any, size: int) -> Observation:
        return self.write_batch(self.zeros(size), slice(None), observations)

    def first_non_finite(self, batch: Observation) -> tuple[int, str] | None:
        """The row and a description of the first NaN or infinity, if there is one."""
        for field, array in zip(self.fields, batch, strict=True):
            # On a small array this takes a fifth of the time of all().
            if field.dtype == "float32" and 0 in np.isfinite(array).tobytes():
                row, *index = np.argwhere(~np.isfinite(array))[0].tolist()
                return row, f"{field.name}{index or ''} is {array[(row, *index)]}"
        return None

    def __str__(self) -> str:
        return "; ".join(
            labelled(x.path, x) + " (critic only)" * x.critic_only for x in self.fields
        )
