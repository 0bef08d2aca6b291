"""One run of a search, wherever it goes: it is scored, or stopped once it falls behind."""

import dataclasses
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotlap.config.plan import Plan, Request
from hotlap.config.resolver import SetBy
from hotlap.launch import resuming, session
from hotlap.launch.session import LaunchOptions, Turns
from hotlap.monitor.events import Event
from hotlap.runs import logs
from hotlap.runs.folder import RunFolder

RUNGS = (0.2, 0.4, 0.7)
"""The shares of its steps at which a trial is compared with the earlier ones."""

_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Higher is better in both lists. `episodes` is empty for a trial that was stopped early."""

    out: Path
    rungs: list[float]
    episodes: list[float]
    seconds: float


class Attempt(NamedTuple):
    """`plan` has the score to maximise as `best_by`. `bars` has the least to reach at each rung."""

    plan: Plan
    overrides: Mapping[str, Any]
    bars: Sequence[float] | None = None


class _Behind(Exception):
    """Unlike `event.stop`, it spares the checkpoint and the closing score."""


def of_trial(plan: Plan) -> dict[str, Any]:
    """The settings that spare a trial all that it needs neither to learn nor to be scored."""
    spared = {"log_every": max(plan.run.steps // _ROWS, 1), "checkpoint_every": 0}
    spared |= {"keep_checkpoints": 1, "keep_first": None, "record_best": "none"}  # type: ignore[dict-item]
    return spared | ({} if plan.run.stop_at else {"eval_every": 0, "best_by": "return"})


def play_out(attempt: Attempt, launch: LaunchOptions, out: Path) -> Turns:
    """Begin it, or go on if it was cut off. It returns an `Outcome`."""
    plan, overrides, bars = attempt
    run, rungs, episodes = plan.run, list[float](), list[float]()
    name, sign = run.metric_name(run.best_by), -1 if run.best_by.startswith("-") else 1

    def watch(event: Event) -> None:
        if scores := event.scores:
            column = np.array(scores.columns()[name], float)
            usual = scores.means().get(name, math.nan)  # For episodes that did not report it.
            episodes.extend((sign * np.where(np.isnan(column), usual, column)).tolist())
        for bar in (bars or ())[len(rungs) :]:
            if event.kind != "log" or event.step < (end := RUNGS[len(rungs)] * run.steps):
                break
            rungs.append(sign * _lately(logs.read(out), f"episode/{name}", end / 2, event.step))
            if rungs[-1] < bar:
                raise _Behind

    launch, began = launch._replace(callbacks=[watch, *launch.callbacks]), time.perf_counter()
    try:
        if RunFolder(out).config.exists():
            code = Request(plan.source, type(plan.algo), plan.network)
            yield from resuming.go_on(code, launch, out)
        else:
            yield from session.begin(plan.knowing((SetBy.FLAGS, overrides)), launch, out)
    except _Behind:
        pass
    return Outcome(out, rungs, episodes, time.perf_counter() - began)  # type: ignore[return-value]


def _lately(rows: Sequence[Mapping[str, Any]], key: str, first: float, last: int) -> float:
    """The mean of training's episodes, which costs no evaluation. NaN if none has ended."""
    logged = [x for row in rows if first < row["step"] <= last and (x := row.get(key)) is not None]
    return statistics.fmean(logged) if logged else math.nan
