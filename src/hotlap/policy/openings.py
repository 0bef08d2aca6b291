"""Random first moves, so that two deterministic players do not repeat one game."""

import copy

import numpy as np

from hotlap.core.seeds import generator
from hotlap.envs.base import Envs, Step
from hotlap.policy.episodes import Player
from hotlap.policy.scores import Scores

_MOST_MOVES, _CHANCE = 4, 0.5


def opening_moves(scores: Scores) -> int:
    """The length of the opening: a third of a player's moves in these games, from 1 to 4."""
    return min(max(round(scores.means()["length"] / 3), 1), _MOST_MOVES)


class RandomOpening(Player):
    """Replaces each of a player's first `moves` by a random one, with probability one half."""

    def __init__(self, player: Player, moves: int, seed: int, side: int) -> None:
        self._player, self._moves, self._rng = player, moves, generator(seed, "baseline", 2, side)

    def __copy__(self) -> "RandomOpening":
        """A copy for teammates' seats, which need their own recurrent state."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _player=copy.copy(self._player))
        return other

    def begin(self, envs: Envs) -> None:
        self._player.begin(envs)
        self._made = np.zeros(envs.size, int)

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        actions = self._player.act(envs, playing)
        replaced = (self._made < self._moves) & (self._rng.random(envs.size) < _CHANCE)
        actions[replaced] = envs.random_actions(self._rng)[replaced]
        self._made += playing
        return actions

    def observe(self, step: Step) -> None:
        self._player.observe(step)

    def forget(self, row: int) -> None:
        self._player.forget(row)
