"""One run of a search, wherever it goes: it is scored, or stopped once it falls behind."""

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
from hotlap.runs import logs
from hotlap.runs.folder import RunFolder

RUNGS = (0.2, 0.4, 0.7)
"""The shares of its steps at which a trial is compared with the earlier ones."""

_ROWS, _MOST_STEPS = 20, 1.1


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


def require_equal_steps(own: Plan, usual: Plan) -> None:
    """A run ends with a whole rollout, and must not win by the steps that this adds."""
    mine, theirs = (x.algo.data().steps_taken(x.run.steps, x.run.envs) for x in (own, usual))
    if mine > _MOST_STEPS * theirs:
        raise UsageError(
            f"Its rollouts would make {mine:,} steps, where the defaults get {theirs:,}. "
            "Raise --steps."
        )


def play_out(attempt: Attempt, launch: LaunchOptions, out: Path) -> Turns:
    """Begin it, or go on if it was cut off. It returns an `Outcome`."""
    plan, overrides, bars = attempt
    run, rungs, episodes = plan.run, list[float](), list[float]()
    name, sign = run.metric_name(run.best_by), -1 if run.best_by.startswith("-") else 1

    def watch(event: Event) -> None:
        if scores := event.scores:
            episodes.extend(sign * x for x in scores.columns()[name])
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
            own = plan.knowing((SetBy.FLAGS, overrides))
            require_equal_steps(own, plan)
            yield from session.begin(own, launch, out)
    except _Behind:
        pass
    return Outcome(out, rungs, episodes, time.perf_counter() - began)  # type: ignore[return-value]


def _lately(rows: Sequence[Mapping[str, Any]], key: str, first: float, last: int) -> float:
    """The mean of training's episodes, which costs no evaluation. NaN if none shows learning."""
    learned = (row for before, row in itertools.pairwise(rows) if before.get("updates"))
    logged = [
        row[key] for row in learned if first < row["step"] <= last and row.get(key) is not None
    ]
    return statistics.fmean(logged) if logged else math.nan
