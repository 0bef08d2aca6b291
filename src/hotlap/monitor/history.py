"""What a run has done: its counts, its latest returns, and the sums for its next row of metrics."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import RunError
from hotlap.envs.episodes import COMMON, Metric
from hotlap.monitor.runner import LATEST_EPISODES, Progress, Tally

_BLOW_UP_WINDOW = 1000
_BLOW_UPS, _RATE = "episode/blow_ups", "episode/blow_up_rate"


@dataclasses.dataclass
class History:
    """Plain data, so that a checkpoint can hold it as it is."""

    step: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0.0
    reached: str | None = None
    """The `stop_at` that an evaluation has met."""
    episode_length: float = 0.0
    """The mean episode length in the last row that had one."""
    eval_steps: int = 0
    eval_episodes: int = 0
    """The number of episodes in the last evaluation."""
    recent_returns: list[float] = dataclasses.field(default_factory=list)
    reported_metrics: list[str] = dataclasses.field(default_factory=list)
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    sums: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def add(self, progress: Progress, metrics: Sequence[Metric], seconds: float) -> None:
        tally = progress.tally or Tally.of(progress.episodes, metrics)
        self.step += progress.steps
        self.updates += progress.updates
        self.episodes += int(tally.sound.sum() + tally.blow_ups.sum())
        self.seconds += seconds
        for worker, own in progress.by_worker:
            name = f"worker/{worker}/steps"
            self.latest[name] = self.latest.get(name, 0) + own.steps
            self._sum_rows(f"worker/{worker}", own.metrics, ending="loss")
        self.latest |= progress.latest
        self._sum_rows("train", progress.metrics)
        for name, column in progress.columns.items():
            self._sum(f"train/{name}", column)
        if not (episodes := [episode for episode in progress.episodes if not episode.blow_up]):
            return
        returns = [episode.score for episode in episodes]
        self.recent_returns = (self.recent_returns + returns)[-LATEST_EPISODES:]
        absent = {metric.name: metric.absent for metric in metrics}
        for name in "return", "length", *absent:
            self._sum(f"episode/{name}", tally.sums.get(name, absent.get(name)), tally.sound)
        reported = {name for episode in episodes for name in episode.metrics}
        self.reported_metrics = sorted(reported.union(self.reported_metrics))

    def count_blow_ups(self, tally: Tally, first: str, envs: int) -> None:
        """Raise if too many episodes blow up. Call it before `add`.

        The rate is a moving average, which at first also counts the episodes in progress.
        """
        if _BLOW_UPS not in self.latest and not first:
            return
        count, rate = (self.latest.get(name, 0) for name in (_BLOW_UPS, _RATE))
        number, window = self.episodes + envs - 1, max(envs, _BLOW_UP_WINDOW)
        for sound, blow_ups in zip(tally.sound.tolist(), tally.blow_ups.tolist(), strict=True):
            number, count = number + (ended := sound + blow_ups), count + blow_ups
            rate += (blow_ups - ended * rate) / max(min(number, window), ended, 1)
            if blow_ups and rate > COMMON:
                raise RunError(f"{first} Such numbers end over {COMMON:.0%} of the episodes.")
        self.latest |= {_BLOW_UPS: count, _RATE: rate}

    def take_row(self) -> dict[str, float]:
        """The counts so far, and the mean of everything since the last row."""
        means = {name: total / count for name, (total, count) in self.sums.items()}
        self.sums, self.episode_length = {}, means.get("episode/length", self.episode_length)
        counts = {"updates": self.updates, "episodes": self.episodes}
        recent = {f"recent/return_{name}": value for name, value in self.recent().items()}
        return counts | self.latest | means | recent

    def recent(self) -> dict[str, float]:
        """Statistics of the latest returns: none before the first."""
        returns = np.array(self.recent_returns)
        names = ("mean", "median", "std", "min", "max") if len(returns) else ()
        return {name: float(getattr(np, name)(returns)) for name in names}

    def held_out(self) -> dict[str, float]:
        own = (name for name in self.latest if name.startswith("held_out/"))
        return {name.partition("/")[2]: self.latest[name] for name in own}

    def _sum_rows(self, prefix: str, rows: Sequence[dict[str, float]], ending: str = "") -> None:
        for name in {name: None for row in rows for name in row if name.endswith(ending)}:
            self._sum(f"{prefix}/{name}", [row[name] for row in rows if name in row])

    def _sum(self, name: str, values: Any, counts: Any = 1) -> None:
        """Add to a running mean. Each of the `values` is a sum over its count of samples."""
        values, counts = np.broadcast_arrays(np.asarray(values, float), counts)
        if (known := ~np.isnan(values) & (counts > 0)).any():
            total, count = self.sums.get(name, (0.0, 0))
            # One by one, so that the sum does not depend on how the values came in blocks.
            total = np.append(total, values[known]).cumsum()[-1]
            self.sums[name] = [float(total), count + int(counts[known].sum())]
