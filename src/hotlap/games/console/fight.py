"""The reward and the progress of a fighting game, from both fighters' health and wins."""

_ROUNDS_TO_WIN = 2


class Fight:
    def __init__(self) -> None:
        self.stage = 1
        self._health = (0, 0)
        self._wins: int | None = None

    def reward(self, health: int, enemy_health: int) -> float:
        """The damage dealt less the damage taken since the last frame.

        Between rounds, games refill both bars or empty them at once. Neither is damage.
        """
        before, now = self._health, (max(health, 0), max(enemy_health, 0))
        self._health = now
        if not all(before) or not any(now):
            return 0.0
        taken, dealt = (max(old - new, 0) for old, new in zip(before, now, strict=True))
        return float(dealt - taken)

    def count(self, rounds_won: int) -> None:
        """`rounds_won` is in the current match."""
        if self._wins is not None and self._wins < _ROUNDS_TO_WIN <= rounds_won:
            self.stage += 1
        self._wins = rounds_won
