"""Learning curves: read from runs, grouped by configuration, and aggregated over seeds."""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.core.settings import tagged
from hotlap.policy.scores import student
from hotlap.runs import config as configs
from hotlap.runs import files, logs, series, upgrade
from hotlap.runs.settings import DISTRIBUTED, RunSettings

_RESAMPLES, _POINTS = 2000, 200
_RETURNS = {"episode/return": "training", "eval/return": "evaluation"}
_ESTIMATES = {"held_out/logged_return": "logged", "held_out/start_value": "estimate"}


class LoggedRun(NamedTuple):
    path: Path
    env: str
    algo: str
    seed: Any
    configuration: dict[str, Any]
    rows: list[dict[str, Any]]
    role: str | None

    @classmethod
    def of(cls, path: Path) -> Self:
        config, record = configs.read_run(path / files.CONFIG)
        idle = tagged("upkeep", RunSettings)
        idle |= set() if config.settings.get("runner") in DISTRIBUTED else {"workers"}
        flat = upgrade.of_settings(config.flat())
        own = {k.replace("_args.", ".", 1): v for k, v in flat.items() if k not in idle}
        own["imitate"] = record.imitate
        own["init_from"] = record.init_from and str(Path(record.init_from).parent.parent)
        # The step is rounded, because seeds that were resumed together differ slightly in it.
        own["before"] = [
            f"{change['setting']}={change['from']} to step {change['step']:.2g}"
            for change in record.changes
            if change["setting"] not in idle
        ]
        seed, role = config.settings.get("seed"), record.spec.reading.role
        env = f"{config.env} ({role})" if role else config.env or config.dataset or ""
        return cls(path, env, config.algo or "", seed, own, logs.read(path), role)

    def curve(self, x: str, metric: str) -> np.ndarray:
        """The points where both keys were logged, as an array of shape (2, points)."""
        pairs = ((row.get(x, ""), row.get(metric, "")) for row in self.rows)
        points = [p for p in pairs if all(type(v) in (int, float) and abs(v) < 1e300 for v in p)]
        return np.array(points, float).reshape(-1, 2).T


class Band(NamedTuple):
    """The interquartile mean, and its 95% interval, which is NaN for one seed."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def find(paths: Iterable[Path]) -> list[LoggedRun]:
    """The runs at `paths`, each of which is a run or a folder with runs in it."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not (runs := list(_runs_in(path, depth=2))):
            raise UsageError(f"{path} is not a run folder, and holds none. Check the path.")
        found |= {run.resolve(): run for run in runs}
    return [LoggedRun.of(path) for path in found.values()]


def grouped(records: Sequence[LoggedRun]) -> list[tuple[str, str, list[LoggedRun]]]:
    """Each configuration's environment, label and runs. A label says how it differs from others."""
    members = collections.defaultdict(list)
    for record in records:
        key = json.dumps(record.configuration, sort_keys=True, default=str)
        members[record.env, record.algo, key].append(record)
    groups = []
    for (env, algo, _), own in members.items():
        mine = own[0].configuration
        rivals = [r.configuration for r in records if (r.env, r.algo) == (env, algo)]
        differing = [n for n in mine if any(other.get(n) != mine[n] for other in rivals)]
        name = _shortest(algo, {record.algo for record in records})
        label = " ".join(
            [name, *(f"{n}={mine[n]}" for n in differing if mine[n] != [] or n != "before")]
        )
        groups.append((_shortest(env, {record.env for record in records}), label, own))
    return groups


def of_returns(folder: Path) -> tuple[str, dict[str, Band]]:
    """A title, and the returns in training and in evaluation of a run or a folder of seeds."""
    records, bands = find([folder]), {}
    roles = dict.fromkeys(record.role for record in records)
    keys = {key for record in records for row in record.rows for key in row}
    are_estimates = bool(keys & _ESTIMATES.keys()) and not keys & _RETURNS.keys()
    labels = _ESTIMATES if are_estimates else _RETURNS
    for role, (metric, label) in itertools.product(roles, labels.items()):
        if own := [c for x in records if x.role == role and (c := x.curve("step", metric)).size]:
            bands[f"{role}, {label}" if len(roles) > 1 else label] = band(own)
    title = (
        "{1} on {0}".format(*grouped(records[:1])[0]) + ": not a measured return" * are_estimates
    )
    return title.removesuffix(f" ({records[0].role})" * (len(roles) > 1)), bands


def band(curves: Sequence[np.ndarray]) -> Band:
    """Aggregate curves over the range that they share, interpolating each linearly."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[(first <= grid) & (grid <= last)]
    if len(grid) > _POINTS and len(curves) > 1:
        grid = np.linspace(first, last, _POINTS)
    return Band(grid, *summary(np.array([np.interp(grid, x, y) for x, y in curves])))


def summary(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The interquartile mean over seeds, the first axis, and its 95% interval.

    The interval covers both the bootstrap's, which is far too narrow with few seeds, and Student's.
    """
    middle = interquartile_mean(scores)
    if len(scores) == 1 or not scores.size:
        return middle, middle * np.nan, middle * np.nan
    (low, high), margin = bootstrap(scores), _student_margin(scores)
    return middle, np.minimum(low, middle - margin), np.maximum(high, middle + margin)


def bootstrap(scores: np.ndarray) -> np.ndarray:
    """The percentile bootstrap interval of the interquartile mean."""
    draws = np.random.default_rng(0).integers(len(scores), size=(_RESAMPLES, len(scores)))
    return np.percentile([interquartile_mean(scores[d]) for d in draws], [2.5, 97.5], axis=0)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    return _middle_half(scores).mean(axis=0)


def _middle_half(scores: np.ndarray) -> np.ndarray:
    """Without the lowest and the highest quarter, each rounded down (Agarwal et al., 2021)."""
    cut = len(scores) // 4
    return np.sort(scores, axis=0)[cut : len(scores) - cut]


def _student_margin(scores: np.ndarray) -> np.ndarray:
    """A trimmed mean's comes from the winsorised scores (Yuen, 1974)."""
    kept = _middle_half(scores)
    squares = scores.clip(kept[0], kept[-1]).var(axis=0) * len(scores)
    return student(len(kept) - 1) * np.sqrt(squares / len(kept) / (len(kept) - 1))


def _runs_in(path: Path, depth: int) -> Iterator[Path]:
    if (path / files.CONFIG).is_file():
        yield path
    elif depth and path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _runs_in(child, depth - (not (path / series.FILE).is_file()))


def _shortest(name: str, names: Set[str]) -> str:
    """The shortest unique form of a name: its class, or its file and class, or its whole path."""
    for shorten in (lambda text: text.rpartition(":")[2], lambda text: Path(text).name):
        if [shorten(other) for other in names].count(shorten(name)) == 1:
            return shorten(name)
    return name
