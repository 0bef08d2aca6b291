"""Several environments in turn, each from the weights of the one before."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotlap.api.plan import Plan, Request, make_plan
from hotlap.api.session import Run
from hotlap.core import seeds
from hotlap.envs import resolving
from hotlap.envs.base import Options
from hotlap.envs.opening import open_envs
from hotlap.envs.source import EnvLike
from hotlap.runs import files
from hotlap.runs.folder import PathLike, RunFolder
from hotlap.runs.series import Series

Train = Callable[..., Run]

_NOT_RECORDED = ("algo", "network", "address", "env_args", "eval_env_args", "quiet", "callback")
"""What a run's config.toml may not be able to pass on to the next."""


def require_alike(first: Plan, stages: Sequence[EnvLike]) -> None:
    """Look at every stage now, so that none is refused after hours of training."""
    config, specs = first.as_config(), []
    for stage in stages:
        plan = make_plan(config, None, Request(stage, type(first.algo), first.network))
        with open_envs(plan.source, 1, Options(plan.run.mask)) as envs:
            envs.reset(seeds.env_seeds(plan.run.seed, "train", envs.size))
            specs.append(envs.spec)
        specs[0].require(specs[-1], first.source.label, plan.source.label)


def start(train: Train, stages: Sequence[EnvLike], out: PathLike | None, options: Any) -> Run:
    started, found = time.perf_counter(), [resolving.resolve(stage) for stage in stages]
    with RunFolder.new(out, f"{found[0].label}-curriculum") as folder:
        series = Series(folder.path, stages=[source.name for source in found])
        with series.written(), series.as_one():
            first = train(out=series.folders[0], **options)
            return _finish(train, series, stages, options, first, started)


def go_on(train: Train, resume: Train, series: Series, options: Any) -> Run:
    """A change of settings holds for the stage under way, and for those after it."""
    started = time.perf_counter()
    with RunFolder(series.path).locked(), series.as_one():
        for name in series.stages[len(series.begun) :]:
            resolving.resolve_recorded(name, series.path)  # Refuses what a file may not have run.
        run = resume(RunFolder.existing(series.path).path, **options)
        return _finish(train, series, series.stages, options, run, started)


def _finish(
    train: Train,
    series: Series,
    stages: Sequence[EnvLike],
    options: Mapping[str, Any],
    run: Run,
    started: float,
) -> Run:
    """Train the stages that have not begun. The counts and the score are those of the last."""
    again = {name: options[name] for name in _NOT_RECORDED}
    if again["algo"] is not None and not isinstance(again["algo"], str | type):
        again["algo"] = type(again["algo"])
    for index in range(len(series.begun), len(stages)):
        if run.cut_short:
            break
        before, out = series.folders[index - 1 : index + 1]
        config = before / files.CONFIG
        run = train(stages[index], config=config, init_from=before, out=out, **again)
    return dataclasses.replace(run, out=series.path, seconds=time.perf_counter() - started)
