"""The trials and results of a search, in an Optuna study that survives a kill."""

import collections
import math
import statistics
import warnings
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.storages import journal
from optuna.trial import FrozenTrial, TrialState

from hotlap.core.errors import UsageError
from hotlap.runs import files
from hotlap.tuning.ranges import Range
from hotlap.tuning.trials import RUNGS, TrialResult

_LEAST_TO_COMPARE = 5
_TRIALS_PER_SETTING = 5
"""With fewer trials than this for each setting, importances are mostly noise."""


class Trial(NamedTuple):
    """`state` is finished, stopped (early) or failed, for the reason `error`."""

    number: int
    state: str
    score: float
    """NaN unless it finished."""
    seconds: float
    settings: dict[str, Any]
    error: str = ""


class _Unlocked:
    """Replaces Optuna's lock file, which a kill would leave behind. The folder is locked anyway."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Study:
    """`terms` describe the search, and must be the same when it is continued."""

    def __init__(
        self, folder: Path, ranges: Mapping[str, Range], terms: Mapping[str, str], seed: int
    ) -> None:
        self.ranges, self._path = ranges, folder / files.STUDY
        self.defaults = {name: each.usual for name, each in ranges.items()}
        self._space = {name: each.distribution for name, each in ranges.items()}
        try:
            with files.writing(self._path), self._path.open("ab+") as file:
                # A kill may have left half a line.
                file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
            backend = journal.JournalFileBackend(str(self._path), _Unlocked())  # type: ignore[arg-type]
            self._study = optuna.create_study(
                storage=journal.JournalStorage(backend),
                study_name="hotlap",
                direction="maximize",
                load_if_exists=True,
            )
        except (ValueError, KeyError, TypeError, AssertionError) as error:
            raise UsageError(f"{self._path} is damaged: {error!r}. Choose another --out.") from None
        before = self.kept("terms") or terms
        for name in sorted(k for k in {*before, *terms} if before.get(k) != terms.get(k)):
            raise UsageError(
                f"{folder} holds another search, in which {name} is {before.get(name)}, and not "
                f"{terms.get(name)}. Repeat that command to go on, or choose another --out."
            )
        self.keep("terms", dict(terms))
        running = self._all(TrialState.RUNNING)
        self.cut_off = [each.number for each in running if len(each.params) == len(ranges)]
        # Use another seed after a resume, or the first random trials would repeat.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=(seed + 1000 * len(self._all())) % 2**32, multivariate=True, constant_liar=True
        )

    @property
    def begun(self) -> int:
        return sum(len(each.params) == len(self.ranges) for each in self._all())

    @property
    def has_finished(self) -> bool:
        return bool(self._all(TrialState.COMPLETE))

    def ask(self, like: int | None = None, free: Set[str] = frozenset()) -> int:
        """A new trial's number. All but its `free` settings are those of the trial `like`.

        The very first is as near to the defaults as the ranges allow.
        """
        if like is not None:
            theirs = self._all()[like].params
            self._study.enqueue_trial({k: v for k, v in theirs.items() if k not in free})
        elif not self._all():
            near = {name: each.nearest_to_usual() for name, each in self.ranges.items()}
            self._study.enqueue_trial({k: v for k, v in near.items() if v is not None})
        with files.writing(self._path):
            return self._study.ask(self._space).number

    def settings(self, number: int) -> dict[str, Any]:
        return self._settings(self._all()[number])

    def thresholds(self) -> list[float]:
        """For each rung, the median score of the trials that reached it."""
        reached = [each.intermediate_values for each in self._all()]
        columns = ([own[rung] for own in reached if rung in own] for rung in range(len(RUNGS)))
        return [statistics.median(x) if len(x) >= _LEAST_TO_COMPARE else -math.inf for x in columns]

    def tell(self, number: int, outcome: TrialResult | str) -> None:
        """A string is a failure's reason. Optuna ignores failures, so it counts as pruned."""
        trial = optuna.Trial(self._study, self._all()[number]._trial_id)
        with files.writing(self._path):
            if isinstance(outcome, str):
                trial.set_user_attr("error", outcome)
                self._study.tell(trial, state=TrialState.PRUNED)
                return
            for rung, value in enumerate(outcome.rungs):
                if not math.isnan(value):
                    trial.report(value, rung)
            trial.set_user_attr("seconds", outcome.seconds)
            if outcome.episodes:
                self._study.tell(trial, statistics.fmean(outcome.episodes))
            else:
                self._study.tell(trial, state=TrialState.PRUNED)

    def keep(self, name: str, value: Any) -> None:
        with files.writing(self._path):
            self._study.set_user_attr(name, value)

    def kept(self, name: str) -> Any:
        return self._study.user_attrs.get(name)

    def trials(self) -> list[Trial]:
        """The trials that have ended."""
        found = []
        for each in self._all(TrialState.COMPLETE, TrialState.PRUNED):
            error, seconds = each.user_attrs.get("error", ""), each.user_attrs.get("seconds", 0.0)
            has_score = each.state == TrialState.COMPLETE
            state = "finished" if has_score else "failed" if error else "stopped"
            score = each.values[0] if has_score else math.nan
            found.append(Trial(each.number, state, score, seconds, self._settings(each), error))
        return found

    def leaders(self, count: int) -> list[Trial]:
        """The best trials, apart from the defaults.

        Equal settings count once, with their mean score.
        """
        alike = collections.defaultdict(list)
        for trial in self.trials():
            if trial.state == "finished" and trial.settings != self.defaults:
                alike[repr(trial.settings)].append(trial)
        best = sorted(alike.values(), key=lambda own: -statistics.fmean(x.score for x in own))
        return [own[0] for own in best[:count]]

    def importances(self) -> dict[str, float]:
        """Each setting's share by PED-ANOVA (Watanabe et al., 2023). Early stops rank as bad."""
        ended = sorted(self._all(TrialState.COMPLETE, TrialState.PRUNED), key=_merit)
        is_too_few = len(ended) < _TRIALS_PER_SETTING * len(self.ranges)
        if is_too_few or _merit(ended[0]) == _merit(ended[-1]):
            return {}
        ranked = optuna.create_study(direction="maximize")
        for rank, each in enumerate(ended):
            ranked.add_trial(
                optuna.create_trial(params=each.params, distributions=self._space, value=rank)
            )
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
            return optuna.importance.get_param_importances(ranked, evaluator=evaluator)

    def drawn(self, name: str) -> list[Any]:
        """The value drawn for each of `trials`: a number, or an index among the choices."""
        return [each.params[name] for each in self._all(TrialState.COMPLETE, TrialState.PRUNED)]

    def _all(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _settings(self, trial: FrozenTrial) -> dict[str, Any]:
        return {name: each.value(trial.params[name]) for name, each in self.ranges.items()}


def _merit(trial: FrozenTrial) -> tuple[int, float]:
    if trial.state == TrialState.COMPLETE:
        return len(RUNGS), trial.values[0]
    return max(trial.intermediate_values.items(), default=(-1, 0.0))
