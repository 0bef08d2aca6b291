"""One run of a search: it is trained and scored, or stopped early if it falls behind."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.config.plan import Plan, Request
from hotlap.config.resolver import SetBy
from hotlap.core.errors import UsageError
from hotlap.launch import resuming, session
from hotlap.launch.session import LaunchOptions, Turns
from hotlap.monitor.events import Event
from hotlap.monitor.selection import sign_of
from hotlap.runs import logs
from hotlap.runs.folder import RunFolder

RUNGS = (0.2, 0.4, 0.7)
"""The shares of its steps at which a trial is compared with the earlier ones."""

_ROWS, _MOST_STEPS = 20, 1.1


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """Higher is better in both lists. `episodes` is empty for a trial that was stopped early."""

    out: Path
    rungs: list[float]
    episodes: list[float]
    seconds: float
    cut: int = 0
    """How many of the episodes were cut short."""


class Attempt(NamedTuple):
    """The plan's `best_by` names the score. `thresholds` has the score needed to pass each rung."""

    plan: Plan
    overrides: Mapping[str, Any]
    thresholds: Sequence[float] | None = None


class _Pruned(Exception):
    """Stops a trial. Unlike `event.stop`, it skips the checkpoint and the closing score."""


def of_trial(plan: Plan) -> dict[str, Any]:
    """Settings that turn off the checkpoints, evaluations and videos that a trial does not need."""
    overrides = {"log_every": max(plan.run.steps // _ROWS, 1), "checkpoint_every": 0}
    overrides |= {"keep_checkpoints": 1, "keep_first": None, "record_best": "none"}  # type: ignore[dict-item]
    return overrides | ({} if plan.run.stop_at else {"eval_every": 0, "best_by": "return"})


def require_equal_steps(own: Plan, usual: Plan) -> None:
    """A run ends on a whole rollout, so longer rollouts could win just by taking more steps."""
    mine, theirs = (x.algo.data().steps_taken(x.run.steps, x.run.envs) for x in (own, usual))
    if mine > _MOST_STEPS * theirs:
        raise UsageError(
            f"Its rollouts would make {mine:,} steps, where the defaults get {theirs:,}. "
            "Raise --steps."
        )


def play_out(attempt: Attempt, launch: LaunchOptions, out: Path) -> Turns:
    """Start a trial, or resume it if it was interrupted. It returns a `TrialResult`."""
    plan, overrides, thresholds = attempt
    run, rungs, episodes = plan.run, list[float](), list[float]()
    cut: list[int] = []
    name, sign = run.metric_name(run.best_by), sign_of(run.best_by)

    def watch(event: Event) -> None:
        if scores := event.scores:
            episodes.extend(sign * x for x in scores.columns()[name])
            cut.extend(scores.cut)
        for threshold in (thresholds or ())[len(rungs) :]:
            if event.kind != "log" or event.step < (end := RUNGS[len(rungs)] * run.steps):
                break
            rungs.append(
                sign * _recent_mean(logs.read(out), f"episode/{name}", end / 2, event.step)
            )
            if rungs[-1] < threshold:
                raise _Pruned

    launch, began = launch._replace(callbacks=[watch, *launch.callbacks]), time.perf_counter()
    try:
        if RunFolder(out).config.exists():
            code = Request(plan.source, type(plan.algo), plan.network)
            yield from resuming.go_on(code, launch, out)
        else:
            own = plan.resolved_with((SetBy.FLAGS, overrides))
            require_equal_steps(own, plan)
            yield from session.begin(own, launch, out)
    except _Pruned:
        pass
    return TrialResult(out, rungs, episodes, time.perf_counter() - began, len(cut))  # type: ignore[return-value]


def _recent_mean(rows: Sequence[Mapping[str, Any]], key: str, first: float, last: int) -> float:
    """The mean of a logged training metric, which needs no evaluation. NaN before any update."""
    learned = (row for before, row in itertools.pairwise(rows) if before.get("updates"))
    logged = [
        row[key] for row in learned if first < row["step"] <= last and row.get(key) is not None
    ]
    return statistics.fmean(logged) if logged else math.nan
