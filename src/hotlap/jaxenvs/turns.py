"""Multi-player games in JAX, as a batch in which each row is one seat of one game.

A step runs from that seat's move to its next turn, so it combines several single moves. Here Python
asks the opponents for each move. `roles/device_opponents.py` does so in a compiled rollout.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute import devices
from hotlap.core.seeds import generator
from hotlap.envs.base import Options
from hotlap.envs.episodes import Episode, Metric
from hotlap.envs.rendering import Clip
from hotlap.envs.source import Source
from hotlap.jaxenvs.batch import Batch, Report, Running, Stepped, where_rows
from hotlap.jaxenvs.boards import OUTCOME, Pgx
from hotlap.jaxenvs.envs import JaxEnvs, functions_of
from hotlap.multiagent import rivalry
from hotlap.multiagent.base import GameBatch, MoveRecorder, OpponentView
from hotlap.spaces.reading import GameRules

_OUTCOME = Metric("", OUTCOME, "last")
"""The outcome is tracked as a metric, under a name that no user's metric can have."""

_PRIME = 1_000_003


class Turn(NamedTuple):
    """A step in progress: its result so far, and which games have another move to make.

    `mover` is the index of the opponent who is to move. `is_new` marks the games that the last move
    ended.
    """

    stepped: Stepped
    moving: Any
    mover: Any
    is_new: Any

    @classmethod
    def first(cls, batch: Batch) -> "Turn":
        size, spec, no = batch.size, batch.spec, np.zeros(batch.size, bool)
        seen = spec.observations.zeros(size), spec.all_legal(size)
        stepped = Stepped(np.zeros(size, np.float32), no, no, *seen, no, Report.blank(batch))
        return cls(stepped, ~no, np.full(size, -1, np.int32), no)


def move(
    batch: Batch, running: Running, turn: Turn, actions: Any, branching: bool
) -> tuple[Running, Turn]:
    """Make one move in each game that is `moving`.

    Moves after a game's end belong to the opening of the next game, and are not added to the step.
    """
    after, later = batch.step(running, actions, branching)
    running, before = where_rows(turn.moving, after, running), turn.stepped
    counts, fault = turn.moving & ~before.report.ended, later.report.fault
    later = later._replace(reward=jnp.where(later.valid, before.reward + later.reward, 0))
    stepped = where_rows(counts, later, before)
    fault = jnp.where(turn.moving & ~counts & (fault != 0), -abs(fault), stepped.report.fault)
    stepped = stepped._replace(report=stepped.report._replace(fault=fault))
    functions: Any = batch.functions
    with functions.own_options():
        mover = functions.mover(batch.native(running.episode)[0])
    # Stop moving after a fatal fault, or at a game's end if there is no autoreset.
    goes_on = (fault >= 0) if batch.options.autoreset else ~stepped.report.ended
    moving = turn.moving & goes_on & (mover >= 0)
    return running, Turn(stepped, moving, mover, turn.moving & later.report.ended)


class _Move(NamedTuple):
    batch: Batch
    branching: bool

    def __call__(self, _: Any, packs: Any, actions: Any, turn: Turn) -> Any:
        batch = self.batch
        running, turn = move(batch, batch.packing.unpack(packs), turn, actions, self.branching)
        changed = dict(enumerate(batch.packing.pack(running, jnp)))
        return changed, (turn, batch.look(running.episode))


def open_in_jax(source: Source, size: int, options: Options, built: Any = None) -> JaxEnvs:
    functions = functions_of(source, size, built)
    if isinstance(functions, Pgx) and functions.seats > 1:
        return GameEnvs(source, functions, size, options)
    return JaxEnvs(functions, size, options)


def _shows_rivals(game: Pgx) -> bool:
    with devices.usual_options(), game.own_options(), jax.default_device(devices.find("cpu")):
        play = functools.partial(game.random_game, np.random.default_rng(0))
        return rivalry.Survey(play, in_turn=True, has_roles=False).shows_rivals(in_turn=True)


