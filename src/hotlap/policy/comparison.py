"""Comparison of configurations, each with one or more seeds, on the same episodes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotlap.policy.scores import Interval, Scores, student

TOO_FEW = "A verdict needs 10 episodes or more, and where there are several seeds, 3 or more."


def difference(first: Any, second: Any = None) -> Interval:
    """The mean of `first` minus that of `second`. Each is an array of (seeds, episodes).

    Seeds and episodes are crossed random effects. The interval includes the variance between each
    side's seeds, and the remaining variance of the difference between episodes. The degrees of
    freedom are Satterthwaite's. A side with one seed counts as a fixed policy.
    """
    sides = [np.asarray(first, float)] + ([] if second is None else [-np.asarray(second, float)])
    by_episode = sum(side.mean(0) for side in sides)
    mean, episodes = float(np.mean(by_episode)), len(sides[0][0])
    several = [side for side in sides if len(side) > 1]
    parts = [(side.mean(1).var(ddof=1) / len(side), len(side) - 1) for side in several]
    if episodes > 1:
        # The noise of single episodes is in the spread of the seeds' means already.
        counted = sum((x - x.mean(0)).var(1, ddof=1).sum() / (len(x) - 1) / len(x) for x in several)
        parts.append((max(np.var(by_episode, ddof=1) - counted, 0) / episodes, episodes - 1))
    margin = variance = sum(part for part, _ in parts) if episodes > 1 else math.nan
    if variance > 0:
        freedom = 1 / sum((part / variance) ** 2 / own for part, own in parts)
        margin = student(int(freedom + 1e-6)) * math.sqrt(variance)
    return Interval(mean, float(mean - margin), float(mean + margin))


def is_enough(*sides: Any) -> bool:
    """Whether there is enough data to name a winner. With less, outcomes often agree by chance."""
    return all(len(side) != 2 and len(side[0]) >= 10 for side in sides)


@dataclasses.dataclass(frozen=True)
class Contender:
    """A run, a folder of seeds or a baseline. `seeds` has the scores of each of its policies."""

    name: str
    seeds: Sequence[Scores]
    names: Sequence[str] = ()
    """The name of each of `seeds`: for a folder, the paths of its runs."""

    @property
    def returns(self) -> list[list[float]]:
        return [scores.returns for scores in self.seeds]

    @property
    def score(self) -> Interval:
        if len(self.seeds) == 1:
            return Interval(*self.seeds[0].estimate[:3])
        return difference(self.returns)

    def over(self, other: "Contender") -> Interval:
        """This contender's mean return minus the other's."""
        return difference(self.returns, other.returns)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `evaluate` returns for several runs."""

    runs: Sequence[Contender]
    baseline: Contender | None = None

    @property
    def contenders(self) -> list[Contender]:
        """The baseline, if any, and the runs. The others are measured against the first."""
        return [*filter(None, [self.baseline]), *self.runs]

    @property
    def closest(self) -> tuple[Contender, Contender]:
        """The leader of several, and the contender over which its lead is least certain."""
        leader, *others = sorted(self.contenders, key=lambda each: -each.score.mean)
        return leader, min(others, key=lambda each: leader.over(each).low)

    @property
    def winner(self) -> str | None:
        """The contender that is significantly better than every other, if there is one."""
        if len(self.contenders) < 2 or not self.is_enough:
            return None
        leader, rival = self.closest
        return leader.name if leader.over(rival).low > 0 else None

    @property
    def is_enough(self) -> bool:
        return is_enough(*(each.returns for each in self.contenders))
