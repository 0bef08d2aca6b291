"""Infers which players are rivals from the scores of random games."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import FAILURES, UsageError, choose

_NEARLY_ZERO_SUM = 0.1
_BLOCK, _LARGEST, _STANDARD_ERRORS = 25, 12, 2.5
_MOST_GAMES, _GAMES_IF_ZERO_SUM = 200, 20
_MOVES, _MOVES_WITH_NO_REWARD, _MOVES_WITH_ROLES = 2000, 10_000, 20_000

RandomGame = Iterator[tuple[Mapping[int, float], int]]
"""After the reset and each round: every seat's score so far, and how many seats move next."""


class Survey:
    """Plays random games, up to a budget of moves. `games` has the scores after every round."""

    def __init__(self, play: Callable[[int], RandomGame], in_turn: bool, has_roles: bool) -> None:
        """`play` takes a seed."""
        self.games, self._gain_together = list[list[Mapping[int, float]]](), False
        with contextlib.suppress(*FAILURES):  # The run's own games will report the error.
            self._play(play, in_turn, has_roles)

    def shows_rivals(self, in_turn: bool) -> bool:
        """Whether one player's gain is another's loss.

        Players who take turns and never gain or lose together are taken to be rivals too, since
        random play may seldom get as far as a win.
        """
        return (in_turn and not self._gain_together) or are_rivals(self._final_scores())

    def _play(self, play: Callable[[int], RandomGame], in_turn: bool, has_roles: bool) -> None:
        moves, has_rewards = 0, False
        for seed in range(_MOST_GAMES):
            self.games.append([{}])
            for by_seat, moving in play(seed):
                self.games[-1].append(by_seat)
                scores = by_seat.values()
                has_rewards |= any(scores)
                self._gain_together |= sum(x > 0 for x in scores) > 1 or max(scores, default=0) < 0
                most = _MOVES if has_rewards or in_turn else _MOVES_WITH_NO_REWARD
                if moves > (_MOVES_WITH_ROLES if has_roles else most):
                    return
                moves += moving
            may_stop = seed + 1 == _GAMES_IF_ZERO_SUM and not has_roles
            if may_stop and cancel(self._final_scores(), centred=False):
                return

    def _final_scores(self) -> np.ndarray:
        seats = sorted({seat for game in self.games for seat in game[-1]})
        return np.array([[game[-1].get(seat, 0.0) for seat in seats] for game in self.games])


def cancel(table: np.ndarray, centred: bool) -> bool:
    """Whether each game's scores, a row of `table`, sum to about zero.

    With `centred`, each column's mean is subtracted first, which finds constant-sum games. The
    square of the sum is then 0, while for independent scores it averages the sum of their squares.
    The margin allows for the number of games.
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
    """The teams that the setting `teams` names. A role that it leaves out is a team by itself."""
    found = [tuple(choose(x.strip(), roles, "role") for x in team.split("+")) for team in setting]
    named = [role for team in found for role in team]
    if len(set(named)) < len(named):
        raise UsageError(f"teams={','.join(setting)} names a role twice. Each is in one team.")
    return *found, *((role,) for role in roles if role not in named)


def teams(
    games: Sequence[np.ndarray], seats: Mapping[str, list[int]], in_turn: bool
) -> tuple[tuple[str, ...], ...]:
    """Each role joins the first team in which it has no rival.

    Each of `games` has the scores so far, by round and seat. `seats` lists each role's seats.
    """

    is_contest = are_rivals(np.array([game[-1] for game in games]))

    def compete(*roles: str) -> bool:
        pairs = [np.stack([x[:, seats[role]].mean(1) for role in roles], 1) for x in games]
        every, ends = np.concatenate(pairs), np.array([pair[-1] for pair in pairs])
        if in_turn and not (every.prod(1) > 0).any():  # They never gain or lose together.
            return True
        # In a zero-sum game of many players, any two scores look nearly independent.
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
    """Sign tests of whether one role's reward falls as the other's rises, when both get one.

    One test covers all the rounds. The others cover only each role's largest changes in reward,
    which finds a rare capture among shaping rewards. Successive rounds are correlated, so a block
    of rounds counts as one sample.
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
