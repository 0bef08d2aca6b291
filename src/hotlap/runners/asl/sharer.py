"""What the actor and the learner share: the replay, the newest weights, and the pace."""

import collections
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.agents.replay_learner import ReplayLearner
from hotlap.envs.base import Step
from hotlap.envs.episodes import Episode


class Weights(NamedTuple):
    """`version` is the number of gradient steps that made them."""

    version: int
    leaves: list[np.ndarray]


class Report(NamedTuple):
    """The run at one moment, between two of the learner's calls, and what led up to it."""

    steps: int
    updates: int
    weights: list[np.ndarray]
    progress: dict[str, Any]
    episodes: list[Episode]
    metrics: dict[str, float]


class Sharer:
    """Everything here is read and written under `changed`, which tells of each change.

    The pace is kept on counts: steps earn gradient steps, the learner waits while it has none to
    take, and the actor waits while more than `lead` are owed.
    """

    def __init__(self, core: ReplayLearner, total: int, lead: int) -> None:
        self.core, self._total, self._lead = core, total, lead
        self.changed = threading.Condition(core.lock)
        self.waited = {"actor": 0.0, "learner": 0.0}
        self.stopped = self.report_wanted = False
        self.report: Report | None = None
        self.error: BaseException | None = None
        self._episodes: list[Episode] = []
        self._metrics: dict[str, list[float]] = collections.defaultdict(list)
        self.publish()

    @property
    def has_all_steps(self) -> bool:
        return self.core.steps >= self._total

    # The actor's side.

    def wait_to_act(self) -> bool:
        """False when there is no more to do."""
        core = self.core
        with self.changed:
            if not self.has_all_steps:
                self._wait("actor", lambda: core.owed <= self._lead or not core.is_due)
            return not (self.stopped or self.has_all_steps)

    def give(self, steps: Sequence[Step], actions: Sequence[np.ndarray], version: int) -> None:
        with self.changed:
            self.core.observe(steps, actions)
            self._episodes += [episode for step in steps for episode in step.episodes]
            self._metrics["staleness"].append(self.core.updates - version)
            self.changed.notify_all()

    # The learner's side.

    def wait_to_learn(self) -> bool:
        """Answers any request for a report meanwhile. False when there is no more to do."""
        with self.changed:
            while not self.stopped:
                # The last report waits for the last gradient step.
                if self.report_wanted and not (self.has_all_steps and self.core.is_due):
                    self.report, self.report_wanted = self.take_report(), False
                    self.changed.notify_all()
                if self.core.is_due:
                    return True
                idle = self.core.warming_up or self.has_all_steps
                self._wait(None if idle else "learner", self._learner_has_work)
            return False

    def learned(self, metrics: Mapping[str, float]) -> None:
        with self.changed:
            for name, value in metrics.items():
                self._metrics[name].append(value)
            self.changed.notify_all()

    def publish(self) -> None:
        self.weights = Weights(self.core.updates, self._copy_weights())

    def take_report(self) -> Report:
        core, episodes, self._episodes = self.core, self._episodes, []
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        progress = core.save_progress() | {"waited": dict(self.waited)}
        return Report(core.steps, core.updates, self._copy_weights(), progress, episodes, means)

    # Anyone's.

    def stop(self, error: BaseException | None = None) -> None:
        with self.changed:
            self.stopped, self.error = True, self.error or error
            self.changed.notify_all()

    def _learner_has_work(self) -> bool:
        return self.core.is_due or self.report_wanted

    def _wait(self, side: str | None, until: Callable[[], bool]) -> None:
        start = time.perf_counter()
        self.changed.wait_for(lambda: self.stopped or until())
        if side:
            self.waited[side] += time.perf_counter() - start

    def _copy_weights(self) -> list[np.ndarray]:
        # The learner's next call writes over its own.
        return [np.array(leaf) for leaf in self.core.learner.weights]
