"""What a policy has to know about an environment, in a form that a run folder can store."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from gymnasium import spaces
from msgspec import Meta

from hotlap.core import limits
from hotlap.core.errors import UsageError, suggest
from hotlap.spaces import masks, schema
from hotlap.spaces.actions import Actions
from hotlap.spaces.fields import BadData, dotted
from hotlap.spaces.observations import Observation, Observations
from hotlap.spaces.reading import REVISION, USUAL, SpaceOptions


class Goals(NamedTuple):
    """The desired goal's index among the fields, and whether a goal can end an episode."""

    place: int
    can_terminate: bool


@dataclasses.dataclass(frozen=True)
class Spec:
    observations: Observations
    actions: Actions
    mask: masks.MaskSource | None = None
    reading: SpaceOptions = USUAL
    goals: Goals | None = dataclasses.field(default=None, compare=False)
    """Set for an open environment whose steps hindsight can relabel. It is not stored."""

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        reading: SpaceOptions,
        find_mask: Callable[[Actions], masks.MaskSource | None] = lambda _: None,
        stacked: bool = False,
    ) -> "Spec":
        def read(options: SpaceOptions) -> Spec:
            observations = Observations.of(observation_space, stacked, options)
            spec = cls(observations, Actions.of(action_space), None, reading)._as_logged()
            return spec._with_pick(reading.picks) if reading.picks else spec

        spec = read(reading)
        mask = find_mask(spec.actions)
        if reading.picks and mask and mask.place == "observation":
            # As an input, the mask would tell the network the order of the entities.
            spec = read(replace(reading, ignore=(*reading.ignore, mask.key)))
        if reading.max_entities and not spec.observations.lists:
            raise UsageError("max_entities has no effect without a Sequence. Leave it out.")
        return replace(spec, mask=mask)._within_limits()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Spec":
        """Damaged data raises a `ValueError`, a `TypeError` or a `LookupError`."""
        layout = Observations(tuple(map(schema.load_field, data["observations"])))
        tree = schema.load_tree(chosen := data["actions"])
        picks = msgspec.convert(chosen.get("picks", ()), tuple[Annotated[int, Meta(ge=0)], ...])
        actions = Actions(tree, picks, msgspec.convert(chosen.get("offered", 0), int))
        mask = msgspec.convert(data.get("mask"), masks.MaskSource | None)
        fits = not picks or actions.choices[picks[0]] == layout.lists[picks[1]].room
        if not (layout.fields and actions.size and fits) or (mask and not actions.choices):
            raise ValueError("spaces that no environment has")
        options = msgspec.convert({"revision": 1, **data}, SpaceOptions)
        options = replace(options, logged=(layout, actions) if options.logged else None)
        return cls(layout, actions, mask, options)._within_limits()

    def to_dict(self) -> dict[str, Any]:
        actions, seen = self.actions, list(map(schema.dump, self.observations.fields))
        pick = {"picks": actions.picks, "offered": actions.offered} if actions.picks else {}
        data: Any = {"observations": seen, "actions": schema.dump(actions.tree) | pick}
        data |= {"revision": self.revision, **schema.dump(self.reading)}
        data |= {"game": schema.dump(self.reading.game)} if self.reading.game else {}
        data |= {"logged": True} if self.reading.logged else {}
        return data | {"mask": schema.dump(self.mask)} if self.mask else data

    @property
    def revision(self) -> int:
        return self.reading.revision

    @property
    def has_unmeasured_lists(self) -> bool:
        is_known = self.reading.max_entities or self.reading.room
        return not is_known and not all(x.picked for x in self.observations.lists.values())

    @property
    def rooms(self) -> tuple[int, ...]:
        return tuple(field.room for field in self.observations.lists.values())

    @property
    def observation_bytes(self) -> int:
        return sum(array.nbytes for array in self.observations.zeros())

    def all_legal(self, *batch: int) -> np.ndarray | None:
        """Masks that allow everything, or None if the environment has no masks."""
        return None if self.mask is None else np.ones((*batch, sum(self.actions.choices)), bool)

    def read_mask(self, mask: Any, batch: Observation, row: int) -> np.ndarray:
        """The flat mask that goes with one of these observations."""
        picks = self.actions.picks
        listed = int(batch[picks[1]][row, :, 0].sum()) if picks else 0
        try:
            return masks.read_mask(mask, self.actions, listed)
        except BadData as error:
            if not (ways := " or ".join(f"--set picks={text}" for text in self.possible_picks())):
                raise
            raise BadData(f"{error}. If it has an entry for each entity, use {ways}") from None

    def random(self, rng: np.random.Generator, batch: Observation, mask: Any) -> np.ndarray:
        """A legal action for each observation, as an algorithm would choose it."""
        return self.actions.random(rng, len(batch[0]), self.actions.legal(batch, mask))

    def with_room(self, rooms: dict[int, int], **changes: Any) -> "Spec":
        """With other `rooms` for the lists at these indices. The same weights work for any."""
        fields, actions = list(self.observations.fields), self.actions
        for place, room in rooms.items():
            fields[place] = replace(fields[place], shape=(room, fields[place].shape[1]), **changes)
        if actions.picks and actions.picks[1] in rooms:
            actions = actions.with_room(rooms[actions.picks[1]])
        observations = Observations(tuple(fields))
        return replace(self, observations=observations, actions=actions)._within_limits()

    def grown(self, room: int) -> "Spec":
        """As if `max_entities=auto` had chosen `room`."""
        free = (place for place, field in self.observations.lists.items() if not field.picked)
        larger = self.with_room(dict.fromkeys(free, room))
        return replace(larger, reading=replace(self.reading, room=room))

    def refit(self, batch: Any) -> Observation:
        """Pad or trim observations that were stored when the lists had other room."""
        lists = self.observations.lists
        return tuple(lists[i].refit(x) if i in lists else x for i, x in enumerate(batch))

    def refit_mask(self, mask: Any) -> Any:
        """Pad or trim masks that were stored when the picked list had other room."""
        if mask is None or not self.actions.picks:
            return mask
        fitted: Any = self.all_legal(*mask.shape[:-1])
        end = self.actions.picked_entries.stop
        old_end = end + mask.shape[-1] - fitted.shape[-1]
        kept = min(end, old_end)
        fitted[..., :kept], fitted[..., end:] = mask[..., :kept], mask[..., old_end:]
        return fitted

    def require(self, other: "Spec", mine: str, theirs: str, any_room: bool = True) -> None:
        """Refuse the `other` spec if a policy for this one would misread its spaces."""
        lists = other.observations.lists
        shared = lists.keys() & self.observations.lists.keys() if any_room else ()
        own = self.with_room({place: lists[place].room for place in shared})
        for part in ("observations", "actions"):
            expected, found = getattr(own, part), getattr(other, part)
            if expected != found:
                show = repr if str(expected) == str(found) else str
                remedy = "Use the same environment and arguments."
                if self.reading.logged:
                    remedy = "Those were inferred from a dataset: train with the environment named."
                raise UsageError(
                    f"The {part} of {theirs} ({show(found)}) differ from those of {mine} "
                    f"({show(expected)}). {remedy}"
                )
        if self.mask == masks.ARGUMENT and not other.mask:
            raise UsageError(
                f"{theirs} gives no action mask, and {mine} was trained with one. "
                "Give it as info['action_mask'], or by a method action_masks()."
            )

    def possible_picks(self) -> dict[str, tuple[int, int]]:
        """If `picks` is not set: each value that it could have, with its `Actions.picks`."""
        found, component = {}, 0
        for path, leaf in () if self.actions.picks else self.actions.leaves:
            for place, field in self.observations.lists.items():
                # A negative choice usually means "no entity", which a pick cannot express.
                if len(leaf.choices) == 1 and leaf.low[0] >= 0 and not field.critic_only:
                    key = dotted(field.path) or "observation"
                    found[f"{dotted(path)}:{key}" if path else key] = component, place
            component += len(leaf.choices)
        return found

    def _as_logged(self) -> "Spec":
        """Use the dataset's observations and actions in place of these, each if it fits."""
        if not self.reading.logged:
            return self
        (seen, chosen), parts = self.reading.logged, dict(self.actions.leaves)
        ours, theirs = (
            {x.path: np.squeeze(np.broadcast_to(0, x.shape)).shape for x in each.fields}
            for each in (self.observations, seen)
        )
        acts = parts.keys() == dict(chosen.leaves).keys()
        acts = acts and all(part.is_within(parts[path]) for path, part in chosen.leaves)
        observations = seen if ours == theirs else self.observations
        return replace(self, observations=observations, actions=chosen if acts else self.actions)

    def _with_pick(self, picks: str) -> "Spec":
        """The list gets room for as many entities as the action has choices, or `max_entities`."""

        def plain(text: str) -> list[str]:
            return [key.strip().replace("/", ".") for key in text.split(":")]

        for text, (component, place) in (known := self.possible_picks()).items():
            if plain(text) == plain(picks):
                offered = self.actions.choices[component]
                actions = Actions(self.actions.tree, (component, place), offered)
                room = min(self.reading.max_entities or offered, offered)
                picking = replace(self, actions=actions)
                return picking.with_room({place: room}, picked=True, grows=False)
        hint = "a Discrete action that starts at 0 or above, and a Sequence that the actor reads"
        hint = suggest(picks, known) if known else f"It needs {hint}."
        raise UsageError(f"picks={picks} does not name an action and a list to pick from. {hint}")

    def _within_limits(self) -> "Spec":
        fields, actions = self.observations.fields, self.actions
        counts = [n for f in fields for n in (*f.shape, *f.counts)]
        if min(counts, default=1) < 1:
            raise UsageError("A space's shape and choices must be whole numbers above 0.")
        if self.revision not in range(1, REVISION + 1):
            raise UsageError(f"The spaces have revision {self.revision!r}. Upgrade Hotlap.")
        seen = sum(math.prod(field.shape) + sum(field.counts) for field in fields)
        limits.require(seen, limits.VALUES, "The values of one observation")
        limits.require(actions.width, limits.VALUES, "The values of one action")
        return self
