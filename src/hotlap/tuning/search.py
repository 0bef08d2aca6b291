"""The three rounds of a search: trials, then a shortlist and a final, each on fresh seeds.

The best of many noisy scores is mostly luck, so no round reports a score that it selected by.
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
from hotlap.core.errors import Diverged, RunError, UsageError, described
from hotlap.launch.scheduler import Scheduler, Work
from hotlap.monitor.selection import sign_of
from hotlap.runs.folder import RunFolder
from hotlap.tuning import trials
from hotlap.tuning.study import Study, Trial
from hotlap.tuning.trials import Attempt, TrialResult

DEFAULTS, MOST_SEEDS = "defaults", 100

_SHORTLIST = 3
_MOST_CRASHES, _MOST_FAILURES = 5, 20
"""A search ends after this many crashes in a row, or failures before its first success."""


class Candidate(NamedTuple):
    """`episodes` has a row of scores for each seed that succeeded, cut to the same length."""

    name: str
    settings: Mapping[str, Any]
    episodes: list[list[float]]
    failures: list[str]
    cut: int = 0
    """How many of its episodes were cut short."""

    @property
    def merit(self) -> tuple[int, float]:
        means = [statistics.fmean(row) for row in self.episodes]
        return -len(self.failures), statistics.fmean(means or [0])


class Search:
    """Continues from what the study holds. `seeds` is the number of seeds in the final."""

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
        self._crashes: dict[Path, BaseException] = {}
        """Crashes since the last good trial.

        They may be an outage, so they count only after another.
        """

    def try_settings(self, most: float, deadline: float) -> None:
        """Run trials until there are `most`, or only the time for the last two rounds is left."""
        study, rates = self._study, self._plan.algo.rates().keys()
        # Trials in one compiled loop can differ only in what may follow a schedule.
        together = self._scheduler.jobs if self._scheduler.is_one_loop else 1
        together = together if rates & study.ranges.keys() else 1

        def numbers() -> Iterator[int]:
            while study.cut_off and len(self._crashes) < _MOST_CRASHES:
                yield study.cut_off.pop(0)
            for count in itertools.count():
                if study.begun >= most or not self._goes_on(deadline):
                    return
                if count % together == 0:
                    yield (first := study.ask())
                else:
                    yield study.ask(first, rates)

        def works() -> Iterator[tuple[Path, Work]]:
            for number in numbers():
                own = study.settings(number) | {"seed": self._first_trial_seed + number}
                attempt = Attempt(self._plan, own | trials.of_trial(self._plan), study.thresholds())
                launch = self._launch._replace(is_trial=True, warns=not self._has_warned)
                self._has_warned = True
                out = self._folder.path / "running" / str(number)
                yield out, Work(trials.play_out, attempt, launch)

        # A slow trial may succeed after quick crashes have stopped new ones from starting.
        while study.cut_off or (study.begun < most and self._goes_on(deadline)):
            self._scheduler.run(self._folder, works(), self._end_trial)
            if len(self._crashes) >= _MOST_CRASHES or (self._crashes and not study.has_finished):
                raise _resumable(self._crashes.popitem()[1])
        self._record_crashes()
        shutil.rmtree(self._folder.path / "running", ignore_errors=True)
        if not study.has_finished:
            raise RunError(f"Every trial failed. The last: {study.trials()[-1].error}")

    def check(self) -> tuple[list[Candidate], list[Candidate]]:
        """The shortlist and the final. In each, the defaults come first."""
        leaders = {f"trial-{x.number}": x.settings for x in self._study.leaders(_SHORTLIST)}
        shortlist = []
        if len(leaders) > 1:
            shortlist = self._train("shortlist", leaders, self._shortlist_seeds)
            best = max(shortlist[1:], key=lambda each: each.merit)
            leaders = {best.name: dict(best.settings)}
        final = self._train("final", leaders, self._final_seeds)
        if not any(each.episodes for each in final):
            raise RunError(f"Every run of the final failed. The last: {final[-1].failures[-1]}")
        return shortlist, final

    def _train(self, title: str, rivals: Mapping[str, Any], seeds: range) -> list[Candidate]:
        study, root = self._study, self._folder.path
        settings = {DEFAULTS: {}, **rivals}
        launch = self._launch._replace(warns=False, is_trial=title != "final")
        overrides = trials.of_trial(self._plan) if launch.is_trial else {}
        crashes = dict[Path, BaseException]()

        def works() -> Iterator[tuple[Path, Work]]:
            for name, seed in itertools.product(settings, seeds):
                if study.kept(key := f"{title}/{name}/seed-{seed}") is None:
                    attempt = Attempt(self._plan, settings[name] | overrides | {"seed": seed})
                    yield root / key, Work(trials.play_out, attempt, launch)

        def end(out: Path, outcome: Any) -> None:
            if _is_crash(outcome):  # A crash may be temporary, so it is not stored.
                crashes[out] = outcome
            else:
                key = out.relative_to(root).as_posix()
                study.keep(f"{key}/cut", 0 if _failure(outcome) else outcome.cut)
                study.keep(key, _failure(outcome) or outcome.episodes)

        def result(name: str, seed: int) -> Any:
            key = f"{title}/{name}/seed-{seed}"
            return study.kept(key) or _failure(crashes[root / key])

        self._say(f"The {title}: {', '.join(settings)}, each on {len(seeds)} fresh seeds.")
        for _ in range(2):
            crashes.clear()
            self._scheduler.run(self._folder, works(), end)
        for out in (out for out in crashes if out.parent.name == DEFAULTS):
            raise _resumable(crashes[out])
        shutil.rmtree(root / "shortlist", ignore_errors=True)
        results = {name: [result(name, seed) for seed in seeds] for name in settings}
        for name, own in results.items():
            for failure in {each for each in own if isinstance(each, str)}:
                self._say(f"A run of {name} failed. {failure}")
        rows = {name: [x for x in own if isinstance(x, list)] for name, own in results.items()}
        shared = min(map(len, itertools.chain(*rows.values())), default=0)
        return [
            Candidate(
                name,
                settings[name],
                [row[:shared] for row in rows[name]],
                [each for each in results[name] if isinstance(each, str)],
                sum(study.kept(f"{title}/{name}/seed-{seed}/cut") or 0 for seed in seeds),
            )
            for name in settings
        ]

    def _end_trial(self, out: Path, outcome: Any) -> None:
        if _is_crash(outcome):
            self._crashes[out] = outcome
            return
        if not _failure(outcome):
            self._record_crashes()
        self._tell(out, outcome)

    def _record_crashes(self) -> None:
        while self._crashes:
            self._tell(*self._crashes.popitem())

    def _tell(self, out: Path, outcome: Any) -> None:
        self._study.tell(number := int(out.name), _failure(outcome) or outcome)
        shutil.rmtree(out, ignore_errors=True)
        trial = next(x for x in self._study.trials() if x.number == number)
        self._say(self._describe(trial, 0 if trial.error else outcome.cut))

    def _goes_on(self, deadline: float) -> bool:
        study, leaders = self._study, self._study.leaders(_SHORTLIST)
        is_hopeless = not study.has_finished and len(study.trials()) >= _MOST_FAILURES
        if is_hopeless or len(self._crashes) >= _MOST_CRASHES:
            return False
        if not leaders:
            return time.monotonic() < deadline or not study.begun
        jobs, each = self._scheduler.jobs, statistics.fmean(x.seconds for x in leaders)
        runs = 1, (1 + _SHORTLIST) * len(self._shortlist_seeds), 2 * len(self._final_seeds)
        return time.monotonic() + each * sum(math.ceil(n / jobs) for n in runs) < deadline

    def _describe(self, trial: Trial, cut: int) -> str:
        sign = sign_of(self._plan.run.best_by)
        ends = {"finished": terminal.number(sign * trial.score), "stopped": "stopped early"}
        ends["finished"] += f" ({cut} episodes cut short)" * bool(cut)
        settings = " ".join(f"{name}={value}" for name, value in trial.settings.items())
        settings += " (the defaults)" * (trial.settings == self._study.defaults)
        text = f"Trial {trial.number}: {ends.get(trial.state, 'failed')}  {settings}"
        return f"{text}\n  {trial.error}" if trial.error else text

    def _say(self, text: str) -> None:
        if not self._quiet:
            terminal.say(text)


def _is_crash(outcome: TrialResult | BaseException) -> bool:
    """Unlike divergence or a refusal, a crash may have nothing to do with the settings."""
    return isinstance(outcome, BaseException) and not isinstance(outcome, Diverged | UsageError)


def _resumable(error: BaseException) -> BaseException:
    error.add_note("The search is saved. To continue it, fix this and repeat it with its --out.")
    return error


def _failure(outcome: TrialResult | BaseException) -> str:
    if isinstance(outcome, BaseException):
        return described(outcome).strip().splitlines()[-1]
    is_whole = all(map(math.isfinite, outcome.episodes))
    return "" if is_whole else "Not every episode reported the metric of best_by."
