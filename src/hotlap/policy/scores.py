"""The results of an evaluation, and the comparison of two."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.terminal import number, numbers
from hotlap.envs.episodes import mean_of_reported

_Z = 1.959964
_ENOUGH_TO_BOUND = 10


class Interval(NamedTuple):
    """A mean, and its 95% confidence interval."""

    mean: float
    low: float
    high: float


class Estimate(NamedTuple):
    """A mean over `samples` values, with Student's 95% interval: NaN for a single value."""

    mean: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, values: Any) -> "Estimate":
        mean, count = float(np.mean(values)), len(values)
        error = np.std(values, ddof=1) / math.sqrt(count) if count > 1 else math.nan
        margin = float(student(max(count - 1, 1)) * error)
        return cls(mean, mean - margin, mean + margin, count)

    @classmethod
    def of_returns(cls, values: Sequence[float]) -> "Estimate":
        """Wilson's interval for two-valued returns; else Student's, clipped to the values seen."""
        plain, low, high = cls.of(values), min(values), max(values)
        is_enough = len(values) >= _ENOUGH_TO_BOUND
        if len(values) > 1 and set(values) <= {0, 1}:
            low, high = 0, 1
        elif not is_enough:
            return plain
        if low == high or not set(values) <= {low, high}:
            return plain._replace(low=max(plain.low, low), high=min(plain.high, high))
        _, *shares = _wilson(values.count(high), len(values))
        low, high = (low + share * (high - low) for share in shares)
        return plain._replace(low=low, high=high)

    def describe(self, unit: str = "episode") -> str:
        if self.samples == 1:
            return f"{number(self.mean)} (one {unit}, so no interval)"
        interval = f"95% interval {number(self.low)} to {number(self.high)}"
        return f"{number(self.mean)} ({interval}, {self.samples:,} {unit}s)"


@functools.cache
def student(freedom: int) -> float:
    """The 97.5th percentile of Student's t. Importing SciPy for it would take half a second."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 20_001)
    density = np.cos(angles) ** (freedom - 1)
    mass = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles))


def _wilson(count: int, total: int) -> Interval:
    """Wilson's interval of a proportion, which is valid also at 0 and at 1."""
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    return Interval(count / total, max(centre - margin, 0), min(centre + margin, 1))


@dataclasses.dataclass(frozen=True)
class Scores:
    """A value for each episode, in the order of their seeds.

    A metric is NaN in an episode that did not report it. `cut` holds the indices of the episodes
    that were cut short. `baseline` holds another player's scores on the same episodes.
    """

    returns: list[float]
    lengths: list[int]
    metrics: dict[str, list[float]]
    cut: list[int]
    baseline: "Scores | None" = None
    outcomes: list[int] = dataclasses.field(default_factory=list)
    """Against an opponent: 1 for a win, 0 for a draw and -1 for a loss."""

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std(self) -> float:
        return float(np.std(self.returns))

    @property
    def estimate(self) -> Estimate:
        return Estimate.of_returns(self.returns)

    @property
    def difference(self) -> Interval | None:
        """These returns minus the baseline's, episode by episode, with Student's t interval."""
        if self.baseline is None:
            return None
        return Interval(*Estimate.of(np.subtract(self.returns, self.baseline.returns))[:3])

    def joined(self, later: "Scores") -> "Scores":
        metrics = {name: column + later.metrics[name] for name, column in self.metrics.items()}
        cut = self.cut + [len(self.returns) + index for index in later.cut]
        both = self.returns + later.returns, self.lengths + later.lengths
        return Scores(*both, metrics, cut, outcomes=self.outcomes + later.outcomes)

    def shares(self) -> dict[str, Interval]:
        """The fractions of wins, draws and losses, if there was an opponent."""
        kinds = {"wins": 1, "draws": 0, "losses": -1} if self.outcomes else {}
        return {k: _wilson(self.outcomes.count(x), len(self.outcomes)) for k, x in kinds.items()}

    def describe(self) -> str:
        others = {name: mean for name, mean in self.means().items() if name != "return"}
        return f"return {self.estimate.describe()}, {numbers(others)}"

    def columns(self) -> dict[str, Sequence[float]]:
        return {"return": self.returns, "length": self.lengths, **self.metrics}

    def means(self) -> dict[str, float]:
        """The mean return, length and metrics. A metric that no episode reported is left out."""
        means = {name: mean_of_reported(column) for name, column in self.columns().items()}
        means |= {name: share.mean for name, share in self.shares().items() if name not in means}
        return {name: mean for name, mean in means.items() if mean is not None}
