"""`--imitate`: from a heuristic or from logged episodes to a run's first weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax

from hotlap.compute.devices import Placement
from hotlap.config.plan import Plan
from hotlap.config.warm_start import SEARCH, Teacher
from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import reading
from hotlap.datasets.demonstrations import Demonstration, Demonstrations
from hotlap.envs.base import Envs
from hotlap.launch import environments, searching
from hotlap.policy.episodes import Cuts, play
from hotlap.policy.recording import Recorder
from hotlap.roles import cloning
from hotlap.roles.buffers import require_room
from hotlap.runs.routes import Route
from hotlap.runs.settings import HELD_OUT
from hotlap.spaces.fields import BadData
from hotlap.spaces.spec import Spec


class Clone(NamedTuple):
    """`metrics` are those of the episodes that were held out."""

    model: Any
    spec: Spec
    demonstrations: Demonstrations
    metrics: dict[str, float]
    routes: Sequence[Route] = ()

    @classmethod
    def of(cls, plan: Plan, training: Envs, model: Any, place: Placement, quiet: bool) -> Self:
        assert plan.teacher
        plan.teacher.require_named()
        if plan.teacher.kind == SEARCH:
            model, demonstrations, scores, routes = searching.taught(plan, model, place, quiet)
            return cls(model, training.spec, demonstrations, scores, routes)
        if not quiet:
            terminal.say(f"Cloning {plan.teacher.name}.")
        run, (spec, whole) = plan.run, _episodes(plan.teacher, plan, training)
        order, held = whole.split(run.seed, HELD_OUT)
        if not held:
            raise UsageError(f"{plan.teacher.name} needs two episodes or more: one is held out.")
        whole, unseen, seen = (
            Demonstrations(whole.episodes(part)) for part in (order, order[:held], order[held:])
        )
        sizes = {"updates": run.imitate_updates, "envs": run.envs, "seed": run.seed}
        model = cloning.cloned(plan.algo, spec, model, seen, placement=place, **sizes)
        chosen = cloning.greedy_actions(plan.algo, jax.device_put(model, place.device), unseen)
        metrics = cloning.nearness(spec, chosen, unseen.action)
        metrics |= {"episodes": held, "teacher_return": whole.mean_return}
        return cls(model, spec, whole, metrics)

    @property
    def row(self) -> dict[str, float]:
        return {f"imitation/{name}": value for name, value in self.metrics.items()}

    def __str__(self) -> str:
        metrics, found = self.metrics, []
        if "agreement" in metrics:
            found.append(f"chooses the same in {metrics['agreement']:.1%} of steps")
        if "success" in metrics:
            found.append(f"reaches the goal in {metrics['success']:.0%}")
        if "error" in metrics:
            found.append(f"is off by {metrics['error']:.3f} of half a range, on average")
        return (
            f"The demonstrations are {len(self.demonstrations):,} steps, with a mean return of "
            f"{terminal.number(metrics['teacher_return'])}. In {metrics['episodes']:,} episodes "
            f"held out, the clone {' and '.join(found)}."
        )


def _episodes(teacher: Teacher, plan: Plan, training: Envs) -> tuple[Spec, Demonstrations]:
    """The teacher's episodes, and a spec with room for their longest list."""
    if teacher.kind == "logged":
        return reading.read(teacher.name, training.spec, training.time_limit)
    return reading.gathered(_played(teacher, plan, training), training.spec)


def _played(teacher: Teacher, plan: Plan, training: Envs) -> Iterator[Demonstration]:
    function: Any = teacher.loaded().function
    recorder, steps, wanted = Recorder(function), 0, plan.run.imitate_steps
    require_room(wanted, training.spec, {"imitate_steps": wanted})
    with environments.for_teacher(plan, training) as envs:
        for number, seed in enumerate(searching.teacher_seeds(plan.run.seed)):
            steps += play(recorder, envs, [seed], (), Cuts(None, None)).lengths[0]
            try:
                yield from recorder.take(training.spec)
            except BadData as error:
                raise UsageError(f"In episode {number:,} of {teacher.name}, {error}.") from None
            if number and steps >= wanted:
                return
