"""Roles: the groups of a game's agents that each share a policy."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.spaces import masks
from hotlap.spaces.actions import Actions
from hotlap.spaces.fields import BadData
from hotlap.spaces.reading import SpaceOptions, is_under, leaves

STATE = "state"

_WORDS = "first|second|third|fourth|black|white|[a-z]"
_NUMBER = re.compile(rf"-*(\d+(?=\D*$)|(?<![^\W_])({_WORDS})$)", re.IGNORECASE)
"""The part of a name that only numbers an agent: last digits, an ordinal, a colour or a letter."""


class Role:
    """A role's agents and spaces. `mask` is the setting that says where their action masks are."""

    _source: masks.MaskSource | None = None

    def __init__(self, name: str, agents: Sequence[Any], env: Any, mask: str) -> None:
        self.name, self.agents, self._mask = name, list(agents), mask
        self.spaces = _spaces_of(env, agents[0])
        self.actions = Actions.of(self.spaces[1])

    def require_spaces(self, env: Any, agents: Sequence[Any], label: str, remedy: str) -> None:
        for kind, first in zip(("observation", "action"), self.spaces, strict=True):
            own = {agent: getattr(env, f"{kind}_space")(agent) for agent in agents}
            if others := [f"{agent} has {own[agent]}" for agent in own if own[agent] != first]:
                raise UsageError(
                    f"Agents of {label} would share one policy, but their {kind} spaces differ: "
                    f"{self.agents[0]} has {first}, and {'; '.join(others)}. {remedy}"
                )

    def legal(self, seen: Any, info: Mapping[str, Any]) -> np.ndarray | None:
        """An agent's mask as a batch of one, or None. The tracker reports invalid masks."""
        with contextlib.suppress(BadData, UsageError):
            if self._source is None:
                self._source = masks.find_mask(
                    self._mask, self.actions, seen, info, lambda _: False
                )
            if self._source and seen is not None:
                return masks.flatten(self._source.fetch(seen, info, str), self.actions)[None] != 0
        return None

    def random_move(self, rng: np.random.Generator, legal: np.ndarray | None) -> np.ndarray:
        return self.actions.decode(self.actions.random(rng, 1, legal))

    def has_key(self, key: str) -> bool:
        paths = (path or ("observation",) for path, _ in leaves(self.spaces[0], inside=True))
        return any(is_under(path, [key]) for path in paths)

    @property
    def has_lists(self) -> bool:
        return any(isinstance(leaf, spaces.Sequence) for _, leaf in leaves(self.spaces[0]))

    def own_part(self, reading: SpaceOptions, others: Sequence["Role"]) -> SpaceOptions:
        """`reading`, without the options that apply only to the observations of `others`."""

        def is_own(key: str) -> bool:
            return self.has_key(key) or not any(role.has_key(key) for role in others)

        names = "ignore", "critic_only", "grids"
        own: Any = {name: tuple(filter(is_own, getattr(reading, name))) for name in names}
        if not self.has_lists and any(role.has_lists for role in others):
            own["max_entities"] = None
        return dataclasses.replace(reading, **own)


def grouped(env: Any, agents: Sequence[Any], setting: Sequence[str]) -> dict[str, list[Any]]:
    """The agents of each role, by the setting `roles`. Each role's name is a valid folder name."""
    if tuple(setting) == ("shared",):
        return {"agent": list(agents)}
    if tuple(setting) == ("auto",):
        pairs = [pair for pair in _by_name(agents).items() for pair in _by_spaces(env, *pair)]
    else:
        pairs = _by_prefix(agents, setting)
    groups = dict[str, list[Any]]()
    for name, own in pairs:
        name = re.sub(r"[^\w-]+", "-", name).strip("-_").lower() or "agent"
        groups[f"{name}-{len(groups) + 1}" if name in groups else name] = own
    return groups


def _spaces_of(env: Any, agent: Any) -> list[Any]:
    return [env.observation_space(agent), env.action_space(agent)]


def _by_name(agents: Sequence[Any]) -> dict[str, list[Any]]:
    """Group agents by name less its number. Names like first_0 and second_0 lose both."""
    names = [re.sub(r"\W+", "-", str(agent)).strip("-") for agent in agents]
    shorter = [_NUMBER.sub("", name, 1).rstrip("_") for name in names]
    shortest = [_NUMBER.sub("", name, 1).rstrip("_") for name in shorter]
    is_one = len(set(shorter)) == len(agents) and len(set(shortest)) == 1
    groups = collections.defaultdict(list)
    for name, agent in zip(shortest if is_one else shorter, agents, strict=True):
        groups[name].append(agent)
    return groups


def _by_spaces(env: Any, name: str, agents: Sequence[Any]) -> list[tuple[str, list[Any]]]:
    """Split a group whose spaces differ. Each part is then named after its first agent."""
    kinds, groups = list[Any](), list[list[Any]]()
    for agent in agents:
        if (own := _spaces_of(env, agent)) not in kinds:
            kinds.append(own)
            groups.append([])
        groups[kinds.index(own)].append(agent)
    return [(str(group[0]) if groups[1:] else name, group) for group in groups]


def _by_prefix(agents: Sequence[Any], prefixes: Sequence[str]) -> list[tuple[str, list[Any]]]:
    """Each agent goes to the longest prefix that its name starts with."""
    groups: dict[str, list[Any]] = {prefix: [] for prefix in prefixes}
    choices = f"The agents are {', '.join(map(str, agents[:20]))}. Or use auto or shared."
    for agent in agents:
        if not (fitting := list(filter(str(agent).startswith, groups))):
            raise UsageError(f"No prefix in roles={','.join(prefixes)} fits {agent}. {choices}")
        groups[max(fitting, key=len)].append(agent)
    for prefix in (prefix for prefix in groups if not groups[prefix]):
        raise UsageError(f"roles has the prefix {prefix}, which is left with no agent. {choices}")
    return list(groups.items())
