"""PettingZoo games as a batch of environments, in which each row is one seat of a game.

A step runs from a seat's move to its next turn, and has all the rewards in between. Opponents play
the seats that are outside the batch, and their moves are part of the step.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from hotlap.core.errors import FAILURES, RunError
from hotlap.core.processes import ProcessPool, shares
from hotlap.envs import copies
from hotlap.envs.base import Options, Step
from hotlap.envs.episodes import Episode, RunningEpisode
from hotlap.envs.rendering import Clip
from hotlap.envs.source import Source
from hotlap.envs.tracker import TrackedEnvs
from hotlap.multiagent.base import GameBatch, OpponentView
from hotlap.multiagent.games import AgentStep, GamePool, GameState
from hotlap.multiagent.roles import STATE
from hotlap.multiagent.rules import rules_of
from hotlap.multiagent.seating import Seating
from hotlap.multiagent.seats import RoleSeats
from hotlap.spaces.fields import BadData, NotFinite
from hotlap.spaces.observations import Observation, Observations

_MOST_EMPTY_GAMES = 1000
_OVER = GameState({}, [], [], {})


class MultiAgentEnvs(GameBatch, TrackedEnvs):
    """The rows all have one role. Other roles play at random until they are given a player."""

    _has_idled = True  # Agents may join in any step.
    _resets_any_row = True

    def __init__(
        self, source: Source, size: int, options: Options, first: Any = None, workers: int = 0
    ) -> None:
        super().__init__(source, size, options)
        # One game is built first, because its rules say how many are needed.
        sample = copies.build(self, source.build, 1, first)
        try:
            reading = replace(options.reading, game=rules_of(sample[0], source, options))
            seating = Seating(sample[0], self.name, size, replace(options, reading=reading))
            self._seating, self.options = seating, replace(options, reading=seating.reading)
        finally:
            copies.close(self, sample)
        self._episodes += [RunningEpisode(row, ()) for row in range(size, seating.total)]
        self.time_limit, self.workers = source.max_episode_steps, min(workers, seating.games)
        self.facts, self.opponent_seats = {"players": str(seating)}, seating.total - size
        self._roles = {
            x.name: RoleSeats(self.name, x, rows) for x, rows in seating.other_roles.items()
        }
        self._seats_at = {row: seats for seats in self._roles.values() for row in seats.rows}
        self.role, team = seating.role.name, seating.rules.team_of(seating.role.name)
        self.other_roles = {role: role not in team for role in self._roles}
        has_rivals = seating.self_play or any(self.other_roles.values())
        self._set_players(seating.players, seating.self_play, has_rivals, options.pool_size)
        self._games, self._shares = range(seating.games), shares(seating.games, self.workers or 1)
        source = source.portable() if workers else source
        pools = [partial(GamePool, source, seating, own) for own in self._shares]
        self._pool: Any = ProcessPool(pools, self.name) if workers else pools[0]()
        self._turns = list[GameState]()

    def refuse_unused(self, chosen: Mapping[str, Any]) -> None:
        unused = {"pool_size": not (self._competes or self._seating.rules.rivals_within)}
        unused["teams"] = not self._roles
        super().refuse_unused({name: x for name, x in chosen.items() if unused.get(name)})

    def seat_roles(self, players: Mapping[str, Any]) -> None:
        for role, seats in self._roles.items():
            seats.seat(players.get(role))

    def render(self) -> Clip:
        return self._call_games("render", {0: ()})[0]

    def save(self) -> list[dict[str, Any] | None]:
        """The first entry holds all the games, each as its seed and the moves made so far."""
        saved = self._call_games("save", dict.fromkeys(self._games, ()))
        games = [saved[game] | {"seen": self._seen_in(game)} for game in self._games]
        whole = {"games": games, "random_state": self._rng.bit_generator.state, "steps": self.moves}
        whole["ended"] = [list(episode[:4]) for episode in self._ended]
        return [whole, *[None] * (self.size - 1)]

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        if not (whole := saved[0]):
            return super().restore(saved, seeds)
        self._rng.bit_generator.state, self.moves = whole["random_state"], whole["steps"]
        opponents, self._opponents = self._opponents, None
        exact = [self._replay(*each) for each in zip(self._games, whole["games"], strict=True)]
        self._turns = [turn if exact[game] else _OVER for game, turn in enumerate(self._turns)]
        self._opponents, self._ended = opponents, [Episode(*episode) for episode in whole["ended"]]
        self._replace_finished()
        self._look_afresh()
        return [exact[row // self._seating.rows_a_game] for row in range(self.size)]

    def close(self) -> None:
        self._pool.close()

    def _reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> None:
        assert seeds
        self._earlier_games += self._game_hashes()
        self._rng, self._turns = np.random.default_rng(seeds[0]), [_OVER] * len(self._games)
        self._ended, self._joined = list[Episode](), dict[int, AgentStep]()
        self._answers, self._states = dict[int, AgentStep](), dict[int, Any]()
        if not hasattr(self, "spec"):
            self._find_spec(seeds[0])
            self.seat_opponents(self._opponents, self.has_rivals)
        self._start_games(dict(enumerate(seeds[: self.size : self._seating.rows_a_game])))
        self._replace_finished()

    def _send(self, actions: np.ndarray, record: Step) -> Iterator[Any]:
        self._actions[: self.size], self.moves = actions, self.moves + len(self._rows)
        record.episodes[:], self._ended = self._ended, []
        self._advance(self._games, with_rows=True)
        return map(self._answers.pop, self._rows)

    def _start_again(self, ended: list[int]) -> None:
        self._look(self._replace_finished())

    def _give_up(self, row: int) -> Sequence[int]:
        game = row // self._seating.rows_a_game
        rows = self._seating.rows_of(game)
        self._turns[game] = self._turns[game]._replace(to_move=[])
        self._joined = {other: step for other, step in self._joined.items() if other not in rows}
        return rows

    def _read_mask(self, row: int, batch: Observation, legal: np.ndarray | None) -> None:
        # A game need give no mask to a player whose turn it is not.
        with contextlib.suppress(*[] if row in self._turn_of(row).to_move else [BadData]):
            super()._read_mask(row, batch, legal)

    def _so_far(self, row: int) -> Episode:
        outcome = (
            self._turn_of(row).outcome(row, self._seating.team_at) if self.has_rivals else None
        )
        return super()._so_far(row)._replace(outcome=outcome)

    def _opponent_view(self) -> OpponentView | None:
        return self._view if hasattr(self, "spec") else None

    def _game_hashes(self) -> list[int]:
        played = (turn for turn in self._turns if turn is not _OVER and not self.options.autoreset)
        return [hash((turn.digest, *sorted(turn.scores.values()))) for turn in played]

    def _turn_of(self, row: int) -> GameState:
        return self._turns[row // self._seating.rows_a_game]

    def _find_spec(self, seed: int) -> None:
        seating, reading = self._seating, self.options.reading
        first = self._call_games("first_step", {0: (seed,)})[0]
        self._episodes[0].begin(first.observation, first.info)
        keys = tuple(key for key in reading.critic_only if not (seating.has_state and key == STATE))
        self.options = replace(self.options, reading=replace(reading, critic_only=keys))
        self._read_spaces(seating.role.spaces)
        if seating.has_state:
            self._own, self._write = self.spec.observations, self._write_with_state
            (state,) = Observations.of(spaces.Dict({STATE: seating.state_space})).fields
            layout = Observations((*self._own.fields, replace(state, critic_only=True)))
            self.spec = replace(self.spec, observations=layout, reading=reading)
        spec, total = self.spec, seating.total
        self._seen, self._masks = spec.observations.zeros(total), spec.all_legal(total)
        self._actions = spec.actions.decode(spec.actions.zeros(total))
        self._view = _View(self)
        every = self._actions, *(seats.actions for seats in self._roles.values())
        self._action_of = [own[place : place + 1] for own in every for place in range(len(own))]

    def _write_with_state(self, batch: Observation, row: int, seen: Any) -> bool:
        self._own.write(batch[:-1], row, seen)
        batch[-1][row] = self.spec.observations.fields[-1].convert(self._states[row])
        return False

    def _start_games(self, seeds: Mapping[int, int]) -> None:
        """Reset these games, and play each until a row of the batch is to move."""
        for game in seeds:
            for row in *self._seating.rows_of(game), *self._seating.rows_of_others(game).values():
                self._forget(row)
        to_the_end = self.has_rivals and not self.options.autoreset
        self._apply("reset", {game: (seed, to_the_end) for game, seed in seeds.items()})
        self._advance(seeds)

    def _replace_finished(self) -> list[int]:
        """Start new games in place of finished ones, and return the rows that begin an episode.

        An evaluation replaces only the games that ended before the evaluated seat took part.
        """
        for _ in range(_MOST_EMPTY_GAMES):
            ended = ((game, turn) for game, turn in enumerate(self._turns) if not turn.to_move)
            if not (over := [i for i, x in ended if self.options.autoreset or not x.has_played]):
                self._play(self._waiting(self._games)[: self.size])
                return self._start_episodes()
            self._start_games({game: int(self._rng.integers(2**29)) for game in over})
        raise RunError(f"{_MOST_EMPTY_GAMES:,} games of {self.name} in a row ended before a move.")

    def _start_episodes(self) -> list[int]:
        """A reward before a row's first move counts in its score, and belongs to no move."""
        joined, self._joined = self._joined, {}
        for row, step in joined.items():
            self._episodes[row].begin(step.observation, step.info, step.reward)
        return list(joined)

    def _advance(self, games: Iterable[int], with_rows: bool = False) -> None:
        """Step these games until it is the turn of a row of the batch."""
        turns, first = self._turns, 0 if with_rows else self.size
        while games := [game for game in games if min(turns[game].to_move, default=-1) >= first]:
            waiting, spare = self._waiting(games), slice(self.size, self._seating.total)
            if (asked := waiting[spare]).any():
                view, others = self._view, self._opponents
                theirs = others.act(view, asked) if others else view.random_actions(self._rng)
                self._actions[spare][asked] = theirs[asked]
            for seats in self._roles.values():
                seats.choose(waiting, self._rng)
            moves = {i: ([self._action_of[x].copy() for x in turns[i].to_move],) for i in games}
            self._apply("step", moves, NotFinite if with_rows else ())
            first = self.size

    def _waiting(self, games: Iterable[int]) -> np.ndarray:
        waiting = np.zeros(len(self._action_of), bool)
        waiting[[row for game in games for row in self._turns[game].to_move]] = True
        return waiting

    def _call_games(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], tolerated: Any = ()
    ) -> dict[int, Any]:
        if self.workers:
            parts = ({i: arguments[i] for i in own if i in arguments} for own in self._shares)
            each = self._pool.call("call", ((method, own) if own else None for own in parts))
            answers = {game: answer for own in each for game, answer in own.items()}
        else:
            answers = self._pool.call(method, arguments)
        for game, answer in answers.items():
            if isinstance(answer, BaseException) and not isinstance(answer, tolerated):
                has_begun = method not in ("reset", "first_step")
                self._blame(answer, game, has_begun * (self._turns[game].number + 1))
        return answers

    def _apply(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], tolerated: Any = ()
    ) -> None:
        for game, turn in self._call_games(method, arguments, tolerated).items():
            if isinstance(turn, NotFinite):
                for row in {*self._give_up(game * self._seating.rows_a_game)} & {*self._rows}:
                    self._answers[row] = AgentStep(
                        self._episodes[row].observation, 0.0, False, True, {}
                    )
                    self._faults[row] = turn
                continue
            self._turns[game] = turn
            self._states |= dict.fromkeys([*turn.answers, *dict(turn.others)], turn.state)
            for row, step in turn.answers.items():
                if step.observation is None and step.has_left:
                    step = step._replace(observation=self._episodes[row].observation)
                self._answers[row] = step
            try:
                for row, step in turn.others:
                    self._receive(row, step)
            except BadData as error:
                self._blame(error, game, turn.number)

    def _receive(self, row: int, step: AgentStep) -> None:
        """Take in a step that answers no learning move: an opponent's, or a row's first."""
        if row in self._seats_at:
            self._seats_at[row].receive(row, step)
        elif row < self.size and not step.has_left:
            self._joined[row] = step  # The tracker may have yet to end the row's last episode.
        elif row < self.size:
            self._ended.append(self._so_far(row)._replace(score=step.reward, length=0, metrics={}))
        elif step.has_left:
            self._forget(row)
        else:
            self._episodes[row].begin(step.observation, step.info, step.reward)
            self._write(self._seen, row, step.observation)
            super()._read_mask(row, self._seen, self._masks)

    def _forget(self, row: int) -> None:
        if row in self._seats_at:
            self._seats_at[row].forget(row)
        elif row >= self.size and self._opponents:
            self._opponents.forget(row - self.size)

    def _seen_in(self, game: int) -> list[np.ndarray]:
        for row in (rows := [x for x in self._turns[game].to_move if x not in self._seats_at]):
            self._write(self._seen, row, self._episodes[row].observation)
        return [array[rows] for array in self._seen]

    def _replay(self, game: int, saved: dict[str, Any]) -> bool:
        """Replay a saved game, and return whether it reached the saved observations."""
        log = io.BytesIO(saved["actions"].tobytes())
        with contextlib.suppress(*FAILURES):
            self._apply("reset", {game: (saved["seed"],)})
            for _ in range(saved["rounds"]):
                self._start_episodes()
                like = map(self._action_of.__getitem__, self._turns[game].to_move)
                moves = [np.frombuffer(log.read(x.nbytes), x.dtype).reshape(x.shape) for x in like]
                self._apply("step", {game: ([move.copy() for move in moves],)})
                for row in self._turns[game].answers:
                    seen, reward, _, _, info = self._answers[row]
                    self._episodes[row].add(seen, reward, info)
            self._start_episodes()
            return data_equivalence(self._seen_in(game), list(self.spec.refit(saved["seen"])), True)
        return False


class _View(OpponentView):
    def __init__(self, envs: MultiAgentEnvs) -> None:
        super().__init__(envs)
        self.observation = tuple(array[envs.size :] for array in envs._seen)
        self.mask = None if envs._masks is None else envs._masks[envs.size :]
        self._episodes = envs._episodes[envs.size :]

    def native_observations(self) -> list[Any]:
        return [episode.observation for episode in self._episodes]
