"""Who plays against whom, from the scores of random games."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError, choose

_NEARLY_ZERO_SUM = 0.1
_BLOCK, _LARGEST, _STANDARD_ERRORS = 25, 12, 2.5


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


def are_rivals(table: np.ndarray) -> bool:
    return cancel(table, centred=False) or cancel(table, centred=True)


def declared(setting: Sequence[str], roles: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """From the setting `teams`. A role that it leaves out is a team by itself."""
    found = [tuple(choose(x.strip(), roles, "role") for x in team.split("+")) for team in setting]
    named = [role for team in found for role in team]
    if len(set(named)) < len(named):
        raise UsageError(f"teams={','.join(setting)} names a role twice. Each is in one team.")
    return *found, *((role,) for role in roles if role not in named)


def teams(
    games: Sequence[np.ndarray], seats: Mapping[str, list[int]], in_turn: bool
) -> tuple[tuple[str, ...], ...]:
    """Each role joins the first team in which it has no rival.

    A game is its scores so far, by round and seat. `seats` are those of each role.
    """

    is_contest = are_rivals(np.array([game[-1] for game in games]))

    def compete(*roles: str) -> bool:
        pairs = [np.stack([x[:, seats[role]].mean(1) for role in roles], 1) for x in games]
        every, ends = np.concatenate(pairs), np.array([pair[-1] for pair in pairs])
        if in_turn and not (every.prod(1) > 0).any():  # They never gain or lose together.
            return True
        # Among many who all compete, any two look nearly independent.
        if is_contest and not (np.allclose(*every.T) or _rise_together(ends)):
            return True
        return are_rivals(ends) or _are_opposed(pairs)

    found = list[list[str]]()
    for role in seats:
        team = next((x for x in found if not any(compete(role, other) for other in x)), [])
        found += [] if team else [team]
        team.append(role)
    return tuple(map(tuple, found))


def _rise_together(ends: np.ndarray) -> bool:
    products = (ends - ends.mean(0)).prod(1)
    return bool(products.sum() > _STANDARD_ERRORS * np.linalg.norm(products))


def _are_opposed(games: Sequence[np.ndarray]) -> bool:
    """Sign tests of whether, when two are both paid, one's reward falls as the other's rises.

    One is of all the rounds, and one of the largest changes in each role's reward, which finds a
    rare capture among shaping rewards. Successive rounds are alike, so a block counts once.
    """
    votes, largest = list[float](), (list[Any](), list[Any]())
    for scores in games:
        rewards: Any = np.diff(scores, axis=0, prepend=0).round(9)
        changes = np.diff(rewards, axis=0, prepend=0).round(9) * rewards.all(1)[:, None]
        for block in np.split(changes, range(_BLOCK, len(changes), _BLOCK)):
            agree = np.sign(block).prod(1)
            votes.append(np.sign(agree.sum()))
            for own, sizes in zip(largest, np.abs(block).T, strict=True):
                own.append((sizes.max(), len(votes), agree[sizes.argmax()]))
    polls = votes, *([vote for *_, vote in sorted(own)[-_LARGEST:]] for own in largest)
    return any(sum(poll) < -_STANDARD_ERRORS * np.linalg.norm(poll) for poll in polls)
