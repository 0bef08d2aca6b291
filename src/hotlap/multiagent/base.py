"""What a batch of games does, whether PettingZoo or JAX steps them."""

import abc
import copy
from collections.abc import Callable
from typing import Any

from hotlap.envs.base import GAMES_TO_JUDGE, Envs
from hotlap.envs.rendering import Clip


class GameBatch(Envs):
    """Each row is one seat of a game. The other seats play at random until opponents are seated."""

    def _set_players(self, players: int, self_play: bool, has_rivals: bool, pool_size: int) -> None:
        """With `self_play` the rows' role plays itself. `has_rivals` also counts other roles."""
        self._players, self._competes, self._earlier_games = players, has_rivals, list[int]()
        self.has_rivals_within, self.pool_size = self_play, pool_size * self_play
        if has_rivals:
            self.defaults = {"eval_episodes": GAMES_TO_JUDGE}
        self.seat_opponents(None)

    @abc.abstractmethod
    def _opponent_view(self) -> "OpponentView | None":
        """None if the spaces are not known yet."""

    @abc.abstractmethod
    def _game_hashes(self) -> list[int]:
        """One for each game since the last reset. Games with equal moves and scores are equal."""

    def seat_partners(self, player: Any) -> None:
        self.seat_opponents(None if self.has_rivals_within else copy.copy(player))

    def seat_opponents(self, opponents: Any, are_rivals: bool = False) -> None:
        self._opponents, self.has_rivals = opponents, are_rivals or self._competes
        if opponents and (view := self._opponent_view()):
            opponents.begin(view)

    def has_repeated_itself(self) -> bool:
        games = self._earlier_games + self._game_hashes()
        return len(set(games)) <= self._players < len(games) / 2


class OpponentView:
    """The opponents' seats, with the attributes of `Envs` that a player reads."""

    random_actions: Any = Envs.random_actions

    def __init__(self, envs: Envs) -> None:
        self.name, self.spec, self.size = envs.name, envs.spec, envs.opponent_seats


class MoveRecorder:
    """Keeps a frame of every move, whoever made it, if it `is_on`. `draw` renders the game."""

    def __init__(self, is_on: bool) -> None:
        self._is_on, self.clips = is_on, list[Clip]()

    def record(self, draw: Callable[[], Clip]) -> None:
        if self._is_on:
            self.clips.append(draw())

    def take(self, draw: Callable[[], Clip]) -> Clip:
        """The frames since the last call, or the present frame if there are none."""
        clips, self.clips = self.clips or [draw()], []
        return Clip([frame for clip in clips for frame in clip.frames], clips[0].rate)
