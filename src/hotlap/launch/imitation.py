"""`--imitate`: from a heuristic or from logged episodes to a run's first weights."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax

from hotlap.compute.devices import Placement
from hotlap.config.head_start import MINARI, SEARCH, Teacher
from hotlap.config.plan import Plan
from hotlap.core import machine, paths, seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import logged, npz
from hotlap.datasets.demonstrations import Demonstration, Demonstrations
from hotlap.envs.base import Envs
from hotlap.launch import environments, searching
from hotlap.policy.episodes import Cuts, play
from hotlap.policy.recording import Recorder
from hotlap.roles import cloning
from hotlap.roles.buffers import require_room
from hotlap.runs.routes import Route
from hotlap.spaces.entities import ListTooLong
from hotlap.spaces.fields import BadData
from hotlap.spaces.spec import Spec

_HELD_OUT, _MOST_HELD_OUT = 0.1, 200
_MOST_DAMAGED, _FAULTS_TO_GIVE_UP = 0.25, 100

_FIRST_EPISODE = 50_000
"""Among the seeds for training, far beyond those that its environments start from."""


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
            model, shown, scores, routes = searching.taught(plan, model, place, quiet)
            return cls(model, training.spec, shown, scores, routes)
        if not quiet:
            terminal.say(f"Cloning {plan.teacher.name}.")
        run, (spec, episodes) = plan.run, _episodes(plan.teacher, plan, training)
        order = seeds.generator(run.seed, "clone", 0).permutation(len(episodes))
        held = min(max(round(_HELD_OUT * len(order)), 1), _MOST_HELD_OUT)
        unseen, seen, everything = (
            [episodes[i] for i in part] for part in (order[:held], order[held:], order)
        )
        sizes = {"updates": run.imitate_updates, "envs": run.envs, "seed": run.seed}
        model = cloning.cloned(
            plan.algo, spec, model, Demonstrations(seen), placement=place, **sizes
        )
        placed, whole = jax.device_put(model, place.device), Demonstrations(everything)
        metrics = cloning.nearness(plan.algo, spec, placed, Demonstrations(unseen))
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
            found.append(f"gets there in {metrics['success']:.0%}")
        if "error" in metrics:
            found.append(f"is off by {metrics['error']:.3f} of half a range, on average")
        return (
            f"The demonstrations are {len(self.demonstrations):,} steps, with a mean return of "
            f"{terminal.number(metrics['teacher_return'])}. In {metrics['episodes']:,} episodes "
            f"held out, the clone {' and '.join(found)}."
        )


def _episodes(teacher: Teacher, plan: Plan, training: Envs) -> tuple[Spec, list[Demonstration]]:
    """With a spec that has room for their longest list."""
    found, spec, steps = list[Demonstration](), training.spec, 0
    for episode in (_logged if teacher.kind == "logged" else _played)(teacher, plan, training):
        found.append(episode)
        steps += len(episode.reward)
        for place, field in spec.observations.lists.items():
            if (room := episode.observation[place].shape[1]) > field.room:
                spec = spec.grown(room)
        if len(found).bit_count() == 1:
            machine.require_memory(2 * steps * spec.observation_bytes, "The demonstrations")
    if len(found) < 2:
        raise UsageError(f"{teacher.name} needs two episodes or more, since one is held out.")
    if clipped := sum(episode.clipped for episode in found):
        terminal.say(f"{clipped:,} of {steps:,} actions were beyond the limits, and are clipped.")
    if spec != training.spec:
        found = [x._replace(observation=spec.refit(x.observation)) for x in found]
    return spec, found


def _logged(teacher: Teacher, _: Plan, training: Envs) -> Iterator[Demonstration]:
    """A few that are damaged are left out. More than a few mean that the data does not fit."""
    spec, faults, read, empty = training.spec, list[str](), 0, 0
    episodes: Iterator[logged.Logged | BadData]
    if teacher.name.startswith(MINARI):
        episodes = logged.from_minari(teacher.name.removeprefix(MINARI))
    else:
        episodes = npz.read(paths.anchored(teacher.name), spec, training.time_limit)
    for read, episode in enumerate(episodes, 1):
        try:
            if isinstance(episode, BadData):
                raise episode
            if len(episode.rewards):
                yield _with_room(episode, spec)
            else:
                empty += 1
        except BadData as error:
            faults.append(f"In episode {read - 1:,} of {teacher.name}, {error}.")
        if len(faults) == read == _FAULTS_TO_GIVE_UP:
            break
    if len(faults) > _MOST_DAMAGED * read:
        raise UsageError(f"{faults[0]} Of the {read:,} episodes read, {len(faults):,} do not fit.")
    if faults:
        terminal.say(f"{len(faults):,} of {read:,} episodes are damaged, and left out. {faults[0]}")
    if empty:
        terminal.say(f"{empty:,} of {read:,} episodes have no whole step, and are left out.")


def _with_room(episode: logged.Logged, spec: Spec) -> Demonstration:
    try:
        return episode.as_demonstration(spec)
    except ListTooLong as error:
        return _with_room(episode, spec.grown(error.room))


def _played(teacher: Teacher, plan: Plan, training: Envs) -> Iterator[Demonstration]:
    function: Any = teacher.loaded().function
    recorder, steps, wanted = Recorder(function), 0, plan.run.imitate_steps
    require_room(wanted, training.spec, {"imitate_steps": wanted})
    with environments.for_teacher(plan, training) as envs:
        for number in itertools.count():
            seed = seeds.env_seeds(plan.run.seed, "train", 1, _FIRST_EPISODE + number)
            steps += play(recorder, envs, seed, (), Cuts(None, None)).lengths[0]
            try:
                yield from recorder.take(training.spec)
            except BadData as error:
                raise UsageError(f"In episode {number:,} of {teacher.name}, {error}.") from None
            if number and steps >= wanted:
                return
