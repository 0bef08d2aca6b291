"""The values that a search may give to each setting."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from optuna import distributions

from hotlap.config import resolver
from hotlap.config.plan import Plan
from hotlap.config.resolver import SetBy
from hotlap.core import limits, schedules
from hotlap.core.errors import UsageError, suggest
from hotlap.core.settings import Declared, declared
from hotlap.runs.settings import RunSettings
from hotlap.tuning.trials import require_equal_steps

_CALL = re.compile(r"(log|uniform|choice)\s*\((.*)\)", re.IGNORECASE | re.DOTALL)
_COMMA = re.compile(r",(?![^\[\]()]*+[\])])")
"""A comma that is not inside a list or a schedule."""


class Range(NamedTuple):
    """`usual` is the setting's value without a search. `choices` are empty for an interval."""

    distribution: distributions.BaseDistribution
    usual: Any
    choices: tuple[Any, ...] = ()

    def value(self, drawn: Any) -> Any:
        """A setting that follows a schedule keeps its shape, and starts at the number drawn."""
        if self.choices:
            return self.choices[drawn]
        if isinstance(drawn, int):
            return drawn
        if (schedule := self._schedule) and schedule.start:
            end = float(f"{drawn * schedule.end / schedule.start:.3g}")
            return str(schedule._replace(start=self._rounded(drawn), end=end))
        return self._rounded(drawn)

    def nearest_to_usual(self) -> Any:
        """The drawn value that is nearest to the default, or None if there is none."""
        usual = self._schedule.start if self._schedule else self.usual
        if self.usual in self.choices:
            return self.choices.index(self.usual)
        if not _is_number(usual) or not all(map(_is_number, self.choices)):
            return None
        if self.choices:
            return min(range(len(self.choices)), key=lambda i: abs(self.choices[i] - usual))
        return min(max(usual, self.ends[0]), self.ends[1])

    @property
    def ends(self) -> list[Any]:
        """The index of every choice, or the interval's two limits."""
        about = vars(self.distribution)
        return list(range(len(self.choices))) or [about["low"], about["high"]]

    @property
    def _schedule(self) -> schedules.Schedule | None:
        with contextlib.suppress(ValueError):
            return schedules.parse(self.usual) if isinstance(self.usual, str) else None
        return None

    def _rounded(self, drawn: float) -> float:
        """Round to three digits, or to more if the interval is narrow."""
        low, high = self.ends
        digits = (float(f"{drawn:.{count}g}") for count in range(3, 18))
        return next(x for x in digits if low <= x <= high and abs(x - drawn) <= (high - low) / 100)


def for_plan(fitted: Plan, asked: Mapping[str, Any] | None) -> dict[str, Range]:
    """The ranges asked for, or else the algorithm's own, without fixed or unused settings."""
    fixed, cls = resolver.chosen(fitted.layers, SetBy.FLAGS), type(fitted.algo)
    about, found = declared(cls) | {"envs": declared(RunSettings)["envs"]}, {}
    for name, given in (asked or cls.ranges).items():
        try:
            if name not in about:
                hint = suggest(name, about)
                raise UsageError(f"Only envs and the settings of {cls.__name__} can be. {hint}")
            if name in fixed:
                raise UsageError("It is also given a value. Keep one of the two.")
            found[name] = _parse(about[name], given, fitted, is_asked=bool(asked))
        except UsageError as error:
            if asked:
                raise UsageError(f"{name} cannot be searched as {given}. {error}") from None
    if not found:
        raise UsageError(f"{cls.__name__} has no range left to search. Give one with --search.")
    return found


def _parse(about: Declared, given: Any, fitted: Plan, is_asked: bool) -> Range:
    """Parse a range. An algorithm's own choices also get the default, and drop invalid values."""
    usual = fitted.settings[about.name]

    def fits(value: Any) -> bool:
        try:
            require_equal_steps(fitted.resolved_with((SetBy.FLAGS, {about.name: value})), fitted)
        except UsageError:
            if is_asked or kind != "choice":
                raise
            return False
        return True

    if isinstance(given, list | tuple):
        kind, items = "choice", list(given)
    elif call := _CALL.fullmatch(str(given).strip()[: limits.WIDTH]):
        kind, items = call[1].lower(), [item.strip() for item in _COMMA.split(call[2])]
        if re.search(r"\d,0\d", call[2]) or (re.search(r"\d,\d", call[2]) and _is_mixed(call[2])):
            raise UsageError("Write numbers as 1000 or 0.5, with commas only between them.")
    else:
        raise UsageError("Write log(LOW,HIGH), uniform(LOW,HIGH) or choice(A,B,C).")
    if kind == "choice":
        listed = dict.fromkeys([*map(about.read, items), *[usual] * (not is_asked)])
        choices = list(filter(fits, listed))
        if len(choices) < 2:
            raise UsageError("A choice needs two values or more. For one, use --set.")
        # Ordered choices let the sampler generalise between neighbours.
        if all(map(_is_number, choices)):
            places = distributions.IntDistribution(0, len(choices) - 1)
            return Range(places, usual, tuple(sorted(choices)))
        return Range(distributions.CategoricalDistribution(range(len(choices))), usual, (*choices,))
    ends = [about.read(item) for item in items]
    if len(ends) != 2 or not all(map(_is_number, ends)) or not ends[0] < ends[1]:
        raise UsageError(f"{kind} takes two numbers, the lower first. For other values use choice.")
    if kind == "log" and ends[0] <= 0:
        raise UsageError("log takes numbers above 0. Use uniform.")
    is_whole = all(isinstance(end, int) for end in [*filter(fits, ends)])
    interval = distributions.IntDistribution if is_whole else distributions.FloatDistribution
    return Range(interval(ends[0], ends[1], log=kind == "log"), usual)


def _is_mixed(text: str) -> bool:
    """In `0,9, 0,99`, some commas have a space after them, and the others are decimal points."""
    separators = {text[match.end() : match.end() + 1].isspace() for match in _COMMA.finditer(text)}
    return len(separators) > 1


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
