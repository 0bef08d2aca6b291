"""The interface between a runner and the monitor."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.episodes import Episode, Metric

IsDue = Callable[[int], bool]
"""Whether the monitor has something to do, at this step of the run."""

_POLL_SECONDS = 0.01

FIRST_EPISODES, LATEST_EPISODES = 20, 100
"""The monitor reads this many episodes one by one. For the others it needs only a `Tally`."""


class Tally(NamedTuple):
    """Totals of groups of episodes, with an entry for each group.

    `sound` counts the episodes that did not blow up, and only those are in the sums and extremes.
    `sums` has the return, the length and the metrics, which are NaN where none was reported.
    """

    sound: np.ndarray
    blow_ups: np.ndarray
    sums: dict[str, Any]
    extreme_returns: list[float]

    @classmethod
    def of(cls, episodes: Sequence[Episode], metrics: Sequence[Metric]) -> "Tally":
        blow_ups = np.array([bool(episode.blow_up) for episode in episodes], int)
        sums = {"return": [x.score for x in episodes], "length": [x.length for x in episodes]}
        sums |= {metric.name: metric.column(episodes) for metric in metrics}
        returns = [episode.score for episode in episodes if not episode.blow_up]
        return cls(1 - blow_ups, blow_ups, sums, [min(returns), max(returns)] if returns else [])


@dataclasses.dataclass
class Progress:
    """What a runner has done in one `advance`.

    `metrics` has a row for each update, and is logged as means. `latest` is logged unchanged.
    `by_worker` splits the steps and `metrics` by worker. A compiled loop gives its metrics as
    `columns`, and lists only a few of its `episodes`, with a `tally` of all of them.
    """

    steps: int = 0
    updates: int = 0
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    metrics: list[dict[str, float]] = dataclasses.field(default_factory=list)
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    tally: Tally | None = None
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    by_worker: list[tuple[int, "Progress"]] = dataclasses.field(default_factory=list)
    warming_up: bool = False
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """Where the time went, if the runner does one thing at a time."""

    def include(self, worker: int, own: "Progress") -> None:
        self.steps += own.steps
        self.updates += own.updates
        self.episodes += own.episodes
        self.metrics += own.metrics
        self.by_worker.append((worker, Progress(own.steps, metrics=own.metrics)))


class Runner(abc.ABC):
    step: int
    """The step at which the schedules were last read."""

    compiler = ""
    """The compiler's name, for a runner that is compiled only after it is built."""

    plays = True
    """Whether its steps are environment steps, as opposed to gradient steps."""

    runs_in_background = False
    """Whether training goes on between advances, while the run is evaluated and saved."""

    @property
    @abc.abstractmethod
    def model(self) -> Any:
        """The model as of the last advance, so that a checkpoint holds what was evaluated."""

    @abc.abstractmethod
    def advance(self, is_due: IsDue) -> Progress:
        """Train until `is_due`, and on to the next point at which the run can be saved."""

    def unreported(self) -> Progress:
        """The progress of an advance that an environment's error interrupted."""
        return Progress()

    def demonstrate(self, demonstrations: Demonstrations) -> None:  # noqa: B027
        """Put demonstrations into the replay buffer, if there is one, before the first advance."""

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """While this lasts, the arrays that `save` gives do not change."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def save(self) -> dict[str, Any]:
        """All that changes during a run, apart from the model."""

    @abc.abstractmethod
    def restore(self, saved: dict[str, Any]) -> int:
        """Restore what `save` returned. Returns how many episodes had to start again."""

    def close(self) -> None:  # noqa: B027
        """End the threads and processes that it started."""


class RunnerWrapper(Runner):
    """Leaves to an inner runner whatever a subclass does not change."""

    _runner: Any = None

    @property
    def step(self) -> int:  # type: ignore[override]
        return self._runner.step

    @property
    def model(self) -> Any:
        return self._runner.model

    def demonstrate(self, demonstrations: Demonstrations) -> None:
        self._runner.demonstrate(demonstrations)

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return self._runner.paused()


def wait_until(condition: Callable[[], bool]) -> None:
    time.sleep(_POLL_SECONDS)
    while not condition():
        time.sleep(_POLL_SECONDS)
