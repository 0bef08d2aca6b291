"""What a runner shows of itself to the code that logs, evaluates, saves and stops."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

from hotlap.envs.episodes import Episode


class Advance(NamedTuple):
    """What has happened since the last one. `by_worker` shares the steps among their takers."""

    steps: int
    updates: int
    episodes: list[Episode]
    metrics: dict[str, float]
    warming_up: bool = False
    by_worker: tuple[tuple[int, int], ...] = ()


class Trainer(abc.ABC):
    goes_on_alone = False
    """Whether training goes on between advances, while the run is evaluated and saved."""

    @property
    @abc.abstractmethod
    def model(self) -> Any: ...

    @abc.abstractmethod
    def advance(self, rates: Mapping[str, float]) -> Advance:
        """Go on to the next point at which the run can be saved."""

    @abc.abstractmethod
    def save(self) -> dict[str, Any]:
        """All that changes during a run, apart from the model."""

    @abc.abstractmethod
    def restore(self, saved: dict[str, Any], step: int) -> int:
        """Take back what `save` gave. Returns how many episodes had to start anew."""

    def close(self) -> None:  # noqa: B027
        """End the processes that it started."""
