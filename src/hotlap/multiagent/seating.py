"""Which agents of a game learn, and which rows of a batch they are."""

from collections.abc import Hashable
from typing import Any

from gymnasium import spaces
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from hotlap.core.errors import UsageError, choose
from hotlap.envs.base import HasRoles, Options
from hotlap.multiagent.roles import STATE, Role, grouped
from hotlap.spaces.reading import FIRST_ROLE, GameRules

_LEAST_SEATS, _SEATS_A_PLAYER = 64, 4
"""Spare seats: a game with no `possible_agents` may have more agents than random play showed."""

_TO_SPLIT = "Give each kind a policy: train with --set roles=auto, or score one with --role."
_TO_LIST = "For a policy for each kind, the game has to list them in its possible_agents."


def is_aec(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")


def as_played(env: Any) -> Any:
    return env.aec_env if type(env) is turn_based_aec_to_parallel_wrapper else env


class Seating:
    """Numbers the seats of all the games in a batch as rows.

    The first `size` rows learn. The other seats of their `role` follow, up to `total`, and then
    those of each of the `other_roles`, game by game. Partners who move at once have several
    learning rows in each game. `agents`, `players` and `seats` are those of `role`. If the game has
    no `possible_agents`, `agents` is empty and there are more `seats` than `players`.
    """

    def __init__(self, env: Any, name: str, size: int, options: Options) -> None:
        env, reading = as_played(env), options.reading
        self.everyone, self.size = list(getattr(env, "possible_agents", None) or ()), size
        self.rules = rules = reading.game or GameRules()
        self._name, self.roles = name, _roles(env, name, options)
        self.role = self._own_role(reading.role)
        others = [role for role in self.roles if role is not self.role]
        self.reading = reading = self.role.own_part(reading, others)
        self.agents = self.role.agents if self.everyone else []
        self.players = self.seats = len(self.agents) or rules.players or 1
        if not self.agents:
            self.seats = max(_SEATS_A_PLAYER * self.players, _LEAST_SEATS)
        metadata = getattr(env, "metadata", {})
        self.takes_turns = is_aec(env) and not metadata.get("is_parallelizable")
        rivals = self.takes_turns and self.players == 2 if rules.rivals is None else rules.rivals
        self.self_play = rivals if reading.self_play == "auto" else bool(reading.self_play)
        if others:
            self.self_play = self.role.name in rules.rivals_within and self.players > 1
        if self.self_play and self.players < 2:
            raise UsageError(f"self_play needs two players or more, and {name} has one.")
        is_team = options.autoreset and not (self.self_play or self.takes_turns or rules.waits)
        self.rows_a_game = self.players if is_team else 1
        self.awaits_returns = options.autoreset and rules.returns
        self.games = -(-size // self.rows_a_game)
        self.total = start = (self.games or 1) * self.seats
        self.other_roles = dict[Role, range]()
        for role in others:
            stop = start + (self.games or 1) * len(role.agents)
            self.other_roles[role], start = range(start, stop), stop
        self._by_row = [self.role] * self.total
        self._by_row += [role for role, rows in self.other_roles.items() for _ in rows]
        self._by_agent = {agent: role for role in others for agent in role.agents}
        # An observation key named "state" takes precedence over the game's `state()`.
        keys = getattr(self.role.spaces[0], "spaces", ())
        self.has_state = STATE in reading.critic_only and STATE not in keys
        self.state_space: Any = getattr(env, "state_space", None)
        if self.has_state and not isinstance(self.state_space, spaces.Box):
            raise UsageError("critic_only=state needs a Box as the game's state_space.")

    def _own_role(self, asked: str | None) -> Role:
        named = {role.name: role for role in self.roles}
        if len(named) > 1 and self.size and list(named) != list(self.rules.roles):
            raise UsageError(
                f"{self._name} has the roles {', '.join(named)}, and the run has "
                f"{', '.join(self.rules.roles) or 'one'}. Use the same environment and arguments."
            )
        if asked is None and len(named) > 1 and self.size:
            raise HasRoles(self._name, self.rules)
        if asked in (None, FIRST_ROLE):
            return self.roles[0]
        return named[choose(str(asked), named, f"role in {self._name} called")]

    def rows_of(self, game: int) -> list[int]:
        """The rows of the learning role's seats in a game."""
        own = range(game * self.rows_a_game, min((game + 1) * self.rows_a_game, self.size))
        start = self.size + game * (self.seats - self.rows_a_game)
        return [*own, *range(start, start + self.seats - len(own))]

    def rows_of_others(self, game: int) -> dict[Any, int]:
        """The row of each agent of the other roles in a game."""
        return {
            agent: rows[game * len(role.agents) + place]
            for role, rows in self.other_roles.items()
            for place, agent in enumerate(role.agents)
        }

    def role_at(self, row: int) -> Role:
        return self._by_row[row]

    def role_of(self, agent: Any) -> Role:
        return self._by_agent.get(agent, self.role)

    def team_at(self, row: int) -> Hashable:
        """A key that is equal for rows that win together. With one role, each row has its own."""
        name = self.role_at(row).name
        is_alone = not self.other_roles or name in self.rules.rivals_within
        return row if is_alone else self.rules.team_of(name)

    def admit(self, env: Any, agent: Any) -> None:
        """Check the spaces of a new agent, in a game with no `possible_agents`."""
        self.role.require_spaces(env, [agent], self._name, _TO_LIST)

    def __str__(self) -> str:
        how = "who take turns" if self.takes_turns else "who move at once"
        if not self.other_roles:
            return (
                f"{self.players} {how}, {'in self-play' if self.self_play else 'with one policy'}"
            )
        each = {role.name: f"{role.name} ({len(role.agents)})" for role in self.roles}
        each |= {name: f"{each[name][:-1]} rivals)" for name in self.rules.rivals_within}
        teams = (" with ".join(map(each.__getitem__, team)) for team in self.rules.teams)
        return f"{len(self.everyone)} {how}: {' against '.join(teams)}"


def _roles(env: Any, name: str, options: Options) -> list[Role]:
    reading, listed = options.reading, list(getattr(env, "possible_agents", None) or ())
    if not listed:
        if reading.roles not in (("auto",), ("shared",)):
            raise UsageError(f"{name} cannot have roles. {_TO_LIST}")
        env.reset(seed=0)
    if not (known := listed or list(env.agents)):
        raise UsageError(f"{name} has no agents after a reset.")
    groups = grouped(env, known, reading.roles if listed else ["shared"])
    if reading.picks and len(groups) > 1:
        raise UsageError(f"picks does not work with several roles. {name} has {', '.join(groups)}.")
    mask = "none" if reading.picks else options.mask
    # An evaluation sets mask=none if the scored role has no mask, but another role may have one.
    mask = "auto" if mask == "none" and len(groups) > 1 and not options.autoreset else mask
    roles = [Role(role, agents, env, mask) for role, agents in groups.items()]
    for role in roles:
        role.require_spaces(env, role.agents, name, _TO_SPLIT if listed else _TO_LIST)
    return roles
