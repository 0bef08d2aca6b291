"""The actor's loop, the learner's loop, and the parent that looks in to log, evaluate and save."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from hotlap.agents import devices
from hotlap.agents.devices import Place
from hotlap.agents.replay_learner import ReplayLearner
from hotlap.algos.off_policy import OffPolicy
from hotlap.core import schedules
from hotlap.envs.base import Envs
from hotlap.runners.asl.sharer import Sharer
from hotlap.runners.collector import Collector
from hotlap.runners.job import Job
from hotlap.runners.trainer import Advance, Trainer, wait_for_duty

_SECONDS_TO_CLOSE = 30


class ActorSharerLearner(Trainer):
    goes_on_alone = True

    def __init__(self, job: Job, model: Any, envs: Envs, place: Place) -> None:
        algo, run = job.algo, job.run
        assert isinstance(algo, OffPolicy)
        self._job, self._algo, self._envs, self._rates = job, algo, envs, algo.rates()
        self._structure: Any = jax.tree.structure(model)
        self._core = core = ReplayLearner(algo, envs.spec, model, envs.size, run.seed, place)
        wanted = run.device if run.actor_device == "auto" else run.actor_device
        placed = jax.device_put(model, devices.choose(wanted, 1, model, role="actor").device)
        self._collector = Collector(algo, placed, envs, run.seed, job.first_step)

        self._turn = -(-algo.train_freq // envs.size) * envs.size
        earned = -(-self._turn // algo.train_freq) * algo.gradient_steps
        # While the learner works off one turn of the actor's, the next is ready behind it.
        self._sharer = Sharer(core, run.steps, lead=2 * earned)
        self._report = self._sharer.take_report()
        self._threads: list[threading.Thread] = []

    @property
    def model(self) -> Any:
        """As it was at the last advance, so that a checkpoint holds what was evaluated."""
        weights = jax.device_put(self._report.weights, self._core.learner.device)
        return self._structure.unflatten(weights)

    def advance(self, rates: Mapping[str, float]) -> Advance:
        sharer, before, algo = self._sharer, self._report, self._algo
        if not self._threads:
            self._threads = [self._start(self._act), self._start(self._learn)]
        warming_up = before.steps < algo.learning_starts
        due = self._job.run.next_duty(before.steps)
        due = min(due, algo.learning_starts) if warming_up else due
        wait_for_duty(lambda: self._core.steps >= due or sharer.stopped)
        with sharer.changed:
            sharer.report, sharer.report_wanted = None, True
            sharer.changed.notify_all()
            sharer.changed.wait_for(lambda: sharer.report or sharer.error)
            if sharer.error:
                raise sharer.error
            assert sharer.report
            self._report = now = sharer.report
        latest = {f"train/{side}_waited": s for side, s in now.progress["waited"].items()}
        if (collected := now.steps - algo.learning_starts) > 0:
            latest["train/sample_ratio"] = now.updates * algo.batch_size / collected
        steps, updates = now.steps - before.steps, now.updates - before.updates
        return Advance(steps, updates, now.episodes, now.metrics, warming_up, latest=latest)

    def still(self) -> contextlib.AbstractContextManager[Any]:
        return self._core.lock

    def save(self) -> dict[str, Any]:
        """The replay may hold a few more steps than the rest has counted, which does no harm."""
        return self._report.progress | {"replay": self._core.replay.save()}

    def restore(self, saved: dict[str, Any], step: int) -> int:
        self._core.restore(saved)
        self._core.replay.cut(self._collector.start_anew(step))
        self._sharer.waited = saved["waited"]
        self._sharer.publish()
        self._report = self._sharer.take_report()
        return self._envs.size

    def close(self) -> None:
        self._sharer.stop()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _act(self) -> None:
        sharer, collector, version = self._sharer, self._collector, None
        while sharer.wait_to_act():
            if (weights := sharer.weights).version != version:
                version = weights.version
                collector.use(weights.leaves)
            taken = collector.for_replay(self._turn, self._rates_now(), self._core.warming_up)
            sharer.give(*taken, weights.version)

    def _learn(self) -> None:
        sharer, core = self._sharer, self._core
        while sharer.wait_to_learn():
            metrics = core.learn_once(self._rates_now())
            if core.updates - sharer.weights.version >= self._job.run.publish_every:
                sharer.publish()
            sharer.learned(metrics)

    def _rates_now(self) -> dict[str, float]:
        return schedules.evaluate(self._rates, self._job.spans, self._core.steps)

    def _start(self, loop: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                loop()
            except BaseException as error:
                self._sharer.stop(error)

        # A daemon, so that an environment that is stuck cannot keep the process alive.
        thread = threading.Thread(target=run, name=f"hotlap{loop.__name__}", daemon=True)
        thread.start()
        return thread
