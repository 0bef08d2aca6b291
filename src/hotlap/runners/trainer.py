"""What a runner shows of itself to the code that logs, evaluates, saves and stops."""

import abc
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hotlap.envs.episodes import Episode

_SECONDS_BETWEEN_REPORTS = 0.2
_SECONDS_BETWEEN_LOOKS = 0.01


class Advance(NamedTuple):
    """What has happened since the last one.

    `by_worker` shares the steps among their takers. `metrics` are logged as means, and `latest`
    as they last stood.
    """

    steps: int
    updates: int
    episodes: list[Episode]
    metrics: dict[str, float]
    warming_up: bool = False
    by_worker: tuple[tuple[int, int], ...] = ()
    latest: Mapping[str, float] | None = None


class Trainer(abc.ABC):
    goes_on_alone = False
    """Whether training goes on between advances, while the run is evaluated and saved."""

    @property
    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def advance(self, rates: Mapping[str, float]) -> Advance:
        """Go on to the next point at which the run can be saved."""

    def still(self) -> contextlib.AbstractContextManager[Any]:
        """While this lasts, the arrays that `save` gives do not change."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def save(self) -> dict[str, Any]:
        """All that changes during a run, apart from the model."""

    @abc.abstractmethod
    def restore(self, saved: dict[str, Any], step: int) -> int:
        """Take back what `save` gave. Returns how many episodes had to start anew."""

    def close(self) -> None:  # noqa: B027
        """End the processes that it started."""


def wait_for_duty(is_due: Callable[[], bool]) -> None:
    """Until there is something to log, evaluate or save, or it is time to show progress."""
    deadline = time.monotonic() + _SECONDS_BETWEEN_REPORTS
    while not is_due() and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
