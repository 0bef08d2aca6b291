"""What a runner shows of itself to the code that logs, evaluates, saves and stops."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from hotlap.envs.episodes import Episode


class Advance(NamedTuple):
    """What has happened since the last one."""

    steps: int
    updates: int
    episodes: list[Episode]
    metrics: dict[str, float]
    warming_up: bool = False


class Trainer(Protocol):
    @property
    def model(self) -> Any: ...

    def advance(self, rates: Mapping[str, float]) -> Advance:
        """Go on to the next point at which the run can be saved."""

    def save(self) -> dict[str, Any]:
        """All that changes during a run, apart from the model."""

    def restore(self, saved: dict[str, Any], step: int) -> int:
        """Take back what `save` gave. Returns how many episodes had to start anew."""
