"""The result of a search, and the files that it leaves."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.config import resolver
from hotlap.config.plan import Plan
from hotlap.config.resolver import SetBy
from hotlap.core import terminal
from hotlap.media import charts, tables
from hotlap.monitor.selection import sign_of
from hotlap.policy.comparison import TOO_FEW, difference, is_enough
from hotlap.policy.scores import Interval
from hotlap.runs import config as configs
from hotlap.runs import files
from hotlap.tuning.search import DEFAULTS, Candidate
from hotlap.tuning.study import Study, Trial

BEST, TABLE, PICTURE = "best.toml", "trials.csv", "settings.png"


class Checked(NamedTuple):
    """Settings that were trained on fresh seeds. `score` is None if all of those failed."""

    round: str
    name: str
    seeds: int
    failed: int
    score: Interval | None
    settings: Mapping[str, Any]
    cut: int
    """How many of its episodes were cut short."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `tune` returns. Scores are of the run's `best_by`, which is `metric`."""

    out: Path
    metric: str
    settings: Mapping[str, Any]
    """What `config` changes. It is empty if the defaults scored as well in the final."""
    score: Interval | None
    """The finalist's score on the final's seeds. The defaults' score is in `checks`."""
    gain: Interval | None
    """By how much the finalist did better than the defaults."""
    is_better: bool
    """Whether the gain's interval is above zero, on enough seeds."""
    checks: Sequence[Checked]
    trials: Sequence[Trial]
    importances: Mapping[str, float]
    steps: int
    """The steps of each run."""

    @property
    def config(self) -> Path:
        return self.out / BEST

    def _repr_png_(self) -> bytes:
        return (self.out / PICTURE).read_bytes()


def conclude(
    out: Path, plan: Plan, study: Study, shortlist: list[Candidate], final: list[Candidate]
) -> Tuning:
    sign, metric = sign_of(plan.run.best_by), plan.run.best_by.lstrip("-")

    def score(each: Candidate) -> Interval | None:
        return difference([[sign * x for x in r] for r in each.episodes]) if each.episodes else None

    checks = [
        Checked(title, x.name, len(x.episodes), len(x.failures), score(x), x.settings, x.cut)
        for title, candidates in (("shortlist", shortlist), ("final", final))
        for x in candidates
    ]
    best, gain, is_better = max(final, key=lambda each: each.merit), None, False
    if len(final) > 1 and all(len(each.episodes) > 1 for each in final):
        sides = final[1].episodes, final[0].episodes
        gain = difference(*sides)
        is_better = best is final[1] and gain.low > 0 and is_enough(*sides)
        if gain.low > 0 and not is_enough(*sides):
            terminal.say(TOO_FEW)
    trials = [trial._replace(score=sign * trial.score) for trial in study.trials()]
    rest = checks, trials, study.importances(), plan.run.steps
    found = Tuning(out, metric, best.settings, checks[-1].score, gain, is_better, *rest)
    with files.writing(out):
        _write_config(found, plan)
        _write_table(found, study.defaults)
        _draw(found, study)
    return found


def _write_config(found: Tuning, plan: Plan) -> None:
    """Write only what the user or the search chose. The rest comes from the preset again."""
    chosen = resolver.chosen(plan.layers, SetBy.RUN)
    if plan.facts.for_gpu is None:  # An algorithm that was given as an object has no preset.
        chosen |= plan.algo.as_dict().keys()
    settings = {name: value for name, value in plan.asked.items() if name in chosen}
    config = dataclasses.replace(plan.as_config(), settings={**settings, **found.settings})
    configs.write(found.config, config)


def _write_table(found: Tuning, defaults: Mapping[str, Any]) -> None:
    means = {(x.round, x.name): x.score.mean for x in found.checks if x.score}

    def checked(name: str) -> list[Any]:
        return [name, *(means.get((title, name), "") for title in ("final", "shortlist"))]

    def cells(settings: Mapping[str, Any]) -> list[Any]:
        return [list(x) if isinstance(x, tuple) else x for x in settings.values()]

    titles = ["trial", "final", "shortlist", found.metric, "state", "seconds", *defaults, "error"]
    rows = [[*checked(DEFAULTS), "", "", "", *cells(defaults), ""]]
    for number, state, score, seconds, settings, error in found.trials:
        outcome = score, state, round(seconds, 1)
        rows.append([*checked(f"trial-{number}"), *outcome, *cells(settings), error])
    tables.write(found.out / TABLE, [titles, *rows])


def _draw(found: Tuning, study: Study) -> None:
    scores, shares = [trial.score for trial in found.trials], found.importances
    panels = [
        charts.Scatter(
            f"{name}: {shares[name]:.0%}" if name in shares else name,
            study.drawn(name),
            scores,
            list(map(str, study.ranges[name].choices)),
            getattr(study.ranges[name].distribution, "log", False),
        )
        for name in sorted(study.ranges, key=lambda name: -shares.get(name, 0))
    ]
    charts.draw_scatters(panels, found.out / PICTURE, found.metric)
