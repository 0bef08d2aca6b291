"""Maps a game's agents to batch rows, and sums each agent's rewards between its turns."""

import contextlib
import copy
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.errors import FAILURES, UsageError
from hotlap.envs import copies
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.source import Source
from hotlap.multiagent.base import MoveRecorder
from hotlap.multiagent.rounds import MOST_ROUNDS, AgentUpdate, Round, Simultaneous, TurnBased
from hotlap.multiagent.seating import Seating, as_played
from hotlap.spaces.fields import BadData

_GAMES_FOR_FIRST_STEP = 100


class AgentStep(NamedTuple):
    """What an agent gets when it is to move, or when it leaves, perhaps with no observation."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]

    @property
    def has_left(self) -> bool:
        return self.terminated or self.truncated


class GameState(NamedTuple):
    """The result of a reset or a round, by row. The game is over if `to_move` is empty.

    `answers` are the steps that follow the moves of learning rows, and `others` are all the rest.
    `number` counts the rounds in which a learning row moved. `scores` are the returns so far, and
    `digest` is a checksum of the moves.
    """

    answers: dict[int, AgentStep]
    others: list[tuple[int, AgentStep]]
    to_move: list[int]
    scores: dict[int, float]
    has_played: bool = True
    number: int = 0
    digest: int = 0
    state: Any = None

    def outcome(self, row: int, team_at: Callable[[int], Hashable]) -> int:
        """A team's score is the mean of its members'."""
        teams = defaultdict(list)
        for other, score in self.scores.items():
            teams[team_at(other)].append(score)
        own = statistics.fmean(teams.pop(team_at(row), [0.0]))
        best = max(map(statistics.fmean, teams.values()), default=0.0)
        return 0 if math.isclose(own, best, abs_tol=1e-12) else 1 if own > best else -1


class Game:
    """One game. The seed of each reset decides which agents take the learning rows."""

    def __init__(self, env: Any, source: Source, seating: Seating, index: int) -> None:
        env, self._source, self._seating = as_played(env), source, seating
        self.rounds = TurnBased(env) if seating.takes_turns else Simultaneous(env, seating)
        self._env = self.rounds.env
        self._rows, self._recorder = seating.rows_of(index), MoveRecorder(source.renders)
        self._others = seating.rows_of_others(index)
        self._is_team = sum(row < seating.size for row in self._rows) > 1
        self._stops_with_its_row = not (self._is_team or seating.awaits_returns)

    def reset(self, seed: int, to_the_end: bool = False) -> GameState:
        """With `to_the_end`, the episode of a row that learns lasts until the game is over."""
        rows, players = self._rows, self._seating.players
        first = -seed % players if self._seating.size else 0
        self._seats = rows[first:players] + rows[:first] + rows[players:]
        self._row_of = dict(zip(self._seating.agents, self._seats, strict=False)) | self._others
        self._scores, self._pending = defaultdict[int, float](float), defaultdict[int, float](float)
        self._before_seated = defaultdict[Any, float](float)
        self._moved, self._in_play, self._gone, self._out = (set[Any]() for _ in range(4))
        self._to_the_end, self._held, self._has_played = to_the_end, dict[int, AgentUpdate](), False
        self._seed, self._log, self._digest, self._state = seed, bytearray(), 0, None
        self._rounds = self._turns = self._rounds_waited = 0
        return self._turn(self.rounds.reset(seed))

    def step(self, actions: Sequence[np.ndarray]) -> GameState:
        """`actions` has a decoded action, as a batch of one, for each row that is to move."""
        self._log += (raw := b"".join([action.tobytes() for action in actions]))
        self._digest, role_at = zlib.crc32(raw, self._digest), self._seating.role_at
        pairs = zip(self._to_move.items(), actions, strict=True)
        moves = {agent: role_at(row).actions.first(action) for (row, agent), action in pairs}
        own = {row: agent for row, agent in self._to_move.items() if row < self._seating.size}
        self._moved.update(own)
        self._rounds, self._turns = self._rounds + 1, self._turns + bool(own)
        self._rounds_waited = 0 if own else self._rounds_waited + 1
        found = self.rounds.step(moves)
        if self._is_team:
            # A team's rows step together, so one that waits has its episode truncated.
            for agent in {*own.values()} - {update.agent for update in found.updates}:
                found.add_update(agent, None, False, True, {})
        return self._turn(found)

    def step_at_random(self, turn: GameState, rng: np.random.Generator) -> GameState:
        """Take random legal moves. No learning row may have moved in `turn`."""
        steps, moves = dict(turn.others), []
        for row in turn.to_move:
            role, step = self._seating.role_at(row), steps[row]
            moves.append(role.random_move(rng, role.legal(step.observation, step.info)))
        return self.step(moves)

    def first_step(self, seed: int) -> AgentStep:
        """The learning role's first step. Other roles move at random until it has one."""
        rng, seating = np.random.default_rng(0), self._seating
        for game in range(_GAMES_FOR_FIRST_STEP):
            if not (turn := self.reset(seed + game)).others:
                raise UsageError(f"{self._source.label} has no agents after a reset.")
            while (
                not (own := [x for row, x in turn.others if row < seating.total]) and turn.to_move
            ):
                turn = self.step_at_random(turn, rng)
            if own:
                self._recorder.clips.clear()
                return next((step for step in own if not step.has_left), own[0])
        raise UsageError(
            f"The role {seating.role.name} had no move in {_GAMES_FOR_FIRST_STEP} random games."
        )

    def render(self) -> Clip:
        return self._recorder.take(self._draw)

    def save(self) -> dict[str, Any]:
        actions = np.frombuffer(bytes(self._log), np.uint8)
        return {"seed": self._seed, "rounds": self._rounds, "actions": actions}

    def _draw(self) -> Clip:
        return clip_of(self._env, self._source.label)

    def _turn(self, found: Round) -> GameState:
        for agent, reward in found.rewards.items():
            self._add_reward(agent, reward)
        updated = [update.agent for update in found.updates]
        unlisted = sorted(self._in_play.difference(self._env.agents, updated), key=str)
        turn, self._to_move = GameState({}, [], [], {}), dict[int, Any]()
        dropped = [AgentUpdate(agent, None, True, False, {}) for agent in unlisted]
        for update in *dropped, *found.updates:
            self._apply_update(update, turn)
        self._to_move = {} if self._is_abandoned() else dict(sorted(self._to_move.items()))
        while self._held and not self._to_move:
            self._emit_step(*self._held.popitem(), turn)
        self._recorder.record(self._draw)
        if self._seating.has_state and not all(update.terminated for update in found.updates):
            # A game that is over need have no state. The one before then stands in for it.
            with contextlib.suppress(*() if self._to_move else FAILURES):
                state = self._env.state()
                self._state = self._state if state is None and not self._to_move else state
        so_far = dict(self._scores), self._has_played, self._turns, self._digest, self._state
        return GameState(turn.answers, turn.others, list(self._to_move), *so_far)

    def _add_reward(self, agent: Any, reward: float) -> None:
        if reward and agent in self._row_of:
            self._scores[self._row_of[agent]] += reward
            self._pending[self._row_of[agent]] += reward
        elif reward:
            self._before_seated[agent] += reward

    def _apply_update(self, update: AgentUpdate, turn: GameState) -> None:
        agent, has_left = update.agent, update.terminated or update.truncated
        if (has_left and agent in self._gone) or (row := self._seat(agent)) in self._out:
            return
        learns = row < self._seating.size
        self._scores.setdefault(row, 0.0)
        self._has_played |= learns
        self._held.pop(row, None)
        if learns and self._turns == self._source.max_episode_steps:
            update = update._replace(observation=copy.deepcopy(update.observation), truncated=True)
            self._out.add(row)
        if learns and has_left and self._to_the_end:
            self._held[row] = update
        else:
            self._emit_step(row, update, turn)
            if learns and has_left and self._stops_with_its_row:
                self._out.add(row)
        if has_left or row in self._out:
            self._in_play.discard(agent)
            self._gone.add(agent)
            if not self._seating.agents:
                del self._row_of[agent]
        else:
            self._in_play.add(agent)
            self._gone.discard(agent)
            self._to_move[row] = agent

    def _seat(self, agent: Any) -> int:
        """With no `possible_agents`, a newcomer takes the first seat that is free."""
        if agent not in self._row_of:
            name, taken = self._source.label, {*self._row_of.values()}
            if self._seating.agents:
                raise UsageError(f"{agent!r} is not among {name}'s possible_agents.")
            if len(taken) == len(self._seats):
                raise UsageError(
                    f"{name} has more than {len(taken):,} agents at once, far more than in random "
                    "play. List them all in its possible_agents."
                )
            self._seating.admit(self._env, agent)
            self._row_of[agent] = next(row for row in self._seats if row not in taken)
            self._add_reward(agent, self._before_seated.pop(agent, 0.0))
        return self._row_of[agent]

    def _emit_step(self, row: int, update: AgentUpdate, turn: GameState) -> None:
        step = AgentStep(update.observation, self._pending.pop(row, 0.0), *update[2:])
        if row in self._moved:
            turn.answers[row] = step
            self._moved.remove(row)
        else:
            turn.others.append((row, step))

    def _is_abandoned(self) -> bool:
        """Whether to abandon the game, because no learning agent is in it or is expected back."""
        if self._rounds_waited > MOST_ROUNDS:
            raise BadData(f"an agent has not been asked to move for {MOST_ROUNDS:,} turns")
        seating, limit = self._seating, self._source.max_episode_steps
        is_done = bool(self._out) or (self._turns == limit and self._has_played)
        patience = min(
            (limit or MOST_ROUNDS) * (len(seating.everyone) or seating.players), MOST_ROUNDS
        )
        is_done = (is_done and not self._held) or self._rounds_waited >= patience
        return is_done and all(self._row_of[agent] >= seating.size for agent in self._in_play)


class GamePool:
    """Several games in one process. If a game raises, its exception is returned as its result."""

    def __init__(self, source: Source, seating: Seating, games: range) -> None:
        self.name, self._games = source.label, dict[int, Game]()
        self._envs = copies.build(self, source.build, len(games))
        for index, env in zip(games, self._envs, strict=True):
            self._games[index] = Game(env, source, seating, index)

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for game, own in arguments.items():
            try:
                answers[game] = getattr(self._games[game], method)(*own)
            except FAILURES as error:
                answers[game] = error
        return answers

    def close(self) -> None:
        copies.close(self, self._envs)
