"""Where a run's experience comes from: its environments, or with `--dataset` logged episodes."""

from collections.abc import Sequence
from typing import Any

from hotlap.compute.devices import Placement
from hotlap.config.plan import Plan
from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import reading
from hotlap.envs.base import Envs
from hotlap.monitor.runner import Runner
from hotlap.runners.growing import GrowingRunner
from hotlap.runners.job import Job
from hotlap.runners.offline import OfflineRunner
from hotlap.spaces.spec import Spec


def experience_of(plan: Plan, spec: Spec, envs: Envs) -> "Online | Offline":
    """Each has the run's `spec`, a `label` and `remarks` to print, and builds the runner."""
    return Offline(plan, plan.dataset, envs) if plan.dataset else Online(plan, spec, envs)


class Online:
    def __init__(self, plan: Plan, spec: Spec, envs: Envs) -> None:
        run, self._kind, self._envs = plan.run, plan.kind, envs
        workers = f" in {run.workers} {run.runner} workers" if run.workers else ""
        self.spec, self.label, self.remarks = spec, f"{run.envs} envs{workers}", list[str]()

    def runner(self, job: Job, model: Any, place: Placement, rooms: Sequence[int]) -> Runner:
        def make(job: Job, model: Any) -> Runner:
            return self._kind.make(job, model, place, self._envs)

        if self.spec.rooms:
            return GrowingRunner(make, job, model, self._envs, rooms)
        return make(job, model)


class Offline:
    """Its `spec` has room for the longest list in the dataset."""

    def __init__(self, plan: Plan, name: str, envs: Envs) -> None:
        if envs.spec.reading.game:
            raise UsageError(f"A dataset is of one agent, and {envs.name} is a game of several.")
        self.spec, dataset = reading.read(name, envs.spec, envs.time_limit)
        order, held = dataset.split(plan.run.seed, float(plan.run.held_out))
        self._dataset, self._held_out, self.label = dataset, order[:held], f"the dataset {name}"
        self.remarks = [
            f"The dataset has {len(dataset):,} steps in {len(order):,} episodes, with a mean "
            f"return of {terminal.number(dataset.mean_return)}. A time limit cut "
            f"{dataset.truncated:,} of them, and {held:,} are held out."
        ]
        if self.spec.reading.logged:
            self.remarks.append(
                "The spaces above are inferred from the dataset, and the policy keeps to the "
                "actions' range there. If they are wrong, name the environment."
            )
        if not plan.run.eval_episodes:
            self.remarks.append("No episode is played, so no logged figure is a measured return.")

    def runner(self, job: Job, model: Any, place: Placement, _: Sequence[int]) -> Runner:
        return OfflineRunner(self._dataset, self._held_out, job, model, place)
