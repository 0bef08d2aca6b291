"""`--dataset`, and any run that needs no simulator: its spaces, its episodes and its runner."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from hotlap.compute.devices import Placement
from hotlap.config.plan import Plan
from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import npz, reading
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Envs
from hotlap.envs.local import spaces_of, stacks_frames
from hotlap.envs.source import kind_of, time_limit
from hotlap.runners.job import Job
from hotlap.runners.offline import OfflineRunner
from hotlap.spaces.spec import Spec


class Unplayed(Envs):
    """The spaces of environments that the run never resets or steps, if they exist at all."""

    def __init__(self, plan: Plan, spec: Spec, limit: int | None) -> None:
        self.name, self.size, self.defaults = plan.source.label, plan.run.envs, plan.facts.defaults
        self.spec, self.time_limit = spec, limit
        self.reset([])

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """None for a run that plays, or whose back end shows its spaces only when it is reset."""
        source, run, teacher = plan.source, plan.run, plan.teacher
        only_clones = teacher and teacher.kind == "logged" and not run.steps
        name = teacher.name if teacher and only_clones else plan.dataset
        if not name or run.eval_episodes or source.is_instance or source.backend != "gymnasium":
            return None
        if teacher:
            teacher.require_named()
        if source.maker is None:
            return cls(plan, reading.spec_of(name, plan.options), run.limit or npz.UNKNOWN)
        if (kind := kind_of(env := source.build())) == "jax":
            return None
        with contextlib.closing(env):
            if kind != "gymnasium":
                return None
            spaces = spaces_of(env, source.label)
            spec = reading.spec_of(name, plan.options, spaces, stacks_frames(env))
            return cls(plan, spec, time_limit(env))

    def reset(self, seeds: Sequence[int]) -> None:
        self.observation = self.spec.observations.zeros(self.size)
        self.mask = self.spec.all_legal(self.size)

    def make_room(self, room: int) -> None:
        self.spec = self.spec.grown(room)

    def close(self) -> None:
        pass

    def _never(self, *_: Any) -> NoReturn:
        raise NotImplementedError

    step = native_observations = unfinished = render = _never  # type: ignore[assignment]


class Offline(NamedTuple):
    """A run's dataset. `spec` has room for its longest list."""

    spec: Spec
    dataset: Demonstrations
    held_out: np.ndarray
    remarks: list[str]

    @classmethod
    def of(cls, plan: Plan, envs: Envs) -> Self:
        assert plan.dataset
        if envs.spec.reading.game:
            raise UsageError(f"A dataset is of one agent, and {envs.name} is a game of several.")
        spec, dataset = reading.read(plan.dataset, envs.spec, envs.time_limit)
        order, held = dataset.split(plan.run.seed, float(plan.run.held_out))
        remarks = [
            f"The dataset has {len(dataset):,} steps in {len(order):,} episodes, with a mean "
            f"return of {terminal.number(dataset.mean_return)}. A time limit cut "
            f"{dataset.truncated:,} of them, and {held:,} are held out."
        ]
        if spec.reading.logged:
            remarks.append(
                "The spaces above are inferred from the dataset, and the policy keeps to the "
                "actions' range there. If they are wrong, name the environment."
            )
        if not plan.run.eval_episodes:
            remarks.append("No episode is played, so nothing that is logged is a measured return.")
        return cls(spec, dataset, order[:held], remarks)

    def make(self, job: Job, model: Any, place: Placement, _: Envs) -> OfflineRunner:
        return OfflineRunner(self.dataset, self.held_out, job, model, place)
