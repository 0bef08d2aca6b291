"""Random first moves, so that two players who always choose the same play many games."""

import copy

import numpy as np

from hotlap.core.seeds import generator
from hotlap.envs.base import Envs, Step
from hotlap.policy.episodes import Player
from hotlap.policy.scores import Scores

_MOST_MOVES, _CHANCE = 4, 0.5


def opening_moves(scores: Scores) -> int:
    """A third of a player's moves in such games, within limits."""
    return min(max(round(scores.means()["length"] / 3), 1), _MOST_MOVES)


class RandomOpening(Player):
    """Each of a player's first `moves` is as likely as not to be replaced by a random one."""

    def __init__(self, player: Player, moves: int, seed: int, side: int) -> None:
        self._player, self._moves, self._rng = player, moves, generator(seed, "baseline", 2, side)

    def __copy__(self) -> "RandomOpening":
        """For its teammates' seats, which have a recurrent state of their own."""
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
