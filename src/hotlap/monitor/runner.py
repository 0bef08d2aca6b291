"""What a runner shows of itself to the monitor."""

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
"""The monitor looks at this many one by one. Of the others it needs only a `Tally`."""


class Tally(NamedTuple):
    """Episodes in groups, with an entry for each group. Blow-ups are in no sum or extreme.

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
    """What has happened since the last one.

    `metrics` has a row for each update, and is logged as means; `latest` is logged as it stands.
    `by_worker` says whose the steps and the rows of `metrics` are. A compiled loop gives its
    metrics as `columns`, and has a `tally` of its episodes, of which only a few are listed.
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
    """Where the run stood when it last read its schedules."""

    compiler = ""
    """That of its program, if it is compiled only after the runner is built."""

    plays = True
    """Whether its steps are those of environments."""

    runs_in_background = False
    """Whether training goes on between advances, while the run is evaluated and saved."""

    @property
    @abc.abstractmethod
    def model(self) -> Any:
        """As it was at the last advance, so that a checkpoint holds what was evaluated."""

    @abc.abstractmethod
    def advance(self, is_due: IsDue) -> Progress:
        """Train until `is_due`, and on to the next point at which the run can be saved."""

    def unreported(self) -> Progress:
        """What an advance that an environment's error ended has added to `model` and `save`."""
        return Progress()

    def demonstrate(self, shown: Demonstrations) -> None:  # noqa: B027
        """Before the first advance. A runner that has a replay starts it with these."""

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """While this lasts, the arrays that `save` gives do not change."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def save(self) -> dict[str, Any]:
        """All that changes during a run, apart from the model."""

    @abc.abstractmethod
    def restore(self, saved: dict[str, Any]) -> int:
        """Take back what `save` gave. Returns how many episodes had to start anew."""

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

    def demonstrate(self, shown: Demonstrations) -> None:
        self._runner.demonstrate(shown)

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return self._runner.paused()


def wait_until(condition: Callable[[], bool]) -> None:
    time.sleep(_POLL_SECONDS)
    while not condition():
        time.sleep(_POLL_SECONDS)
