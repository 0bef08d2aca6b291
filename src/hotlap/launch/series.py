"""Several runs as one: seeds side by side, or the stages of a curriculum in turn."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hotlap.algos.algorithm import Algorithm
from hotlap.config import trust
from hotlap.config.plan import Plan, Request, make_plan, plan_to_resume, plan_to_train
from hotlap.config.resolver import SetBy
from hotlap.config.warm_start import Origin
from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.core.settings import counted
from hotlap.envs.base import HasRoles
from hotlap.envs.copies import CannotBuild
from hotlap.envs.opening import open_envs
from hotlap.envs.source import Source
from hotlap.launch import environments, league, resuming, session
from hotlap.launch.scheduler import Scheduler, Work
from hotlap.launch.session import LaunchOptions, Run
from hotlap.media import notebook
from hotlap.policy.scores import Estimate
from hotlap.runs import config as configs
from hotlap.runs import logs
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series, first_run

_SECONDS_BETWEEN_LINES = 10


def of_seeds(plan: Plan, launch: LaunchOptions, out: PathLike | None, count: Any, most: Any) -> Run:
    numbers = range(plan.run.seed, plan.run.seed + counted("seeds", count))
    try:
        scheduler = Scheduler(plan, len(numbers), launch, most)
    except HasRoles as found:
        plan = league.for_role(plan, found.rules, found.rules.roles[0])
        scheduler = Scheduler(plan, len(numbers), launch, most)
    with RunFolder.new(out, plan.title) as folder:
        series = Series.of_seeds(folder.path, numbers)
        with series.written():
            return _side_by_side(series, folder, scheduler, Request(), launch.quiet)


def of_stages(
    stages: Sequence[Source], request: Request, launch: LaunchOptions, out: PathLike | None
) -> Run:
    plan = plan_to_train(request._replace(env=stages[0]))
    if plan.dataset:
        raise UsageError("A dataset goes with one environment, not with a curriculum.")
    if not plan.run.steps:
        raise UsageError("A curriculum needs steps above 0. To clone alone, give one stage.")
    _require_alike(plan, stages)
    with RunFolder.new(out, f"{stages[0].label}-curriculum") as folder:
        series = Series.of_stages(folder.path, [source.name for source in stages])
        for stage in _recorded_stages(series):
            trust.remember(stage)
        with series.written():
            return _in_turn(series, folder, Work(session.begin, plan, launch), stages[1:], request)


def go_on(series: Series, request: Request, launch: LaunchOptions, most: Any) -> Run:
    """Resume a series. Changes apply to every seed, or to the current stage and later ones."""
    with (folder := RunFolder(series.path)).locked():
        if series.in_turn:
            left = _recorded_stages(series)[len(series.begun) :]
            stages = [trust.environment(None, stage, request.trust) for stage in left]
            return _in_turn(series, folder, Work(resuming.go_on, request, launch), stages, request)
        # The seeds that have not begun take the settings of the first that has.
        file, record = configs.read_run(RunFolder(first_run(series.begun[0])).config)
        plan = plan_to_resume(file, record, request)
        if series.begun != series.folders:
            plan = dataclasses.replace(plan, origin=Origin.of_run(record))
        scheduler = Scheduler(plan, len(series.runs), launch, most)
        code: Any = {"env": scheduler.plan.source, "algo": type(plan.algo), "network": plan.network}
        return _side_by_side(series, folder, scheduler, request._replace(**code), launch.quiet)


def _side_by_side(
    series: Series, folder: RunFolder, scheduler: Scheduler, request: Request, quiet: bool
) -> Run:
    """`request` is for the runs that have begun."""
    works = {
        out: Work(
            league.begin, scheduler.plan.resolved_with((SetBy.FLAGS, overrides)), scheduler.each
        )
        for out, overrides in zip(series.folders, series.runs.values(), strict=True)
    } | dict.fromkeys(series.begun, Work(league.go_on, request, scheduler.each))
    ended: dict[Path, Any] = {}
    poll = _progress(series, scheduler, quiet or not scheduler.each.quiet)

    def is_worth_trying(_: Any) -> bool:
        """If one seed raised a `UsageError`, the next would too."""
        is_refused = any(isinstance(outcome, UsageError) for outcome in ended.values())
        return not (is_refused and scheduler.in_this_thread)

    with series.as_one(), scheduler:
        left = itertools.takewhile(is_worth_trying, works.items())
        scheduler.run(folder, left, ended.__setitem__, poll)
    poll(True)
    outcomes = {out: ended[out] for out in works if out in ended}
    if failed := {out.name: e for out, e in outcomes.items() if isinstance(e, BaseException)}:
        error = next(iter(failed.values()))
        error.add_note(f"{len(failed)} of {len(works)} seeds failed: {', '.join(failed)}.")
        if isinstance(error, CannotBuild):
            error.add_note("If only one copy of it can run at a time, add --jobs 1.")
        raise error
    folder.require_in_place()
    session.leave_curve(series.path)
    return _over_seeds(series.path, list(outcomes.values()))


def _over_seeds(out: Path, runs: Sequence[Run]) -> Run:
    scores = [run.eval_mean for run in runs if run.eval_mean is not None]
    return Run(
        out=out,
        steps=sum(run.steps for run in runs),
        updates=sum(run.updates for run in runs),
        seconds=max(run.seconds for run in runs),
        steps_per_second=statistics.fmean(run.steps_per_second for run in runs),
        eval_mean=statistics.fmean(scores) if scores else None,
        cut_short=any(run.cut_short for run in runs),
        runs=tuple(runs),
        score=Estimate.of(scores) if scores else None,
        roles={x: _over_seeds(out, [run.roles[x] for run in runs]) for x in runs[0].roles},
        episodes_cut=sum(run.episodes_cut for run in runs),
    )


def _progress(series: Series, scheduler: Scheduler, quiet: bool) -> Callable[..., None]:
    """A function that prints the progress of all seeds, since parallel runs are quiet."""
    shown_at, curve = time.monotonic(), notebook.LiveCurve(series.path, quiet)
    if not quiet:
        where = paths.relative(series.path)
        title = f"{len(series.runs)} seeds, {scheduler.jobs} at a time, in {where}"
        terminal.say("\n".join([title, *scheduler.remarks]))

    def poll(is_last: bool = False) -> None:
        nonlocal shown_at
        curve.refresh(is_last)
        if not quiet and time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
            shown_at, rows = time.monotonic(), map(logs.read, map(first_run, series.folders))
            steps = ", ".join(f"{own[-1]['step'] if own else 0:,}" for own in rows)
            terminal.say(f"Steps of each, of {scheduler.plan.run.steps:,}: {steps}")

    return poll


def _in_turn(
    series: Series, folder: RunFolder, first: Work, left: Sequence[Source], request: Request
) -> Run:
    """Train the stages in order. Each starts with the settings and weights of the one before.

    The result has the counts and the score of the last stage.
    """
    algo = type(request.algo) if isinstance(request.algo, Algorithm) else request.algo
    # Keep only the parts of the request that a run's config.toml may be unable to store.
    request = request._replace(algo=algo, preset=None, set={}, imitate=None)
    current, *later = series.folders[-len(left) - 1 :]
    with series.as_one():
        run = session.finish(first.start(current))
        for stage, out in zip(left, later, strict=True):
            if run.cut_short:
                break
            folder.require_in_place()
            config = RunFolder(run.out).config
            plan = plan_to_train(request._replace(env=stage, config=config, init_from=run.out))
            run = session.finish(session.begin(plan, first.launch, out))
    return dataclasses.replace(run, out=series.path)


def _recorded_stages(series: Series) -> list[configs.Config]:
    """A config for each stage. It lists all the stages, so trust covers only this curriculum."""
    names = [str(overrides.get("env")) for overrides in series.runs.values()]
    return [configs.Config(env=name, env_args={"stages": names}) for name in names]


def _require_alike(first: Plan, stages: Sequence[Source]) -> None:
    """Check every stage's spaces now, so that none is refused after hours of training."""
    config, specs = first.as_config(), []
    for stage in stages:
        plan = make_plan(config, Request(stage, type(first.algo), first.network))
        with open_envs(plan.source, 1, plan.options) as envs:
            environments.reset(envs, plan.run.seed, "train")
            specs.append(envs.spec)
        specs[0].require(specs[-1], first.source.label, plan.source.label)
