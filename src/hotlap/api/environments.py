"""The environments that a run trains and is evaluated on."""

import contextlib
import dataclasses
from collections.abc import Sequence

from hotlap.algos.algorithm import Replay
from hotlap.api.plan import Plan
from hotlap.core import machine, seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs, Options
from hotlap.envs.episodes import Metric
from hotlap.envs.opening import open_envs
from hotlap.envs.source import Source
from hotlap.envs.spec import Spec
from hotlap.envs.vector import VectorEnvs
from hotlap.envs.workers import NO_WORKERS_FOR_VECTORS
from hotlap.roles.replay_buffer import fit_to_memory
from hotlap.runners import choice
from hotlap.runs.settings import RunSettings

EPISODES_AT_ONCE = 10


def open_for_training(plan: Plan, stack: contextlib.ExitStack) -> tuple[Plan, Spec, Envs | None]:
    """Build and reset the environments, and fit the plan to what they turn out to be.

    Where workers build their own, one is built here only to be looked at.
    """
    run = choice.fit(plan.run, plan.algo, plan.given, plan.source.is_slow)
    options = Options(run.mask, run.episode_metrics)
    with contextlib.ExitStack() as opened:
        size = 1 if run.is_distributed else run.envs
        envs = opened.enter_context(open_envs(plan.source, size, options, run.env_workers))
        if isinstance(envs, VectorEnvs) and run.workers:
            raise UsageError(NO_WORKERS_FOR_VECTORS)
        if envs.size != size and "envs" in plan.given:
            raise UsageError(f"envs is {size}, but the vector environment holds {envs.size}.")
        envs.reset(seeds.env_seeds(run.seed, "train", envs.size))
        if not run.is_distributed:
            run = dataclasses.replace(run, envs=envs.size, workers=envs.workers)
            stack.enter_context(opened.pop_all())
    return _fit(plan, run, envs.spec), envs.spec, None if run.is_distributed else envs


def _fit(plan: Plan, run: RunSettings, spec: Spec) -> Plan:
    if plan.source.is_instance and run.eval_episodes and run.eval_every != 0:
        remedy = "To be evaluated during training, give a function that builds it."
        if run.eval_every != "auto" or plan.needs_evaluations:
            raise UsageError(f"The one vector environment is busy with training. {remedy}")
        terminal.say(f"The one vector environment is evaluated only at the end. {remedy}")
        run = dataclasses.replace(run, eval_every=0)
    algo = plan.algo.for_runner(run.runner, plan.given).fit(spec, run.envs, plan.given)
    if isinstance(data := algo.data(), Replay):
        if data.learning_starts >= run.steps:
            raise UsageError(
                f"The run's {run.steps:,} steps are all random warm-up, so nothing would be "
                f"learned. Raise --steps, or lower learning_starts from {data.learning_starts:,}."
            )
        algo = fit_to_memory(algo, spec, run.envs, plan.given)
        count = data.batch_size * data.steps_together(run.envs)
        _require_room(count, spec, "batch_size or gradient_steps")
    else:
        _require_room(data.length * run.envs, spec, "envs or n_steps")
    return plan.fitted(algo, run.settled())


def _require_room(count: int, spec: Spec, names: str) -> None:
    """For the data of one update: the observations before and after, gathered and stacked."""
    needed, usable = 3 * count * (spec.observation_bytes + 8), machine.usable_memory()
    if needed > usable:
        raise UsageError(
            f"The {count:,} steps of one update need {needed / 1e9:,.1f} GB, and "
            f"{usable / 1e9:,.1f} GB of memory is free. Lower {names}."
        )


def open_for_evaluation(plan: Plan, spec: Spec, stack: contextlib.ExitStack) -> Envs:
    """Environments placed as the training ones are: never more of them to a process."""
    run = plan.run
    size = min(run.eval_episodes, run.envs)
    envs = open_like(spec, plan.eval_source, size, run.episode_metrics, run.env_workers)
    stack.enter_context(envs)
    if not plan.source.is_instance:
        envs.reset(seeds.env_seeds(run.seed, "select", envs.size))
        spec.require(envs.spec, "training", "evaluation")
    elif plan.eval_env_args:
        raise UsageError("A vector environment is already built: it takes no eval_env_args.")
    return envs


def open_for_filming(plan: Plan, spec: Spec, stack: contextlib.ExitStack) -> Envs:
    """It renders once now, so that an environment which cannot is refused before the run."""
    source = dataclasses.replace(plan.eval_source, renders=True)
    envs = stack.enter_context(open_like(spec, source, 1, (), plan.run.env_workers))
    envs.reset(seeds.env_seeds(plan.run.seed, "select", 1))
    envs.render()
    return envs


def open_like(
    spec: Spec | None, source: Source, size: int, metrics: Sequence[Metric], workers: int
) -> Envs:
    """Environments that play one episode at a time, with masks read as `spec` read them."""
    mask = "auto" if spec is None else spec.mask.key if spec.mask else "none"
    options = Options(mask, tuple(metrics), autoreset=False)
    return open_envs(source, size, options, min(workers, size))
