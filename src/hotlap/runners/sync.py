"""The `sync` runner: acting and learning by turns, in one thread.

Stepping during an update would act on older weights, so only `asl` and `policy_lag=1` do that.
"""

import time
from typing import Any

from hotlap.compute.devices import Placement
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Envs
from hotlap.monitor.runner import IsDue, Progress, Runner
from hotlap.runners.job import Job


class SyncRunner(Runner):
    _actor: Any
    _learner: Any

    def __init__(self, job: Job, model: Any, placement: Placement, envs: Envs) -> None:
        self._actor, self._buffer, self._learner = job.roles(model, envs, placement)
        self.step, self._schedules = job.first_step, job.schedules
        self._actor.use(self._learner.weights)

    @property
    def model(self) -> Any:
        return self._learner.model

    def advance(self, is_due: IsDue) -> Progress:
        actor, buffer, learner = self._actor, self._buffer, self._learner
        self._steps, self._updates = buffer.steps, learner.updates
        self._progress = progress = Progress(warming_up=buffer.warming_up)
        collect = actor.collect_joined if buffer.takes_joined else actor.collect
        began, learning, actor.seconds_acting = time.perf_counter(), 0.0, 0.0
        while True:
            self.step = buffer.steps
            rates = self._schedules.at(self.step)
            progress.episodes += buffer.add(collect(buffer.turn, rates, buffer.warming_up))
            while buffer.is_due:
                before = time.perf_counter()
                progress.metrics.append(learner.learn(rates))
                actor.use(learner.weights)
                learning += time.perf_counter() - before
            if is_due(buffer.steps) or buffer.warming_up != progress.warming_up:
                rest = time.perf_counter() - began - learning - (acting := actor.seconds_acting)
                progress.seconds = {"environment": rest, "acting": acting, "update": learning}
                return self.unreported()

    def unreported(self) -> Progress:
        self._progress.steps = self._buffer.steps - self._steps
        self._progress.updates = self._learner.updates - self._updates
        return self._progress

    def demonstrate(self, demonstrations: Demonstrations) -> None:
        self._buffer.demonstrate(demonstrations)

    def save(self) -> dict[str, Any]:
        actor, buffer, learner = self._actor.save(), self._buffer.save(), self._learner.save()
        return {"actor": actor, "buffer": buffer, "learner": learner}

    def restore(self, saved: dict[str, Any]) -> int:
        restarted = self._actor.restore(saved["actor"], self.step)
        self._buffer.restore(saved["buffer"], restarted)
        self._learner.restore(saved["learner"])
        return int(restarted.sum())
