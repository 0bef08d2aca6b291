"""`hotlap.plot`."""

import collections
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError, choose
from hotlap.core.paths import PathLike
from hotlap.launch.entry import public
from hotlap.media import charts, tables
from hotlap.runs import curves
from hotlap.runs.curves import Band, LoggedRun

_AXES = {"steps": "step", "time": "seconds"}
_TITLES = {"steps": "steps", "time": "seconds of training"}


class Result(NamedTuple):
    """One configuration's last values of a metric, over its seeds.

    `iqm` is their interquartile mean. `low` to `high` is its 95% interval, or NaN for one seed.
    """

    env: str
    label: str
    metric: str
    seeds: int
    steps: int
    seconds: float
    iqm: float
    low: float
    high: float
    least: float
    most: float


@public
def plot(
    runs: PathLike | Iterable[PathLike],
    *more: PathLike,
    out: PathLike = "curves.png",
    metric: str | None = None,
    x: str = "steps",
    csv: PathLike | None = None,
) -> list[Result]:
    """Draw learning curves, one for each configuration over its seeds, and compare them.

    Each path is a run, or a folder of runs. `metric` is any key of metrics.jsonl: by default the
    evaluation return if every run has it, else the training return, else the TD error on a
    dataset's held-out episodes. `x` is "steps" or "time".
    """
    charts.require_kind(picture := paths.anchored(out))
    x = choose(x, _AXES, "x axis")
    given = [*([runs] if isinstance(runs, str | os.PathLike) else runs), *more]
    records = curves.find(paths.anchored(path) for path in given)
    metric = _metric(metric, records)
    for record in records:
        if not record.curve("step", metric).size:
            terminal.say(f"{record.path} has not logged {metric}, and is left out.")
    panels: dict[str, dict[str, Band]] = collections.defaultdict(dict)
    results = []
    for env, label, own in curves.grouped([r for r in records if r.curve("step", metric).size]):
        name = f"{label} ({len(own)} seeds)" if len(own) > 1 else label
        panels[env][name] = curves.band([record.curve(_AXES[x], metric) for record in own])
        steps, last = np.array([record.curve("step", metric)[:, -1] for record in own]).T
        seconds = float(np.mean([record.curve("seconds", metric)[0, -1] for record in own]))
        if len({record.seed for record in own}) < len(own):
            terminal.say(f"Some runs of {label} have the same seed, so its interval is too narrow.")
        if steps.min() < 0.9 * steps.max():
            terminal.say(
                f"The runs of {label} end from step {steps.min():,.0f} to {steps.max():,.0f}."
            )
        scores = map(float, [*curves.summary(last), last.min(), last.max()])
        results.append(Result(env, label, metric, len(own), round(steps.mean()), seconds, *scores))
    try:
        charts.draw(panels, picture, _TITLES[x], metric)
        if csv is not None:
            tables.write(paths.anchored(csv), [Result._fields, *results])
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or picture}: {error.strerror}.") from None
    return results


def _metric(asked: str | None, records: Sequence[LoggedRun]) -> str:
    logged = [{key for row in record.rows for key in row} for record in records]
    if not (known := sorted(set().union(*logged))):
        raise UsageError("Nothing has been logged yet. Give a run that has trained.")
    if asked is None:
        is_evaluated = all("eval/return" in keys for keys in logged if keys)
        asked = "eval/return" if is_evaluated else "episode/return"
        if asked not in known and "held_out/td_error" in known:
            asked = "held_out/td_error"
    for group in ("", "eval/", "episode/", "held_out/", "train/"):
        if group + asked in known:
            return group + asked
    return choose(asked, known, "logged metric")
