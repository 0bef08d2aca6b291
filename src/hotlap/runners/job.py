"""All that a trainer needs, in a form that can be sent to another process."""

import dataclasses
from collections.abc import Mapping

from hotlap.algos.base import Algorithm
from hotlap.core.schedules import Span
from hotlap.envs.source import Source
from hotlap.envs.spec import Spec
from hotlap.nets.encoders import Network
from hotlap.runs.settings import RunSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`first_step` is where the run stands: above 0 if it is resumed."""

    algo: Algorithm
    network: Network | None
    source: Source
    spec: Spec
    run: RunSettings
    spans: Mapping[str, Span]
    first_step: int

    @property
    def workers(self) -> int:
        assert isinstance(self.run.workers, int), "the plan is fitted first"
        return self.run.workers

    def rows(self, worker: int) -> range:
        """The environments that a worker steps."""
        return range(*(self.run.envs * edge // self.workers for edge in (worker, worker + 1)))
