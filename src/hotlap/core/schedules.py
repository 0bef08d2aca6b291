"""Settings that change over a run, written as `linear(1e-3, 0)`."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from hotlap.core import values

_NUMBER, _COUNT = r"\s*+([^,()=]++)", r"((?:[^,()=]|,(?!\s*+after))++)"
_CALL = re.compile(
    rf"(linear|exponential)\s*\({_NUMBER},{_NUMBER}"
    rf"(?:,(?:\s*+fraction\s*=)?{_NUMBER}|,\s*+(steps|decay)\s*={_COUNT})?"
    rf"(?:,\s*+after\s*={_COUNT})?\)"
)
_USAGE = (
    "a number, or a schedule such as linear(1e-3, 0), linear(1, 0.05, fraction=0.1), "
    "exponential(1e-3, 1e-5) or exponential(1, 0.05, decay=10k, after=1k)"
)

Span = tuple[int, int]
"""The steps at which a schedule begins and ends."""


class Schedule(NamedTuple):
    """Goes from `start` to `end` in `steps`, or else in a `fraction` of its span, then stays.

    With `decay`, the distance to `end` shrinks by a factor of e in that many steps. The value stays
    at `start` for the first `after` steps.
    """

    curve: str
    start: float
    end: float
    fraction: float = 1.0
    steps: int | None = None
    decay: int | None = None
    after: int = 0

    @property
    def lasts_its_span(self) -> bool:
        return self.fraction == 1 and self.steps is None

    @property
    def reaches_zero(self) -> bool:
        return self.end == 0 and not self.decay

    def at(self, step: int, span: Span) -> float:
        first, last = span[0] + self.after, span[1]
        if self.decay:
            return self.end + (self.start - self.end) * math.exp(min(first - step, 0) / self.decay)
        length = self.steps or self.fraction * max(last - first, 1)
        progress = min(max((step - first) / length, 0.0), 1.0)
        if self.curve == "exponential":
            return self.start * (self.end / self.start) ** progress
        return self.start + (self.end - self.start) * progress

    def __str__(self) -> str:
        own = {name: getattr(self, name) for name in self._field_defaults}
        named = [f", {k}={v}" for k, v in own.items() if v != self._field_defaults[k]]
        return f"{self.curve}({self.start}, {self.end}{''.join(named)})"


@functools.lru_cache(256)
def parse(rate: float | str) -> Schedule:
    """The schedule that a setting describes. A number is a constant schedule."""
    if not isinstance(rate, str):
        return Schedule("linear", rate, rate)
    match = _CALL.fullmatch(text := rate.strip().lower())
    # In linear(1, 0,1), one of the commas may be a decimal point.
    has_decimal_comma = re.search(r"\d,\d+\s*[,)]", text.partition("after")[0]) and ", " in text
    if match is None or (match[4] and has_decimal_comma):
        raise ValueError(_USAGE)
    try:
        start, end, fraction = map(values.real, (match[2], match[3], match[4] or 1))
        length = {match[5]: values.whole(match[6])} if match[5] else {}
        after = values.whole(match[7] or 0)
    except ValueError as wanted:
        raise ValueError(f"a schedule in which each number is {wanted}") from None
    if min(length.values(), default=1) < 1:
        raise ValueError("a schedule of at least one step")
    if after < 0:
        raise ValueError("a schedule whose after is at least 0")
    schedule = Schedule(match[1], start, end, fraction, **length, after=after)
    if not 0 < schedule.fraction <= 1:
        raise ValueError("a schedule whose fraction is above 0 and at most 1")
    if schedule.decay and schedule.curve == "linear":
        raise ValueError("a linear schedule with steps, or an exponential one with decay")
    if schedule.curve == "exponential" and not schedule.decay and min(start, end) < 1e-45:
        raise ValueError("an exponential schedule between two positive numbers")
    if max(abs(start), abs(end)) > 3e38:
        raise ValueError("a schedule of numbers that float32 can hold")
    return schedule


class Schedules:
    """All the schedules of a run, each with its span."""

    def __init__(self, rates: Mapping[str, float | str], spans: Mapping[str, Span]) -> None:
        self._starts = {name: float(parse(rate).start) for name, rate in rates.items()}
        self._moving = [(n, parse(r), spans[n]) for n, r in rates.items() if isinstance(r, str)]

    def at(self, step: int) -> dict[str, float]:
        rates = self._starts.copy()
        for name, schedule, span in self._moving:
            rates[name] = schedule.at(step, span)
        return rates
