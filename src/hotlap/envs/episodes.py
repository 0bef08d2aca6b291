"""The score, the length and the user's metrics of an episode, added up step by step."""

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.errors import UsageError, suggest
from hotlap.spaces.fields import LARGEST, BadData, NotFinite

_REDUCTIONS = ("last", "sum", "mean", "max")
_SEVERAL = re.compile("(?:{})\\s*[,;]\\s*".format("|".join(f"(?<=:{how})" for how in _REDUCTIONS)))
_RESERVED = ("return", "length", "blow_ups", "blow_up_rate")

COMMON = 0.1
"""Blow-ups stop a run if they end more than this share of its episodes."""


class Episode(NamedTuple):
    """One episode. `metrics` holds only those that the environment reported in it."""

    env: int
    score: float
    length: int
    metrics: dict[str, float]
    outcome: int | None = None
    """Against an opponent: 1 for a win, 0 for a draw and -1 for a loss."""
    blow_up: str | None = None
    """If a non-finite number ended the episode: a message that says which, and where."""


class Metric(NamedTuple):
    """A number from `info`, reduced over an episode."""

    name: str
    key: str
    reduction: str

    def fold(self, total: Any, value: Any, count: Any, xp: Any = np) -> Any:
        """The total with `value` as its `count`-th, in the array library `xp`."""
        match self.reduction:
            case "sum":
                return total + value
            case "mean":
                return total + (value - total) / count
            case "max":
                return xp.where(count == 1, value, xp.maximum(total, value))
        return value

    @property
    def absent(self) -> float:
        """An event that never happened sums to 0 and has no mean."""
        return 0.0 if self.reduction == "sum" else math.nan

    def column(self, episodes: Iterable[Episode]) -> list[float]:
        return [episode.metrics.get(self.name, self.absent) for episode in episodes]


def parse_metrics(texts: Iterable[str]) -> tuple[Metric, ...]:
    """Read `KEY:last|sum|mean|max`. A metric is named by its key, if that is enough."""
    pairs = list(dict.fromkeys(_split(one) for text in texts for one in _SEVERAL.split(text)))
    uses = collections.Counter([*_RESERVED, *(key for key, _ in pairs)])
    return tuple(Metric(key if uses[key] == 1 else f"{key}:{how}", key, how) for key, how in pairs)


def _split(text: str) -> tuple[str, str]:
    key, _, reduction = map(str.strip, text.rpartition(":"))
    if re.search(rf":({'|'.join(_REDUCTIONS)})\b", key):
        raise UsageError(f"{text!r} looks like several metrics. Put a comma between them.")
    if not key or reduction not in _REDUCTIONS:
        raise UsageError(
            f"The metric {text!r} must be a key of info and how to reduce it over an episode, "
            f"as in success:last. {suggest(reduction, _REDUCTIONS)}"
        )
    return key, reduction


def mean_of_reported(column: Sequence[float]) -> float | None:
    reported = [value for value in column if not math.isnan(value)]
    return float(np.mean(reported)) if reported else None


class RunningEpisode:
    """One environment's totals so far, and the `observation` and `info` that it last gave."""

    def __init__(self, env: int, metrics: Sequence[Metric]) -> None:
        self.env, self._metrics = env, metrics
        self.begin(None, {})

    def begin(self, observation: Any, info: Mapping[str, Any], score: float = 0.0) -> None:
        self.observation, self.info, self.score, self.length = observation, info, score, 0
        self._totals: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def add(self, observation: Any, reward: Any, info: Mapping[str, Any]) -> float:
        """Count a step. Returns its reward, checked."""
        self.observation, self.info = observation, info
        if not (isinstance(reward, float) and abs(reward := float(reward)) < LARGEST):
            reward = finite_number(reward, "the reward")
        for metric in self._metrics:
            if (value := info.get(metric.key)) is not None:
                name, value = metric.name, finite_number(value, f"info[{metric.key!r}]")
                count = self._counts[name] = self._counts.get(name, 0) + 1
                self._totals[name] = float(metric.fold(self._totals.get(name, 0.0), value, count))
        self.score += reward
        self.length += 1
        return reward

    def so_far(self) -> Episode:
        return Episode(self.env, self.score, self.length, self._totals.copy())


def finite_number(value: Any, name: str) -> float:
    """`value` as a float that float32 can hold."""
    if not isinstance(value, float):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "fiub":
            raise BadData(f"{name} must be one number, but it is {value!r}")
        value = array.item()
    if not -LARGEST < value < LARGEST:
        raise NotFinite(f"{name} is {value}")
    return float(value)
