"""The master's side of A3C and of PPO on Ray.

A rollout's steps count when its worker's answer arrives, so each counts once or not at all.
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.agents.shared_learner import Gradient, SharedLearner, average
from hotlap.algos.ppo import PPO
from hotlap.runners.cluster import connection
from hotlap.runners.cluster.crew import Crew
from hotlap.runners.job import Job
from hotlap.runners.shared_trainer import SharedTrainer
from hotlap.runners.trainer import Advance
from hotlap.runners.worker import Collected, IndependentWorker, LockstepWorker, Worker


class _Master(SharedTrainer):
    def __init__(
        self, kind: type[Worker], job: Job, learner: SharedLearner, address: str | None
    ) -> None:
        super().__init__(job, learner)
        self._crew = Crew(kind, job)
        with contextlib.ExitStack() as stack:
            stack.enter_context(connection.connected(address, job.workers))
            stack.callback(self._crew.close)
            self._crew.start()
            self._open = stack.pop_all()

    def close(self) -> None:
        self._open.close()

    @property
    def _weights(self) -> list[Any]:
        return self._learner.for_workers(self._packs)


class AsynchronousMaster(_Master):
    """Averages the first gradients to arrive, steps, and sends those workers the new weights."""

    def __init__(self, job: Job, learner: SharedLearner, address: str | None) -> None:
        gradient, seen = learner.blanks()
        learner.absorb(
            learner.first_packs(), gradient, learner.merge([seen, seen]), job.algo.final_rates()
        )
        super().__init__(IndependentWorker, job, learner, address)
        self._arrived: dict[int, tuple[Collected, Gradient]] = {}
        self._updates = 0
        self._sent_at: dict[int, int] = {}

    def advance(self, rates: Mapping[str, float]) -> Advance:
        for index in self._crew.idle:
            if index not in self._arrived:
                self._crew.send(index, "contribute", self._weights, rates)
                self._sent_at[index] = self._updates
        self._arrived |= self._crew.receive()
        if len(self._arrived) < self._job.run.gradients_per_update:
            return _advance({}, 0, {})
        arrived, self._arrived = self._arrived, {}
        collected = {index: answer[0] for index, answer in arrived.items()}
        gradient = average([answer[1] for answer in arrived.values()])
        seen = self._learner.merge([part.statistics for part in collected.values()])
        self._packs = self._learner.absorb(self._packs, gradient.vector, seen, rates)
        staleness = statistics.fmean(self._updates - self._sent_at[index] for index in arrived)
        self._updates += 1
        return _advance(collected, 1, gradient.metrics | {"staleness": staleness})


class LockstepMaster(_Master):
    """Every worker collects a rollout, and every gradient step averages a share from each."""

    def __init__(self, job: Job, learner: SharedLearner, address: str | None) -> None:
        assert isinstance(job.algo, PPO)
        self._algo = job.algo.share(job.workers)
        self._steps_each = len(self._algo.minibatches(np.random.default_rng(0), len(job.rows(0))))
        gradient, seen = learner.blanks()
        packs = learner.begin(learner.first_packs(), learner.merge([seen, seen]))
        learner.finish(learner.apply(packs, gradient, job.algo.final_rates()), seen)
        job = dataclasses.replace(job, algo=self._algo)
        super().__init__(LockstepWorker, job, learner, address)

    def advance(self, rates: Mapping[str, float]) -> Advance:
        crew, learner = self._crew, self._learner
        crew.receive(wait=not crew.idle)  # A replacement joins between rollouts.
        collected = crew.ask(crew.idle, "collect", self._weights, rates)
        if not collected:
            return _advance({}, 0, {})
        seen = learner.merge([part.statistics for part in collected.values()])
        self._packs = learner.begin(self._packs, seen)
        team, updates, rows = list(collected), 0, []
        for count in range(self._steps_each):
            shares = crew.ask(team, "gradient", self._weights, count, rates)
            if not (team := list(shares)):
                break
            gradient = average(list(shares.values()))
            rows.append(gradient.metrics)
            if self._algo.should_stop(gradient.metrics):  # type: ignore[arg-type]
                break
            self._packs = learner.apply(self._packs, gradient.vector, rates)
            updates += 1
        self._packs = learner.finish(self._packs, seen)
        means = {name: float(np.mean([row[name] for row in rows])) for name in (rows or [{}])[0]}
        return _advance(collected, updates, means)


def _advance(parts: Mapping[int, Collected], updates: int, metrics: dict[str, float]) -> Advance:
    return Advance(
        sum(part.steps for part in parts.values()),
        updates,
        [episode for part in parts.values() for episode in part.episodes],
        metrics,
        by_worker=tuple((index, part.steps) for index, part in parts.items()),
    )
