"""Who plays against whom, from the scores of random games."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

_NEARLY_ZERO_SUM = 0.1
_BLOCK, _STANDARD_ERRORS = 25, 2.5


def cancel(table: np.ndarray, centred: bool) -> bool:
    """Whether the scores in each row, a game's, do so: as they are, or less each column's mean.

    The square of their sum is 0 in a constant-sum game, and on average the sum of their
    squares if they are independent. The margin allows for the number of games.
    """
    margin = math.exp(-5 / math.sqrt(len(table) - 2)) if len(table) > 2 else 0
    if centred:
        table = (table - table.mean(0)).round(9)
    else:
        margin = min(max(margin, 1e-10), _NEARLY_ZERO_SUM)
    return bool(np.square(table.sum(1)).sum() < margin * np.square(table).sum())


def teams(
    games: Sequence[np.ndarray], seats: Mapping[str, list[int]], in_turn: bool
) -> tuple[tuple[str, ...], ...]:
    """Each role joins the first team in which it has no rival.

    A game is its scores so far, by round and seat. `seats` are those of each role.
    """

    def are_rivals(*roles: str) -> bool:
        pairs = [np.stack([x[:, seats[role]].mean(1) for role in roles], 1) for x in games]
        every, ends = np.concatenate(pairs), np.array([pair[-1] for pair in pairs])
        if in_turn and not (every.prod(1) > 0).any():  # They never gain or lose together.
            return True
        return cancel(ends, False) or cancel(ends, True) or _are_opposed(pairs)

    found = list[list[str]]()
    for role in seats:
        team = next((x for x in found if not any(are_rivals(role, other) for other in x)), [])
        found += [] if team else [team]
        team.append(role)
    return tuple(map(tuple, found))


def _are_opposed(games: Sequence[np.ndarray]) -> bool:
    """A sign test of whether, when two are both paid, one's reward falls as the other's rises.

    This finds a rare capture among the larger rewards that each earns by itself. Successive
    rounds are alike, so a block of them counts once.
    """
    votes = list[float]()
    for scores in games:
        rewards = np.diff(scores, axis=0, prepend=0).round(9)
        changes = np.diff(rewards, axis=0, prepend=0).round(9)
        agree = np.sign(changes).prod(1) * rewards.all(1)
        votes += np.sign(np.add.reduceat(agree, range(0, len(agree), _BLOCK))).tolist()
    return sum(votes) < -_STANDARD_ERRORS * math.sqrt(sum(map(abs, votes)))
