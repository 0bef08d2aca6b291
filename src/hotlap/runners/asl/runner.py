"""The actor's thread, the learner's thread, and the main one that logs, evaluates and saves."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from hotlap.algos.records import Replay
from hotlap.compute.devices import Placement
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.monitor.runner import IsDue, Progress, Runner, wait_until
from hotlap.roles.buffers import replay_for
from hotlap.roles.replay_buffer import ReplayBuffer
from hotlap.runners.asl.actors import Actors
from hotlap.runners.asl.sharer import Sharer
from hotlap.runners.job import Job

_SECONDS_FOR_THE_LEARNER = 30


class ActorSharerLearner(Runner):
    runs_in_background = True

    def __init__(
        self, job: Job, model: Any, placement: Placement, actors: Callable[[ReplayBuffer], Actors]
    ) -> None:
        run, data, self.step = job.run, cast(Replay, job.algo.data()), job.first_step
        buffer = replay_for(data, job.spec, run.envs, placement)
        self._learner = job.learner(model, placement, buffer, (self.step,))
        self._run, self._data, self._buffer, self._schedules = run, data, buffer, job.schedules
        self._actors = actors(buffer)
        earned = -(-self._actors.turn * run.envs // data.train_freq) * data.gradient_steps
        # A lead of two turns lets the actors collect one while the learner trains on the last.
        self._sharer = Sharer(buffer, self._learner, run.steps, lead=2 * earned)
        self._report = self._sharer.take_report()
        self._threads: list[threading.Thread] = []

    @property
    def model(self) -> Any:
        return self._report.model

    def advance(self, is_due: IsDue) -> Progress:
        sharer, buffer, before = self._sharer, self._buffer, self._report.progress
        if not self._threads:
            self._threads = [self._start(self._act), self._start(self._learn)]
        self.step, warm = before.steps, before.steps < self._data.warm_up
        wait_until(lambda: is_due(buffer.steps) or sharer.stopped or warm != buffer.warming_up)
        with sharer.changed:
            sharer.report, sharer.report_wanted = None, True
            sharer.changed.notify_all()
            sharer.changed.wait_for(lambda: sharer.report or sharer.error)
            if sharer.error:
                raise sharer.error
            assert sharer.report
            self._report, now = sharer.report, sharer.report.progress
        if (collected := now.steps - self._data.learning_starts) > 0:
            now.latest["train/sample_ratio"] = now.updates * self._data.batch_size / collected
        steps, updates = now.steps - before.steps, now.updates - before.updates
        return dataclasses.replace(now, steps=steps, updates=updates, warming_up=warm)

    def demonstrate(self, demonstrations: Demonstrations) -> None:
        self._buffer.demonstrate(demonstrations)

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return self._buffer.lock

    def save(self) -> dict[str, Any]:
        """The replay buffer may hold a few more steps than the counts say, which does no harm."""
        counts = {"steps": self._report.progress.steps, "owed": self._report.pending}
        return self._report.saved | {"buffer": self._buffer.save() | counts}

    def restore(self, saved: dict[str, Any]) -> int:
        self._actors.start_anew()
        self._buffer.restore(saved["buffer"], np.ones(self._run.envs, bool))
        self._learner.restore(saved["learner"])
        self._sharer.waited = saved["waited"]
        self._sharer.publish()
        self._report = self._sharer.take_report()
        return self._buffer.envs

    def close(self) -> None:
        self._sharer.stop()
        # The learner's call has to end before Python does.
        patience = self._actors.seconds_to_stop, _SECONDS_FOR_THE_LEARNER
        for thread, seconds in zip(self._threads, patience, strict=False):
            thread.join(seconds)
        self._actors.close()

    def _act(self) -> None:
        while self._sharer.wait_to_act():
            self._actors.act(self._sharer)

    def _learn(self) -> None:
        sharer, learner = self._sharer, self._learner
        while sharer.wait_to_learn():
            metrics = learner.learn(self._schedules.at(self._buffer.steps))
            if learner.updates - sharer.weights.version >= self._run.publish_every:
                sharer.publish()
            sharer.learned(metrics)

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
