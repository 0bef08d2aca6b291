"""The seats of another role, with the attributes of `Envs` that its player reads."""

from typing import Any

import numpy as np

from hotlap.multiagent.games import AgentStep
from hotlap.multiagent.roles import Role
from hotlap.spaces.observations import Observations
from hotlap.spaces.spec import Spec


class RoleSeats:
    """One role's seats in all the games. With no `player`, they play at random.

    The player reads the game's own observations, and converts them by its own spec.
    """

    player: Any = None
    mask: np.ndarray | None = None

    def __init__(self, name: str, role: Role, rows: range) -> None:
        self.name, self.size, self.rows = f"{name}'s role {role.name}", len(rows), rows
        self.spec, self._role = Spec(Observations(()), role.actions), role
        self.actions = role.actions.decode(role.actions.zeros(self.size))
        self._seen: list[Any] = [None] * self.size

    def seat(self, player: Any) -> None:
        self.player = player
        if player:
            player.begin(self)

    def receive(self, row: int, step: AgentStep) -> None:
        if step.has_left:
            return self.forget(row)
        self._seen[row - self.rows.start] = step.observation
        if (legal := self._role.legal(step.observation, step.info)) is not None:
            self.mask = np.ones((self.size, legal.size), bool) if self.mask is None else self.mask
            self.mask[row - self.rows.start] = legal[0]
        return None

    def forget(self, row: int) -> None:
        if self.player:
            self.player.forget(row - self.rows.start)

    def choose(self, waiting: np.ndarray, rng: np.random.Generator) -> None:
        """Fill in `actions` for the seats that are to move. `waiting` covers every role."""
        if (asked := waiting[self.rows.start : self.rows.stop]).any():
            theirs = self.player.act(self, asked) if self.player else self.random_actions(rng)
            self.actions[asked] = theirs[asked]

    def native_observations(self) -> list[Any]:
        return self._seen

    def random_actions(self, rng: np.random.Generator) -> np.ndarray:
        return self.spec.actions.decode(self.spec.actions.random(rng, self.size, self.mask))
