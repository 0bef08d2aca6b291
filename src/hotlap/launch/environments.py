"""The environments that a run trains and is evaluated on."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from hotlap.compute import devices
from hotlap.config import resolver
from hotlap.config.plan import Plan
from hotlap.core import machine, seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.envs import copies
from hotlap.envs.base import Envs, Options
from hotlap.envs.check import notices, survey
from hotlap.envs.copies import CannotBuild, SameObject, TooManyCopies
from hotlap.envs.episodes import Metric
from hotlap.envs.opening import open_envs
from hotlap.envs.source import Source
from hotlap.envs.vector import VectorEnvs
from hotlap.envs.workers import NO_WORKERS_FOR_VECTORS
from hotlap.launch import placing, spaces_only
from hotlap.roles.buffers import fit_to_memory
from hotlap.spaces.reading import UNMEASURED, USUAL, SpaceOptions
from hotlap.spaces.spec import Spec


def open_for_training(plan: Plan, stack: contextlib.ExitStack) -> tuple[Plan, Envs]:
    """Build and reset the environments, and resolve the plan for their spaces.

    If workers build their own, one is built here only to read its spaces, and is closed.
    """
    plan = placing.before_opening(
        plan.resolved_with(cores=machine.cores(), backend=plan.source.backend)
    )
    run, obeyed = plan.run, resolver.chosen(plan.layers, resolver.SetBy.RUN)
    if declared := spaces_only.SpacesOnly.of(plan):
        declared.refuse_unused({name: getattr(run, name) for name in plan.given & run.changed()})
        plan = plan if plan.facts.device else placing.on_the_faster(plan, declared)
        return _fitted(plan, declared), declared
    with contextlib.ExitStack() as opened:
        size = 1 if run.is_distributed else run.envs
        try:
            envs = opened.enter_context(open_envs(plan.source, size, plan.options, run.env_workers))
        except TooManyCopies:
            if obeyed & {"envs", "workers"}:
                raise
            terminal.say(f"{plan.source.label} does not allow {size} copies: training on one.")
            envs = opened.enter_context(open_envs(plan.source, 1, plan.options))
        if envs.backend == "jax" != run.backend:  # A factory's back end is only known now.
            source = plan.source.on_backend("jax")
            return open_for_training(dataclasses.replace(plan, source=source), stack)
        if (suited := plan.resolved_with(defaults=dict(envs.defaults))).options != plan.options:
            return open_for_training(suited, stack)
        envs.refuse_unused({name: getattr(run, name) for name in plan.given & run.changed()})
        if isinstance(envs, VectorEnvs) and run.workers:
            raise UsageError(NO_WORKERS_FOR_VECTORS)
        if envs.size != size and "envs" in obeyed:
            raise UsageError(f"envs is {size}, but the vector environment holds {envs.size}.")
        if not spaces_only.can_step(plan, envs):
            opened.close()
            return open_for_training(spaces_only.without_evaluation(plan), stack)
        if run.backend != "jax":  # A JAX reset compiles, so it waits for the final size.
            reset(envs, run.seed, "train")
        if room := _room_for_lists(plan, envs):
            plan = dataclasses.replace(plan, reading=dataclasses.replace(plan.reading, room=room))
            if envs.size == 1 and not run.is_distributed:
                # The factory may always return this object, which closing could break.
                copies.release(envs)
                with contextlib.suppress(CannotBuild):
                    again = open_for_training(plan, stack)
                    stack.enter_context(opened.pop_all())
                    return again
            opened.close()
            return open_for_training(plan, stack)
        plan = plan if plan.facts.device else placing.on_the_faster(plan, envs)
        if plan.run.envs != run.envs and not (run.is_distributed or plan.source.is_instance):
            opened.close()
            return open_for_training(plan, stack)
        if run.backend == "jax":
            reset(_placed(envs, plan), run.seed, "train")
        if not run.is_distributed:
            stack.enter_context(opened.pop_all())
    return _fitted(plan, envs), envs


def _fitted(plan: Plan, envs: Envs) -> Plan:
    sizes = {} if plan.run.is_distributed else {"envs": envs.size, "workers": envs.workers}
    plan = plan.resolved_with(spec=envs.spec, defaults=dict(envs.defaults), opened=sizes)
    if plan.dataset:  # It has no replay buffer.
        return plan
    obeyed = resolver.chosen(plan.layers, resolver.SetBy.RUN)
    return dataclasses.replace(
        plan, algo=fit_to_memory(plan.algo, envs.spec, plan.run.envs, obeyed)
    )


def in_place_of(training: Envs, source: Source, plan: Plan, stack: contextlib.ExitStack) -> Envs:
    """Replace the training environments by those of `source`, unless workers build their own."""
    if plan.run.is_distributed:
        return training
    training.close()
    envs = stack.enter_context(open_envs(source, training.size, plan.options, training.workers))
    reset(envs, plan.run.seed, "train")
    return envs


def _placed(envs: Envs, plan: Plan) -> Envs:
    """Move JAX environments to their device before the first reset, to compile it only there."""
    if envs.backend == "jax" and not plan.run.is_distributed:
        device = devices.find(plan.run.device)
        envs.place(devices.placement_on(device)._replace(compiler=plan.run.compiler))
    return envs


def _room_for_lists(plan: Plan, envs: Envs) -> int | None:
    """The room that lists need, or None if it is known. It also warns if `picks` would fit."""
    spec = envs.spec
    lists = survey.Lists.of(envs) if spec.has_unmeasured_lists else None
    if "picks" not in resolver.chosen(plan.layers, resolver.SetBy.RESUMED) and (
        lists or spec.reading.max_entities
    ):
        rooms = {place: field.room for place, field in spec.observations.lists.items()}
        fitting = notices.fitting_picks(spec, lists.longest if lists else rooms)
        for text, remedy in notices.unused_picks(fitting):
            terminal.say(f"Warning: {text} {remedy}")
    return lists.room(spec) if lists else None


def for_evaluation(
    plan: Plan, training: Envs, end_training: Callable[[], None], stack: contextlib.ExitStack
) -> tuple[Plan, Callable[[], Envs]]:
    """Open the evaluation environments, with no more to a process than training has.

    If no further copy can be built while training's are open, the run is evaluated only at its end.
    """
    run, source, spec = plan.run, plan.eval_source, training.spec
    if source.is_instance and plan.eval_env_args:
        raise UsageError("A vector environment is already built: it takes no eval_env_args.")
    size, metrics = min(int(run.eval_episodes), run.envs), run.episode_metrics
    try:
        envs = stack.enter_context(open_like(spec, source, size, metrics, run.env_workers))
    except SameObject:
        why = f"{source.label} returns the same environment each time."
        remedy = "To be evaluated during training, it has to build a new one at every call."
    except CannotBuild:
        if plan.eval_env_args and _can_build(plan.source):
            raise
        why, remedy = f"{source.label} allows no further copy.", "There will be no best checkpoint."
    else:
        if source.is_instance:
            why = "The one vector environment is busy with training."
            remedy = "To be evaluated during training, give a function that builds it."
            return _evaluated_at_the_end(plan, why, remedy), lambda: envs
        reset(_placed(envs, plan), run.seed, "select")
        spec.require(envs.spec, "training", "evaluation")
        return plan, lambda: envs

    def after_training() -> Envs:
        """For an environment that allows one copy: reuse the training object, or replace it."""
        end_training()
        like = functools.partial(open_like, spec, source, 1, metrics, 0)
        copies.release(training)
        with contextlib.suppress(CannotBuild):
            return stack.enter_context(like())
        training.close()
        return stack.enter_context(like())

    return _evaluated_at_the_end(plan, why, remedy), after_training


def _evaluated_at_the_end(plan: Plan, why: str, remedy: str) -> Plan:
    if plan.run.eval_every == 0:
        return plan
    later = plan.with_run(eval_every=0)
    if plan.asked["eval_every"] != "auto" or later.run.unused(plan.given, later):
        raise UsageError(f"{why} {remedy} With eval_every=0 it is evaluated only at the end.")
    terminal.say(f"{why} It is evaluated only at the end. {remedy}")
    return later


def _can_build(source: Source) -> bool:
    with contextlib.suppress(CannotBuild), open_envs(source, 1, Options()):
        return True
    return False


@contextlib.contextmanager
def for_teacher(plan: Plan, training: Envs) -> Iterator[Envs]:
    """An environment for the teacher: a new copy, or else training's, which are then reset."""
    with contextlib.ExitStack() as stack:
        envs = training
        with contextlib.suppress(SameObject, CannotBuild):
            envs = stack.enter_context(open_like(training.spec, plan.source, 1, (), 0))
        yield envs
    if envs is training or plan.source.is_instance:
        reset(training, plan.run.seed, "train")


