"""`sync` with `policy_lag=1`: an update runs beside the next rollout (Huang et al., 2023).

Each waits for the other, so a rollout's policy is always exactly one update old, and a run repeats.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from hotlap.compute import arrays
from hotlap.compute.devices import Placement
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs, Rollout
from hotlap.monitor.runner import IsDue, Progress
from hotlap.roles.batches import Batches
from hotlap.runners.job import Job
from hotlap.runners.sync import SyncRunner


class _LastRollout(Batches):
    """A copy of the last rollout, since the actor reuses its own arrays for the next."""

    def __init__(self, example: Rollout, envs: int) -> None:
        self._rollout, self.is_due = jax.tree.map(arrays.copied, example), False
        self.size = self.envs = envs

    def example(self) -> Rollout:
        return self._rollout

    def put(self, rollout: Rollout, steps: int) -> None:
        def kept(old: Any, new: Any) -> Any:
            if isinstance(old, jax.Array) or isinstance(new, jax.Array):
                return new  # On a device, each rollout has arrays of its own.
            old[...] = new
            return old

        self._rollout = jax.tree.map(kept, self._rollout, rollout)
        self.steps, self.is_due = steps, True

    def learned(self, output: Any) -> None:
        self.is_due = False


class LaggingRunner(SyncRunner):
    """The learner has a copy of the last rollout, which a checkpoint holds until it is learned."""

    def __init__(self, job: Job, model: Any, placement: Placement, envs: Envs) -> None:
        self._actor, self._buffer = job.actor(model, envs, placement)
        self._behind = _LastRollout(self._buffer.example(), envs.size)
        self._learner = job.learner(model, placement, self._behind, ())
        self.step, self._schedules, self._end = job.first_step, job.schedules, job.run.steps
        self._pool = ThreadPoolExecutor(1, "hotlap-update")
        self._actor.use(self._learner.copy_weights())

    def advance(self, is_due: IsDue) -> Progress:
        actor, buffer = self._actor, self._buffer
        self._steps, self._updates = buffer.steps, self._learner.updates
        self._progress = progress = Progress()
        began, waited, actor.seconds_acting = time.perf_counter(), 0.0, 0.0
        while True:
            update = self._pool.submit(self._learn, self.step)
            self.step = buffer.steps
            rates = self._schedules.at(self.step)
            try:
                progress.episodes += buffer.add(actor.collect(buffer.turn, rates, False))
            finally:
                before = time.perf_counter()
                progress.metrics += update.result()
            self._behind.put(buffer.take(actor.rng, rates), buffer.steps)
            if buffer.steps >= self._end:
                progress.metrics += self._learn(self.step)
            actor.use(self._learner.copy_weights())
            waited += time.perf_counter() - before
            if is_due(buffer.steps):
                rest = time.perf_counter() - began - waited - (acting := actor.seconds_acting)
                progress.seconds = {"environment": rest, "acting": acting, "update": waited}
                return self.unreported()

    def save(self) -> dict[str, Any]:
        rollout = arrays.name_arrays(self._behind.example()) if self._behind.is_due else None
        return super().save() | {"behind": rollout, "behind_from": self.step}

    def restore(self, saved: dict[str, Any]) -> int:
        restarted = super().restore(saved)
        if saved["behind"]:
            with contextlib.suppress(UsageError):  # `n_steps` or `max_entities` has changed.
                rollout = arrays.fill(self._behind.example(), saved["behind"])
                self._behind.put(rollout, self._buffer.steps)
                self.step = saved["behind_from"]
        return restarted

    def close(self) -> None:
        self._pool.shutdown()

    def _learn(self, step: int) -> list[dict[str, float]]:
        """Update on the last rollout, with the rates of the step at which it began."""
        return [self._learner.learn(self._schedules.at(step))] if self._behind.is_due else []
