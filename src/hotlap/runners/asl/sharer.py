"""What the actor and the learner share: the replay buffer, the weights and the replay ratio."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hotlap.monitor.runner import Progress
from hotlap.roles.learner import Learner
from hotlap.roles.replay_buffer import ReplayBuffer


class Weights(NamedTuple):
    """`version` is the number of gradient steps that made them."""

    version: int
    packs: list[Any]


class Snapshot(NamedTuple):
    """The run at one moment between two updates, with the totals so far in `progress`."""

    progress: Progress
    model: Any
    saved: dict[str, Any]
    pending: int


class Sharer:
    """All state is guarded by the condition `changed`, which is notified of each change.

    The replay ratio is kept by counting. Collected steps make gradient steps pending. The learner
    waits while none is pending, and the actor waits while more than `lead` are.
    """

    def __init__(self, buffer: ReplayBuffer, learner: Learner, total: int, lead: int) -> None:
        self._buffer, self._learner, self._total, self._lead = buffer, learner, total, lead
        self.changed = threading.Condition(buffer.lock)
        self.waited = {"actor": 0.0, "learner": 0.0}
        self.stopped = self.report_wanted = False
        self.report: Snapshot | None = None
        self.error: BaseException | None = None
        self._progress = Progress()
        self.publish()

    @property
    def has_all_steps(self) -> bool:
        return self._buffer.steps >= self._total

    # The actor's side.

    def wait_to_act(self) -> bool:
        """False when there is no more to do."""
        buffer = self._buffer
        with self.changed:
            if not self.has_all_steps:
                self._wait("actor", lambda: buffer.pending <= self._lead or not buffer.is_due)
            return not (self.stopped or self.has_all_steps)

    @contextlib.contextmanager
    def giving(self, version: int) -> Iterator[Progress]:
        """Hold the lock while the actor adds steps, collected with weights of this `version`."""
        with self.changed:
            yield self._progress
            self._progress.metrics.append({"staleness": self._learner.updates - version})
            self.changed.notify_all()

    # The learner's side.

    def wait_to_learn(self) -> bool:
        """Answers any request for a report meanwhile. False when there is no more to do."""
        with self.changed:
            while not self.stopped:
                # The last report waits for the last gradient step.
                if self.report_wanted and not (self.has_all_steps and self._buffer.is_due):
                    self.report, self.report_wanted = self.take_report(), False
                    self.changed.notify_all()
                if self._buffer.is_due:
                    return True
                idle = self._buffer.warming_up or self.has_all_steps
                self._wait(None if idle else "learner", self._learner_has_work)
            return False

    def learned(self, metrics: dict[str, float]) -> None:
        with self.changed:
            self._progress.metrics.append(metrics)
            self.changed.notify_all()

    def publish(self) -> None:
        self.weights = Weights(self._learner.updates, self._learner.copy_weights())

    def take_report(self) -> Snapshot:
        progress, self._progress, learner = self._progress, Progress(), self._learner
        progress.steps, progress.updates = self._buffer.steps, learner.updates
        progress.latest = {f"train/{side}_waited": s for side, s in self.waited.items()}
        saved = {"learner": learner.save(), "waited": dict(self.waited)}
        return Snapshot(progress, learner.model, saved, self._buffer.pending)

    # Any thread.

    def stop(self, error: BaseException | None = None) -> None:
        with self.changed:
            self.stopped, self.error = True, self.error or error
            self.changed.notify_all()

    def _learner_has_work(self) -> bool:
        return self._buffer.is_due or self.report_wanted

    def _wait(self, side: str | None, until: Callable[[], bool]) -> None:
        start = time.perf_counter()
        self.changed.wait_for(lambda: self.stopped or until())
        if side:
            self.waited[side] += time.perf_counter() - start
