"""The `hogwild` runner: workers update weights in shared memory, with no lock and no waiting.

The parent only looks in now and then, to log, evaluate and save.
"""

import collections
import contextlib
import functools
from collections.abc import Mapping

import numpy as np

from hotlap.agents.shared_learner import SharedLearner
from hotlap.core import schedules
from hotlap.envs.episodes import Episode
from hotlap.envs.processes import Remote, close_all
from hotlap.runners.job import Job
from hotlap.runners.shared_memory import SharedArrays
from hotlap.runners.shared_trainer import SharedTrainer
from hotlap.runners.trainer import Advance, wait_for_duty
from hotlap.runners.worker import IndependentWorker


class _Board:
    """The shared memory. Each count has one writer, so none is ever lost."""

    def __init__(self, memory: SharedArrays) -> None:
        self.steps, self.updates, self.reports_asked, *self.packs = memory.attach()

    def snapshot(self) -> list[np.ndarray]:
        return [pack.copy() for pack in self.packs]


class _Worker(IndependentWorker):
    def __init__(self, job: Job, index: int, memory: SharedArrays) -> None:
        self._job, self._index, self._board = job, index, _Board(memory)
        super().__init__(job, index)

    def train(self, report: int) -> Advance:
        """Until the parent asks for this report, or the run has all its steps."""
        job, board, rates = self._job, self._board, self._algo.rates()
        steps = updates = 0
        episodes: list[Episode] = []
        sums: dict[str, float] = collections.defaultdict(float)
        while board.reports_asked < report:
            if (step := job.first_step + int(board.steps.sum())) >= job.run.steps:
                break
            now = schedules.evaluate(rates, job.spans, step)
            version = int(board.updates.sum())
            collected, gradient = self.contribute(self.learner.for_workers(board.snapshot()), now)
            sums["staleness"] += int(board.updates.sum()) - version
            self._apply(gradient.vector, collected.statistics, now)
            board.updates[self._index] += 1
            board.steps[self._index] += collected.steps
            steps, updates = steps + collected.steps, updates + 1
            episodes += collected.episodes
            for name, value in gradient.metrics.items():
                sums[name] += value
        return Advance(steps, updates, episodes, dict(sums))

    def _apply(self, gradient: np.ndarray, seen: np.ndarray, rates: Mapping[str, float]) -> None:
        before = self._board.snapshot()
        after = self.learner.absorb(before, gradient, seen, rates)
        for shared, old, new, is_weights in zip(
            self._board.packs, before, after, self._are_weights, strict=True
        ):
            # Adding keeps the steps that others took meanwhile. The rest are running means, which
            # can spare a sample, but would swing or go negative if stale changes were added.
            if is_weights:
                shared += new - old
            else:
                shared[...] = new

    def _compile(self) -> None:
        super()._compile()
        learner = self.learner
        self._are_weights = learner.are_weights
        learner.absorb(learner.first_packs(), *learner.blanks(), self._algo.final_rates())


class HogwildTrainer(SharedTrainer):
    goes_on_alone = True

    def __init__(self, job: Job, learner: SharedLearner) -> None:
        super().__init__(job, learner)
        self._reports, self._step = 0, job.first_step
        counts = np.zeros(job.workers, np.int64)
        memory = SharedArrays.like([counts, counts, np.zeros((), np.int64), *self._packs])
        self._board = _Board(memory)
        self._remotes: list[Remote] = []
        with contextlib.closing(memory), contextlib.ExitStack() as stack:
            stack.callback(self.close)
            for index in range(job.workers):
                worker = functools.partial(_Worker, job, index, memory)
                self._remotes.append(Remote(worker, job.source.label, memory.descriptors))
            for remote in self._remotes:
                remote.receive()
            stack.pop_all()

    def advance(self, rates: Mapping[str, float]) -> Advance:
        if not self._reports:
            for shared, pack in zip(self._board.packs, self._packs, strict=True):
                shared[...] = pack
            self._send(1)
        due = self._job.run.next_duty(self._step) - self._job.first_step
        wait_for_duty(lambda: self._board.steps.sum() >= due)
        # Each worker has its next order before it is asked to report, so it does not pause.
        self._reports += 1
        self._send(self._reports + 1)
        self._board.reports_asked[...] = self._reports
        reports: list[Advance] = [remote.receive() for remote in self._remotes]
        self._packs = self._board.snapshot()
        steps, updates = sum(r.steps for r in reports), sum(r.updates for r in reports)
        self._step += steps
        names = {name for report in reports for name in report.metrics}
        return Advance(
            steps,
            updates,
            [episode for report in reports for episode in report.episodes],
            {n: sum(r.metrics.get(n, 0) for r in reports) / updates for n in sorted(names)},
            by_worker=tuple(enumerate(report.steps for report in reports)),
        )

    def close(self) -> None:
        self._board.reports_asked[...] = np.iinfo(np.int64).max
        close_all(self._remotes)

    def _send(self, report: int) -> None:
        for remote in self._remotes:
            remote.send("train", report)
