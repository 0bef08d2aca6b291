"""The `hogwild` runner: workers update weights in shared memory, with no lock and no waiting.

The parent process only logs, evaluates and saves.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np

from hotlap.compute import compilers
from hotlap.compute.devices import Placement
from hotlap.core.processes import ProcessPool
from hotlap.monitor.runner import IsDue, Progress, wait_until
from hotlap.roles.state import PackedState
from hotlap.runners.job import Job
from hotlap.runners.shared_memory import SharedArrays
from hotlap.runners.worker import Parent, Worker, absorbing


class _SharedState:
    """Each count has one writer, so none is ever lost."""

    def __init__(self, memory: SharedArrays) -> None:
        self.steps, self.updates, self.reports_asked, *self.packs = memory.attach()

    def snapshot(self) -> list[np.ndarray]:
        return [pack.copy() for pack in self.packs]


class _Worker(Worker):
    def __init__(self, job: Job, index: int, memory: SharedArrays) -> None:
        with compilers.collecting() as self._choices:
            super().__init__(job, index)
            self._inbox, self._absorber = absorbing(job, self._model, self._placement)
        self._job, self._index, self._shared = job, index, _SharedState(memory)

    def compiled_by(self) -> set[compilers.Choice]:
        return self._choices

    def train_until(self, report: int) -> Progress:
        """Train until the parent asks for this report, or the run has all its steps."""
        job, shared, progress = self._job, self._shared, Progress()
        while shared.reports_asked < report:
            if (step := job.first_step + int(shared.steps.sum())) >= job.run.steps:
                break
            version = int(shared.updates.sum())
            pairs = zip(shared.packs, self._absorber.fields, strict=True)
            packs = [None if field == "optimiser" else pack.copy() for pack, field in pairs]
            own, self._inbox.rows[0] = self.train(packs, step)
            own.metrics[0]["staleness"], own.updates = int(shared.updates.sum()) - version, 1
            self._absorb(step)
            shared.updates[self._index] += 1
            shared.steps[self._index] += own.steps
            progress.include(self._index, own)
        return progress

    def _absorb(self, step: int) -> None:
        absorber, before = self._absorber, self._shared.snapshot()
        absorber.load(before)
        absorber.learn(self._schedules.at(step))
        packs = zip(self._shared.packs, before, absorber.packs, absorber.fields, strict=True)
        for shared, old, new, field in packs:
            # Adding the change keeps other workers' updates to the weights. The other arrays are
            # running means. Losing one sample does them no harm, but adding stale changes could
            # make them oscillate or go negative.
            if field == "trained" and old.dtype.kind == "f":
                shared += np.asarray(new) - old
            else:
                shared[...] = new


class HogwildRunner(Parent):
    runs_in_background = True

    def __init__(self, job: Job, model: Any, placement: Placement, _: Any) -> None:
        job = dataclasses.replace(job, source=job.source.portable())
        super().__init__(job, PackedState(job.algo, model, placement.device))
        counts = np.zeros(job.workers, np.int64)
        memory = SharedArrays.like([counts, counts, np.zeros((), np.int64), *self._state.packs])
        self._shared, self._reports = _SharedState(memory), 0
        workers = (functools.partial(_Worker, job, index, memory) for index in range(job.workers))
        with contextlib.closing(memory):
            self._pool = ProcessPool(workers, job.source.label, memory.descriptors)
        for choices in self._pool.call("compiled_by", [()] * job.workers):
            compilers.report(choices)

    def advance(self, is_due: IsDue) -> Progress:
        shared, progress, self.step = self._shared, Progress(), self._steps
        if not self._reports:
            for place, pack in zip(shared.packs, self._state.packs, strict=True):
                place[...] = pack
            self._send(1)
        wait_until(lambda: is_due(self._job.first_step + int(shared.steps.sum())))
        # Each worker gets its next call before it is asked to report, so it does not pause.
        self._reports += 1
        self._send(self._reports + 1)
        shared.reports_asked[...] = self._reports
        for index, remote in enumerate(self._pool.remotes):
            progress.include(index, remote.receive())
        self._state.load(shared.snapshot())
        self._steps += progress.steps
        return progress

    def close(self) -> None:
        self._shared.reports_asked[...] = np.iinfo(np.int64).max
        self._pool.close()

    def _send(self, report: int) -> None:
        for remote in self._pool.remotes:
            remote.send("train_until", report)
