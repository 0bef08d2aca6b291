"""The master's side of asynchronous and of data-parallel learning on Ray.

A rollout's steps count when its update has reached the master, so each counts once or not at all.
"""

import abc
import dataclasses
import math
from typing import Any

import numpy as np

from hotlap.compute.devices import Placement
from hotlap.monitor.runner import IsDue, Progress
from hotlap.roles.state import PackedState
from hotlap.runners.job import Job
from hotlap.runners.ray.lockstep import LockstepWorker
from hotlap.runners.ray.pool import WorkerPool
from hotlap.runners.worker import Parent, Worker, absorbing


class _Master(Parent):
    def __init__(self, kind: type[Worker], job: Job, state: PackedState) -> None:
        super().__init__(job, state)
        self._pool = WorkerPool(
            kind, job, cpus=int(job.run.threads), gpus=int(job.run.device == "gpu")
        )

    def advance(self, is_due: IsDue) -> Progress:
        progress, first = Progress(), self._steps
        self._progress = progress
        self._pool.move_to_reserved()
        while True:
            self.step = self._steps
            self._update(progress)
            self._steps = first + progress.steps
            if is_due(self._steps):
                return progress

    def unreported(self) -> Progress:
        return self._progress

    @abc.abstractmethod
    def _update(self, progress: Progress) -> None:
        """Make one update, or return after a short wait for it."""

    def close(self) -> None:
        self._pool.close()


class AsynchronousMaster(_Master):
    """Averages the first gradients to arrive, steps, and sends those workers the new weights."""

    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        self._inbox, self._learner = absorbing(job, model, placement)
        self._schedules = job.schedules
        self._arrived: dict[int, tuple[Progress, np.ndarray]] = {}
        self._sent_at: dict[int, int] = {}
        super().__init__(Worker, job, self._learner)

    def _update(self, progress: Progress) -> None:
        pool, learner = self._pool, self._learner
        for index in sorted(set(pool.idle) - self._arrived.keys()):
            pairs = zip(learner.packs, learner.fields, strict=True)
            packs = [None if field == "optimiser" else np.array(pack) for pack, field in pairs]
            pool.send(index, "train", packs, self.step)
            self._sent_at[index] = learner.updates
        self._arrived |= pool.receive()
        if len(self._arrived) == len(self._inbox.rows):
            for row, (index, (own, output)) in enumerate(self._arrived.items()):
                own.metrics[0]["staleness"] = learner.updates - self._sent_at[index]
                self._inbox.rows[row] = output
                progress.include(index, own)
            self._arrived.clear()
            learner.learn(self._schedules.at(self.step))
            progress.updates += 1


class LockstepMaster(_Master):
    """Every worker runs the same update on its own rollout. The master only sums their vectors."""

    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        algo: Any = job.algo
        size = math.ceil(algo.batch_size / job.workers)
        own = dataclasses.replace(algo, batch_size=size, sequence_length=algo.sample_length)
        shared = dataclasses.replace(job, algo=own)
        state = PackedState(job.algo, model, placement.device)
        super().__init__(LockstepWorker, shared, state)

    def _update(self, progress: Progress) -> None:
        pool, packs = self._pool, self._state.packs
        pool.receive(wait=not pool.idle)  # A replacement joins between rollouts.
        answers = pool.ask(pool.idle, "begin", packs, self.step)
        while answers and isinstance(next(iter(answers.values())), np.ndarray):
            answers = pool.ask(answers, "go_on", np.sum(list(answers.values()), axis=0))
        for order, (index, (own, new)) in enumerate(answers.items()):
            # They have all made the same update.
            progress.include(index, dataclasses.replace(own, updates=0) if order else own)
            self._state.load(new[: len(packs)])