class GameEnvs(GameBatch, JaxEnvs):
    """The opponents' seats are numbered game by game."""

    plays_through = False

    def __init__(self, source: Source, game: Pgx, size: int, options: Options) -> None:
        reading = options.reading
        if reading.self_play != "auto":
            rivals = bool(reading.self_play)
        elif reading.game and reading.game.rivals is not None:
            rivals = reading.game.rivals
        else:  # All of pgx's own games are competitive, and some take a minute to compile.
            rivals = source.name.startswith("pgx/") or _shows_rivals(game)
        reading = dataclasses.replace(reading, game=GameRules(rivals))
        metrics = (*options.metrics, _OUTCOME)
        super().__init__(game, size, dataclasses.replace(options, metrics=metrics, reading=reading))
        self._game, self._others = game, game.seats - 1
        self.opponent_seats = size * self._others
        how = "in self-play" if rivals else "with one policy"
        self.facts = {"players": f"{game.seats} who take turns, {how}"}
        self._first, self._recorder = Turn.first(self.batch), MoveRecorder(source.renders)
        self._digests = np.zeros(0, np.int64)
        self._set_players(game.seats, rivals, rivals, options.pool_size)

    def refuse_unused(self, chosen: Mapping[str, Any]) -> None:
        used = ("self_play", "pool_size") * self._competes
        super().refuse_unused({name: x for name, x in chosen.items() if name not in used})

    def reset(self, seeds: Sequence[int]) -> None:
        """Play up to each row's first turn. Rewards before that count only in its return."""
        self._earlier_games += self._game_hashes()
        super().reset(seeds)
        self._rng = generator(seeds[0], "baseline", 3)
        starts = (tuple(x[row].tobytes() for x in self.observation) for row in range(len(seeds)))
        self._digests = np.array([*map(hash, starts)], np.int64)
        self._recorder.record(super().render)
        mover = self._game.mover(self.batch.native(self._running().episode)[0], np)
        turn = self._first._replace(moving=(mover >= 0) & ~self._idle, mover=mover)
        faults = self._others_move(turn._replace(is_new=self._first.moving)).report.fault
        for env in np.flatnonzero(faults).tolist():
            self._blame(self.batch.faults[abs(faults[env]) - 1], env, 0)

    def render(self) -> Clip:
        return self._recorder.take(super().render)

    def save(self) -> list[dict[str, Any] | None]:
        first, *others = super().save()
        return [{**(first or {}), "steps": self.moves}, *others]

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        self.moves = (saved[0] or {}).get("steps", self.moves)
        opponents, self._opponents = self._opponents, None  # Their state is already restored.
        exact, self._opponents = super().restore(saved, seeds), opponents
        return exact

    def _advance(self, actions: np.ndarray) -> Stepped:
        self.moves += self.size
        return self._others_move(self._move(actions, self._first._replace(moving=~self._idle)))

    def _others_move(self, turn: Turn) -> Stepped:
        while True:
            if self._opponents:
                for seat in np.flatnonzero(turn.is_new.repeat(self._others)).tolist():
                    self._opponents.forget(seat)
            if not turn.moving.any():
                return turn.stepped
            if self._opponents:
                seats = np.arange(self.size) * self._others + turn.mover.clip(0)
                asked = np.isin(np.arange(self.opponent_seats), seats[turn.moving])
                turn = self._move(self._opponents.act(_View(self), asked)[seats], turn)
            else:
                turn = self._move(self.random_actions(self._rng), turn)

    def _move(self, actions: np.ndarray, turn: Turn) -> Turn:
        rows = np.flatnonzero(turn.moving)
        self._digests[rows] = self._digests[rows] * _PRIME + actions[rows] + 1
        turn = self._call(_Move, actions, turn)
        self._recorder.record(super().render)
        return turn

    def _opponent_view(self) -> OpponentView:
        return _View(self)

    def _game_hashes(self) -> list[int]:
        scores = self._running().episode.score.tolist() if self.packs else []
        return list(map(hash, zip(self._digests.tolist(), scores, strict=False)))

    def _listed(self, each: Any, where: tuple[np.ndarray, ...], envs: Any = None) -> list[Episode]:
        episodes = super()._listed(each, where, envs)
        outcomes = [int(episode.metrics.pop(_OUTCOME.name)) for episode in episodes]
        if not self.has_rivals:
            return episodes
        return [x._replace(outcome=own) for x, own in zip(episodes, outcomes, strict=True)]


class _View(OpponentView):
    """Every opponent's seat in a game has the observation of the player who is to move."""

    def __init__(self, envs: GameEnvs) -> None:
        super().__init__(envs)
        self._envs, self._games = envs, np.arange(envs.size).repeat(self.size // envs.size)

    @property
    def observation(self) -> Any:
        return tuple(array[self._games] for array in self._envs.observation)

    @property
    def mask(self) -> Any:
        return jax.tree.map(lambda array: array[self._games], self._envs.mask)

    def native_observations(self) -> list[Any]:
        return list(map(self._envs.native_observations().__getitem__, self._games))
