"""Infers a PettingZoo game's `GameRules` from random play."""

import dataclasses
import math
from collections import Counter
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.envs.base import Options
from hotlap.envs.kinds import layers
from hotlap.envs.source import Source
from hotlap.multiagent import rivalry
from hotlap.multiagent.games import Game
from hotlap.multiagent.seating import Seating
from hotlap.spaces.reading import GameRules, SpaceOptions

_MOST_AT_ONCE = 1024


def rules_of(env: Any, source: Source, options: Options) -> GameRules:
    """The rules that a run has stored, or else those that random play from fixed seeds shows."""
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
    player = _RandomPlayer(Game(env, dataclasses.replace(source, renders=False), seating, 0))
    survey = rivalry.Survey(player.play, seating.takes_turns, bool(seating.other_roles))
    events = getattr(player.game.rounds, "events", Counter())
    players = len(seating.agents) or player.most_at_once
    in_turn = seating.takes_turns or events["waited"] > 0
    if seating.other_roles:
        rules = _of_roles(survey, seating, in_turn, options.reading)
    else:
        rules = GameRules(rivals=players > 1 and survey.shows_rivals(in_turn))
    return dataclasses.replace(
        rules,
        waits=events["waited"] > 0,
        returns=player.has_returned,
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


def _of_roles(
    survey: rivalry.Survey, seating: Seating, in_turn: bool, reading: SpaceOptions
) -> GameRules:
    """A role's own agents are teammates, unless their scores cancel."""
    rows = {seating.role: range(seating.total), **seating.other_roles}
    seats = {role.name: list(own) for role, own in rows.items()}
    every = range(len(seating.everyone))
    games = [np.array([[x.get(i, 0.0) for i in every] for x in game]) for game in survey.games]
    ends = np.array([game[-1] for game in games])
    within = tuple(x for x, own in seats.items() if own[1:] and rivalry.are_rivals(ends[:, own]))
    teams = rivalry.declared(reading.teams, list(seats))
    if reading.teams and not reading.self_play:
        raise UsageError("teams has no effect with self_play=false. Leave one out.")
    if not reading.self_play:
        teams, within = (tuple(seats),), ()
    elif reading.self_play == "auto" and not reading.teams:
        teams = rivalry.teams(games, seats, in_turn)
    return GameRules(False, roles=tuple(seats), teams=teams, rivals_within=within)


class _RandomPlayer:
    """Plays every seat at random, and records how many agents there are and whether any return."""

    def __init__(self, game: Game) -> None:
        self.game, self._rng = game, np.random.default_rng(0)
        self.most_at_once, self.has_returned = 1, False

    def play(self, seed: int) -> rivalry.RandomGame:
        turn, left = self.game.reset(seed), set[int]()
        while True:
            for row, step in turn.others:
                self.has_returned |= row in left and not step.has_left
                left.update([row] * step.has_left)
            self.most_at_once = max(self.most_at_once, len(turn.scores))
            yield turn.scores, len(turn.to_move)
            if not turn.to_move:
                return
            turn = self.game.step_at_random(turn, self._rng)
