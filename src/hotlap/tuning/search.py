"""The three rounds of a search: the trials, a shortlist on fresh seeds, and the final on others.

The best of many noisy scores is mostly luck, so no round reports a score that it was chosen by.
"""

import itertools
import math
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.core import terminal
from hotlap.core.errors import Diverged, RunError, described
from hotlap.launch.jobs import Scheduler, Work
from hotlap.runs.folder import RunFolder
from hotlap.tuning import trials
from hotlap.tuning.study import Study, Trial
from hotlap.tuning.trials import Attempt, Outcome

DEFAULTS, MOST_SEEDS = "defaults", 100

_SHORTLIST = 3
_MOST_FAILURES = 3
"""So many with no success show that a fault, unless it is divergence, is not in the settings."""


class Candidate(NamedTuple):
    """`episodes` has a row for each seed that did not fail, of those that all of them played."""

    name: str
    settings: Mapping[str, Any]
    episodes: list[list[float]]
    failures: list[str]

    @property
    def merit(self) -> tuple[int, float]:
        means = [statistics.fmean(row) for row in self.episodes]
        return -len(self.failures), statistics.fmean(means or [0])


class Search:
    """It goes on from whatever the study has. `seeds` is their number in the final."""

    def __init__(
        self, study: Study, scheduler: Scheduler, folder: RunFolder, seeds: int, quiet: bool
    ) -> None:
        self._study, self._scheduler, self._folder = study, scheduler, folder
        self._plan, self._quiet = scheduler.plan, quiet
        first = self._plan.run.seed
        self._final_seeds = range(first, first + seeds)
        self._shortlist_seeds = range(first + MOST_SEEDS, first + MOST_SEEDS + -(-seeds // 2))
        self._first_trial_seed = first + 2 * MOST_SEEDS
        self._launch, self._has_warned = scheduler.each, False

    def try_settings(self, most: float, deadline: float) -> None:
        """Until there are `most` trials, or only the time for the two checks is left."""
        study, rates = self._study, self._plan.algo.rates().keys()
        # Trials in one compiled loop can differ only in what may follow a schedule.
        together = self._scheduler.jobs if self._scheduler.is_one_loop else 1
        together = together if rates & study.ranges.keys() else 1

        def numbers() -> Iterator[int]:
            begun = len(study.trials()) + len(study.cut_off)
            yield from study.cut_off
            for count in itertools.count():
                if begun + count >= most or not self._has_time(deadline):
                    return
                if count % together == 0:
                    yield (first := study.ask())
                else:
                    yield study.ask(first, rates)

        def works() -> Iterator[tuple[Path, Work]]:
            for number in numbers():
                own = study.settings(number) | {"seed": self._first_trial_seed + number}
                attempt = Attempt(self._plan, own | trials.of_trial(self._plan), study.bars())
                launch = self._launch._replace(is_trial=True, warns=not self._has_warned)
                self._has_warned = True
                out = self._folder.path / "running" / str(number)
                yield out, Work(trials.play_out, attempt, launch)

        self._scheduler.run(self._folder, works(), self._end_trial)
        shutil.rmtree(self._folder.path / "running", ignore_errors=True)
        if not any(trial.state == "finished" for trial in study.trials()):
            raise RunError(f"Every trial failed. The last: {study.trials()[-1].error}")

    def check(self) -> tuple[list[Candidate], list[Candidate]]:
        """The shortlist and the final. In each, the defaults come first."""
        leaders = {f"trial-{x.number}": x.settings for x in self._study.leaders(_SHORTLIST)}
        shortlist = []
        if len(leaders) > 1:
            shortlist = self._train("shortlist", leaders, self._shortlist_seeds)
            best = max(shortlist[1:], key=lambda each: each.merit)
            leaders = {best.name: dict(best.settings)}
        return shortlist, self._train("final", leaders, self._final_seeds)

    def _train(self, title: str, rivals: Mapping[str, Any], seeds: range) -> list[Candidate]:
        study, root = self._study, self._folder.path
        settings = {DEFAULTS: {}, **rivals}
        launch = self._launch._replace(warns=False, is_trial=title != "final")
        spared = trials.of_trial(self._plan) if launch.is_trial else {}
        failed_once = set[Path]()

        def works() -> Iterator[tuple[Path, Work]]:
            for name, seed in itertools.product(settings, seeds):
                if study.kept(key := f"{title}/{name}/seed-{seed}") is None:
                    attempt = Attempt(self._plan, settings[name] | spared | {"seed": seed})
                    yield root / key, Work(trials.play_out, attempt, launch)

        def end(out: Path, outcome: Any) -> None:
            if _is_fault(outcome) and out not in failed_once:
                return failed_once.add(out)  # A lost process says nothing about the settings.
            if failure := _failure(outcome):
                self._say(f"{out.parent.name}, {out.name} failed. {failure}")
            return study.keep(out.relative_to(root).as_posix(), failure or outcome.episodes)

        self._say(f"The {title}: {', '.join(settings)}, each on {len(seeds)} fresh seeds.")
        self._scheduler.run(self._folder, works(), end)
        self._scheduler.run(self._folder, works(), end)
        shutil.rmtree(root / "shortlist", ignore_errors=True)
        results = {
            name: [study.kept(f"{title}/{name}/seed-{x}") for x in seeds] for name in settings
        }
        rows = {name: [x for x in own if isinstance(x, list)] for name, own in results.items()}
        shared = min(map(len, itertools.chain(*rows.values())), default=0)
        return [
            Candidate(
                name,
                settings[name],
                [row[:shared] for row in rows[name]],
                [each for each in results[name] if isinstance(each, str)],
            )
            for name in settings
        ]

    def _end_trial(self, out: Path, outcome: Any) -> None:
        study, failure = self._study, _failure(outcome)
        before = [trial.error for trial in study.trials()]
        if _is_fault(outcome) and all(before) and len(before) + 1 >= _MOST_FAILURES:
            raise outcome
        study.tell(int(out.name), failure or outcome)
        shutil.rmtree(out, ignore_errors=True)
        self._say(self._describe(next(x for x in study.trials() if x.number == int(out.name))))

    def _has_time(self, deadline: float) -> bool:
        leaders = self._study.leaders(_SHORTLIST)
        if not leaders:
            return time.monotonic() < deadline or not self._study.trials()
        jobs, each = self._scheduler.jobs, statistics.fmean(x.seconds for x in leaders)
        runs = 1, (1 + _SHORTLIST) * len(self._shortlist_seeds), 2 * len(self._final_seeds)
        return time.monotonic() + each * sum(math.ceil(n / jobs) for n in runs) < deadline

    def _describe(self, trial: Trial) -> str:
        sign = -1 if self._plan.run.best_by.startswith("-") else 1
        ends = {"finished": terminal.number(sign * trial.score), "stopped": "stopped early"}
        settings = " ".join(f"{name}={value}" for name, value in trial.settings.items())
        text = f"Trial {trial.number}: {ends.get(trial.state, 'failed')}  {settings}"
        return f"{text}\n  {trial.error}" if trial.error else text

    def _say(self, text: str) -> None:
        if not self._quiet:
            terminal.say(text)


def _is_fault(outcome: Outcome | BaseException) -> bool:
    return isinstance(outcome, BaseException) and not isinstance(outcome, Diverged)


def _failure(outcome: Outcome | BaseException) -> str:
    if isinstance(outcome, BaseException):
        return described(outcome).strip().splitlines()[-1]
    return "" if all(map(math.isfinite, outcome.episodes)) else "No episode reported the score."
