"""The reward and the progress of a fighting game, from both fighters' health and wins."""

from collections.abc import Iterable

_ROUNDS_TO_WIN = 2


def net_damage(before: Iterable[int], now: Iterable[int]) -> float:
    """The damage dealt less the damage taken, from the player's health and the enemy's.

    Between rounds, games refill both bars or empty them at once. Neither is damage.
    """
    before, now = tuple(before), tuple(now)
    if min(before) < 0 or not any(now):
        return 0.0
    taken, dealt = (max(old - max(new, 0), 0) for old, new in zip(before, now, strict=True))
    return float(dealt - taken)


class Fight:
    def __init__(self, health: int, enemy_health: int, rounds_won: int) -> None:
        self.stage, self._health, self._rounds_won = 1, (health, enemy_health), rounds_won

    def follow(self, health: int, enemy_health: int, rounds_won: int) -> float:
        """The reward since the last call. `rounds_won` is in the current match."""
        self.stage += self._rounds_won < _ROUNDS_TO_WIN <= rounds_won
        before, self._health, self._rounds_won = self._health, (health, enemy_health), rounds_won
        return net_damage(before, self._health)
