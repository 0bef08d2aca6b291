"""Converts the observations and masks that a user gives a policy to its networks' inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.spaces.fields import BadData, Field
from hotlap.spaces.observations import Observation, Observations
from hotlap.spaces.spec import Spec


def read(
    spec: Spec, observations: Any, masks: Any, for_value: bool = False, wrappers: Sequence[str] = ()
) -> tuple[Any, ...]:
    """From `act_batch`'s arguments: a spec whose lists are long enough, a batch, and its masks."""
    try:
        spec = _with_room(spec, observations)
        batch = _batch(spec.observations, observations, for_value)
    except BadData as error:
        one = observations[0] if isinstance(observations, list) and observations else None
        is_reset = isinstance(one, tuple) and len(one) == 2 and isinstance(one[1], dict)
        hint = " Is that all that reset() returns? Give only its first part." * is_reset
        if wrappers:
            hint += f" It was trained through {', '.join(wrappers)}: wrap the environment likewise."
        if (size := spec.reading.frame_stack) > 1:
            hint += (
                f" With frame_stack={size} it needs the last {size} observations, oldest first, "
                "as env = policy.stack_frames(env) gives them."
            )
        raise UsageError(f"The {error}. The policy reads {spec.observations}.{hint}") from None
    if masks is None and spec.mask and spec.mask.place == "observation":
        masks = _observed_masks(observations, spec.mask.key, len(batch[0]))
        # A terminal state's mask may allow nothing, and it still has a value.
        masks = None if for_value and masks and not _allows_any(masks[0]) else masks
    if masks is None and spec.mask and not for_value:
        raise UsageError(
            "This policy was trained with action masks, and needs one to act. "
            f"Pass mask= with the environment's {spec.mask}."
        )
    return spec, batch, None if masks is None else _legal(spec, batch, masks)


def read_seats(spec: Spec, seats: Any, playing: np.ndarray) -> tuple[Any, ...]:
    """`read` for a game's raw observations. Seats that are not `playing` copy one that is."""
    natives = seats.native_observations()
    rows = np.where(playing, np.arange(seats.size), playing.argmax())
    given = None if seats.mask is None else list(seats.mask[rows])
    return read(spec, [natives[row] for row in rows], given)


def _with_room(spec: Spec, observations: Any) -> Spec:
    """With `max_entities=auto`, grow a list's capacity to the next power of two that holds it."""
    rooms = {}
    for place, field in () if spec.reading.max_entities else spec.observations.lists.items():
        if not _is_left_out(field, observations):
            is_batched = not isinstance(observations, list)
            lists = field.pick(observations) if is_batched else map(field.pick, observations)
            if (longest := max(map(field.length, lists), default=0)) > field.room:
                rooms[place] = 1 << (longest - 1).bit_length()
    return spec.with_room(rooms) if rooms else spec


def _is_left_out(field: Field, observations: Any) -> bool:
    try:
        if field.critic_only:
            field.pick(observations[0] if isinstance(observations, list) else observations)
    except BadData:
        return True
    return False


def _batch(layout: Observations, observations: Any, for_value: bool) -> Observation:
    """The observations as a batch. Keys that are `critic_only` are required only `for_value`."""
    given = layout
    if layout.has_critic_only and not for_value:
        given = Observations(tuple(f for f in layout.fields if not _is_left_out(f, observations)))
    if isinstance(observations, list):
        batch = given.stack(observations)
    elif given.has_one_of:
        raise BadData("observations with a OneOf must be given as a list")
    else:
        first = given.fields[0]
        batch = given.copy(observations, first.batch_size(first.pick(observations)))
    if fault := given.first_non_finite(batch):
        raise BadData(fault[1])
    if given is layout:
        return batch
    found = dict(zip(given.fields, batch, strict=True))
    return tuple(map(found.get, layout.fields, layout.zeros(len(batch[0]))))


def _observed_masks(observations: Any, key: str, size: int) -> list[Any] | None:
    if isinstance(observations, list):
        return [one[key] for one in observations] if all(key in x for x in observations) else None
    return [_row(observations[key], row) for row in range(size)] if key in observations else None


def _row(masks: Any, row: int) -> Any:
    if isinstance(masks, Mapping):
        return {key: _row(part, row) for key, part in masks.items()}
    is_nested = isinstance(masks, tuple) and all(np.ndim(part) > 1 for part in masks)
    return tuple(part[row] for part in masks) if is_nested else masks[row]


def _allows_any(mask: Any) -> bool:
    parts = mask.values() if isinstance(mask, Mapping) else mask
    is_nested = isinstance(mask, Mapping | tuple) and not all(map(np.isscalar, parts))
    return all(map(_allows_any, parts)) if is_nested else bool(np.any(mask))


def _legal(spec: Spec, batch: Observation, masks: Any) -> np.ndarray:
    size = len(batch[0])
    if isinstance(masks, Mapping):
        masks = [_row(masks, row) for row in range(size)]
    if len(masks) != size:
        raise UsageError(f"There are {len(masks)} masks for {size} observations.")
    legal = np.zeros((size, sum(spec.actions.choices)), bool)
    for row, mask in enumerate(masks):
        try:
            legal[row] = spec.read_mask(mask, batch, row)
        except BadData as error:
            raise UsageError(f"For observation {row}, {error}.") from None
    return legal
