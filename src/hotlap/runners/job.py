"""All that a runner needs, in a form that can be sent to another process."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import ALONE, Across
from hotlap.compute.devices import Placement
from hotlap.core import seeds
from hotlap.core.schedules import Schedules, Span
from hotlap.envs.base import Envs, Options
from hotlap.envs.source import Source
from hotlap.nets.encoders import Network
from hotlap.roles import buffers
from hotlap.roles.actor import Collector
from hotlap.roles.batches import Batches, Buffer
from hotlap.roles.learner import Learner
from hotlap.runs.settings import RunSettings
from hotlap.spaces.reading import SpaceOptions
from hotlap.spaces.spec import Spec


def options_for(algo: Algorithm, run: RunSettings, reading: SpaceOptions) -> Options:
    """The options of the training environments."""
    last_masks = algo.data().next_masks
    return Options(run.mask, run.episode_metrics, True, reading, last_masks, run.pool_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`first_step` is above 0 if the run is resumed. `address` is that of a Ray cluster."""

    algo: Algorithm
    network: Network | None
    source: Source
    spec: Spec
    run: RunSettings
    spans: Mapping[str, Span]
    first_step: int
    address: str | None = None

    @property
    def workers(self) -> int:
        assert isinstance(self.run.workers, int), "the plan is fitted first"
        return self.run.workers

    @property
    def schedules(self) -> Schedules:
        return Schedules(self.algo.rates(), self.spans)

    def rows(self, worker: int) -> range:
        """The environments that a worker steps."""
        return range(*(self.run.envs * edge // self.workers for edge in (worker, worker + 1)))

    def roles(
        self,
        model: Any,
        envs: Envs,
        placement: Placement,
        branch: tuple[int, ...] = (),
        across: Across = ALONE,
    ) -> tuple[Collector, Buffer, Learner]:
        """`branch` tells one worker's random numbers from another's."""
        actor, buffer = self.actor(model, envs, placement, *branch)
        return actor, buffer, self.learner(model, placement, buffer, branch, across)

    def actor(
        self, model: Any, envs: Envs, placement: Placement, *branch: int
    ) -> tuple[Any, Buffer]:
        envs.place(placement._replace(mesh=()))
        placed = jax.device_put(model, placement.device)
        return buffers.with_actor(self.algo, placed, envs, placement, self.run.seed, *branch)

    def learner(
        self,
        model: Any,
        placement: Placement,
        buffer: Batches,
        branch: tuple[int, ...],
        across: Across = ALONE,
    ) -> Learner:
        contributes = self.algo.workers_send == "gradients" and self.run.is_distributed
        method = "contribute" if contributes else "update"
        rng = seeds.generator(self.run.seed, "shuffle", *branch)
        return Learner(
            self.algo, model, placement, buffer, rng, method, across._replace(mesh=placement.mesh)
        )
