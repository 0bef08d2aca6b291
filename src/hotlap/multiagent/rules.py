"""What kind of game it is, from its own time limit and from some random play."""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotlap.core.errors import FAILURES, UsageError
from hotlap.envs.base import Options
from hotlap.envs.source import Source, layers
from hotlap.multiagent import rivalry
from hotlap.multiagent.games import Game, Turn
from hotlap.multiagent.seating import Seating
from hotlap.spaces.reading import GameRules, SpaceOptions

_MOST_GAMES, _GAMES_IF_PLAIN = 200, 20
_MOVES, _MOVES_WITH_NO_REWARD, _MOVES_WITH_ROLES = 2000, 10_000, 20_000
_MOST_AT_ONCE = 1024


def rules_of(env: Any, source: Source, options: Options) -> GameRules:
    """A run keeps those that it began with. The same game always gives the same."""
    known, is_listed = options.reading.game, bool(getattr(env, "possible_agents", None))
    if known != GameRules():  # A run of format 3 may have recorded a limit that has no effect.
        _require_shorter_limit(env, source)
    if known and (is_listed or known.players):
        return known
    roomy = GameRules(players=_MOST_AT_ONCE)
    reading = dataclasses.replace(
        options.reading, game=roomy, self_play=False, critic_only=(), role=None
    )
    seating = Seating(env, source.label, 0, Options(options.mask, autoreset=False, reading=reading))
    survey = _Survey(Game(env, dataclasses.replace(source, renders=False), seating, 0), seating)
    with contextlib.suppress(*FAILURES):  # A fault is reported when the real games meet it.
        survey.play()
    events = getattr(survey.game.rounds, "events", Counter())
    players = len(seating.agents) or survey.most_at_once
    in_turn = seating.takes_turns or events["waited"] > 0
    if seating.other_roles:
        rules = survey.of_roles(in_turn, options.reading)
    else:
        rules = GameRules(rivals=players > 1 and survey.shows_rivals(in_turn))
    return dataclasses.replace(
        rules,
        waits=events["waited"] > 0,
        returns=survey.has_returned,
        respawns=events["respawned"] > events["stayed"],
        players=None if is_listed else players,
    )


def _require_shorter_limit(env: Any, source: Source) -> None:
    """PettingZoo's limit is `max_cycles`, which some games keep in an object of their own."""
    holders = *layers(env), env.unwrapped, getattr(env.unwrapped, "env", None)
    limits = (getattr(holder, "max_cycles", None) for holder in holders)
    own = min((x for x in limits if isinstance(x, int | np.integer) and x > 0), default=math.inf)
    if own < (limit := source.max_episode_steps or 0):
        raise UsageError(
            f"max_episode_steps={limit} has no effect, because {source.label} already cuts its "
            f"episodes at {own} steps. Raise its max_cycles, as in --env-arg max_cycles={limit}."
        )


class _Survey:
    """Random games, in which no row learns. Each is kept as its scores after every round."""

    def __init__(self, game: Game, seating: Seating) -> None:
        self.game, self._seating, self._rng = game, seating, np.random.default_rng(0)
        self._games, self._moves, self.most_at_once = list[list[dict[int, float]]](), 0, 1
        self.has_returned = self._has_paid = self._has_shared = False

    def play(self) -> None:
        has_roles = bool(self._seating.other_roles)
        for seed in range(_MOST_GAMES):
            self._games.append([{}])
            for turn in self._turns(seed):
                self._games[-1].append(turn.scores)
                scores = turn.scores.values()
                self._has_paid |= any(scores)
                self._has_shared |= sum(x > 0 for x in scores) > 1 or max(scores, default=0) < 0
                is_long = not (self._has_paid or self._seating.takes_turns)
                most = _MOVES_WITH_NO_REWARD if is_long else _MOVES
                if self._moves > (_MOVES_WITH_ROLES if has_roles else most):
                    return
            if (
                seed + 1 == _GAMES_IF_PLAIN
                and not has_roles
                and rivalry.cancel(self._ends(), False)
            ):
                return

    def shows_rivals(self, in_turn: bool) -> bool:
        """Whether one's gain is another's loss.

        Players who take turns and never gain or lose together are taken to be rivals too, since
        random play may seldom get as far as a win.
        """
        return (in_turn and not self._has_shared) or rivalry.are_rivals(self._ends())

    def of_roles(self, in_turn: bool, reading: SpaceOptions) -> GameRules:
        """A role's own agents are teammates, unless their scores cancel."""
        seating = self._seating
        rows = {seating.role: range(seating.total), **seating.other_roles}
        seats = {role.name: list(own) for role, own in rows.items()}
        every = range(len(seating.everyone))
        games = [np.array([[x.get(i, 0.0) for i in every] for x in game]) for game in self._games]
        ends = np.array([game[-1] for game in games])
        within = tuple(
            role for role, own in seats.items() if own[1:] and rivalry.are_rivals(ends[:, own])
        )
        teams = rivalry.declared(reading.teams, list(seats))
        if reading.teams and not reading.self_play:
            raise UsageError("teams has no effect with self_play=false. Leave one out.")
        if not reading.self_play:
            teams, within = (tuple(seats),), ()
        elif reading.self_play == "auto" and not reading.teams:
            teams = rivalry.teams(games, seats, in_turn)
        return GameRules(False, roles=tuple(seats), teams=teams, rivals_within=within)

    def _ends(self) -> np.ndarray:
        seats = sorted({seat for game in self._games for seat in game[-1]})
        return np.array([[game[-1].get(seat, 0.0) for seat in seats] for game in self._games])

    def _turns(self, seed: int) -> Iterator[Turn]:
        turn, left = self.game.reset(seed), set[int]()
        while True:
            for row, step in turn.others:
                self.has_returned |= row in left and not step.has_left
                left.update([row] * step.has_left)
            self.most_at_once = max(self.most_at_once, len(turn.scores))
            yield turn
            if not turn.to_move:
                return
            self._moves += len(turn.to_move)
            turn = self.game.step_at_random(turn, self._rng)
