"""The runner of `--dataset`: each step of the run is a gradient step on logged episodes."""

import math
from typing import Any, cast

import jax
import numpy as np

from hotlap.algos.records import Replay
from hotlap.compute.devices import Placement
from hotlap.core import seeds
from hotlap.core.errors import UsageError
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.monitor.runner import IsDue, Progress, Runner
from hotlap.replay.layout import Layout
from hotlap.roles.buffers import require_room
from hotlap.roles.datasets import DatasetTransitions
from hotlap.roles.held_out import HeldOut
from hotlap.runners.job import Job

_TOGETHER = 20
"""Gradient steps in one compiled call, if that divides the run's steps."""


class OfflineRunner(Runner):
    """Learns from all but the `held_out` episodes. A checkpoint stores only the data's digest."""

    plays = False

    def __init__(
        self, dataset: Demonstrations, held_out: np.ndarray, job: Job, model: Any, place: Placement
    ) -> None:
        algo, spec, run, data = job.algo, job.spec, job.run, cast(Replay, job.algo.data())
        size = 1 if Layout(spec).images else math.gcd(_TOGETHER, run.steps, job.first_step)
        require_room(size * data.batch_size, spec, {"batch_size": data.batch_size})
        self._batches = DatasetTransitions(dataset, data, spec, size, without=held_out)
        self._learner = job.learner(model, place, self._batches, ())
        self._held_out = None
        if len(held_out):
            placed, rng = jax.device_put(model, place.device), seeds.generator(run.seed, "clone", 1)
            self._held_out = HeldOut(algo, spec, placed, dataset, held_out, rng)
            self._held_out.metrics(self._learner.weights)  # Compile before the clock starts.
        self.step, self._run, self._schedules = job.first_step, run, job.schedules
        self._digest = dataset.digest()

    @property
    def model(self) -> Any:
        return self._learner.model

    def advance(self, is_due: IsDue) -> Progress:
        learner, progress, before = self._learner, Progress(), self._learner.updates
        while not (progress.metrics and is_due(learner.updates)):
            self.step = self._batches.steps = learner.updates
            progress.metrics.append(learner.learn(self._schedules.at(self.step)))
        progress.steps = progress.updates = learner.updates - before
        if self._held_out and learner.updates >= self._run.next_task(before):
            found = self._held_out.metrics(learner.weights)
            progress.latest = {f"held_out/{name}": value for name, value in found.items()}
        return progress

    def save(self) -> dict[str, Any]:
        return {"learner": self._learner.save(), "dataset": self._digest}

    def restore(self, saved: dict[str, Any]) -> int:
        if saved["dataset"] != self._digest:
            raise UsageError(
                "The dataset is not the one that this run has learned from. Name that one with "
                "--dataset, or start a new run on this one, with --init-from."
            )
        self._learner.restore(saved["learner"])
        return 0