def for_filming(plan: Plan, spec: Spec, stack: contextlib.ExitStack) -> Envs | None:
    """The environment for videos. It renders once now, so that a failure comes before training."""
    if plan.run.record_best == "none":
        return None
    source = dataclasses.replace(plan.eval_source, renders=True)
    envs = stack.enter_context(open_like(spec, source, 1, (), plan.run.env_workers))
    reset(envs, plan.run.seed, "select")
    envs.render()
    return envs


def reset(envs: Envs, seed: int, purpose: seeds.Purpose) -> None:
    envs.with_room(lambda: envs.reset(seeds.env_seeds(seed, purpose, envs.size)))


def _mask_of(spec: Spec | None) -> str:
    return "auto" if spec is None else spec.mask.key if spec.mask else "none"


def open_like(
    spec: Spec | None,
    source: Source,
    size: int,
    metrics: Sequence[Metric],
    workers: int,
    otherwise: SpaceOptions = USUAL,
) -> Envs:
    """Environments that play one episode at a time, with masks read as `spec` read them."""
    reading = spec.reading if spec else otherwise
    if source.renders and reading.room:  # Growing a list later would show an episode's start twice.
        reading = dataclasses.replace(reading, room=max(reading.room, UNMEASURED))
    options = Options(_mask_of(spec), tuple(metrics), autoreset=False, reading=reading)
    return open_envs(source, size, options, min(workers, size))
