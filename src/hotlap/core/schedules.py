"""Settings that change over a run, written as `linear(1e-3, 0)`."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from hotlap.core import numerals

_NUMBER = r"\s*+([^,()=]++)"
_CALL = re.compile(
    rf"(linear|exponential)\s*\({_NUMBER},{_NUMBER}"
    rf"(?:,(?:\s*+fraction\s*=)?{_NUMBER}|,\s*+steps\s*=([^()=]++))?\)"
)
_USAGE = (
    "a number, or a schedule such as linear(1e-3, 0), linear(1, 0.05, fraction=0.1) "
    "or exponential(1e-3, 1e-5)"
)

Span = tuple[int, int]
"""The steps at which a schedule begins and ends."""


class Schedule(NamedTuple):
    """Moves from `start` to `end` over `steps`, or else a `fraction` of its span. Then it stays."""

    curve: str
    start: float
    end: float
    fraction: float = 1.0
    steps: int | None = None

    @property
    def lasts_its_span(self) -> bool:
        return self.fraction == 1 and self.steps is None

    def at(self, step: int, span: Span) -> float:
        first, last = span
        length = self.steps or self.fraction * max(last - first, 1)
        progress = min(max((step - first) / length, 0.0), 1.0)
        if self.curve == "exponential":
            return self.start * (self.end / self.start) ** progress
        return self.start + (self.end - self.start) * progress

    def __str__(self) -> str:
        length = f", steps={self.steps}" if self.steps else f", fraction={self.fraction}"
        return f"{self.curve}({self.start}, {self.end}{'' if self.lasts_its_span else length})"


@functools.lru_cache(256)
def parse(rate: float | str) -> Schedule:
    """The schedule that a setting describes. A number is a schedule that stays where it is."""
    if not isinstance(rate, str):
        return Schedule("linear", rate, rate)
    match = _CALL.fullmatch(text := rate.strip().lower())
    # In linear(1, 0,1), one of the commas may be a decimal point.
    if match is None or (match[4] and ", " in text and re.search(r"\d,\d+\s*[,)]", text)):
        raise ValueError(_USAGE)
    try:
        start, end, fraction = map(numerals.real, (match[2], match[3], match[4] or 1))
        steps = numerals.whole(match[5]) if match[5] else None
    except ValueError as wanted:
        raise ValueError(f"a schedule in which each number is {wanted}") from None
    if steps is not None and steps < 1:
        raise ValueError("a schedule of at least one step")
    schedule = Schedule(match[1], start, end, fraction, steps)
    if not 0 < schedule.fraction <= 1:
        raise ValueError("a schedule whose fraction is above 0 and at most 1")
    if schedule.curve == "exponential" and min(start, end) < 1e-45:
        raise ValueError("an exponential schedule between two positive numbers")
    if max(abs(start), abs(end)) > 3e38:
        raise ValueError("a schedule of numbers that float32 can hold")
    return schedule


class Schedules:
    """The rates of a run, each with its span."""

    def __init__(self, rates: Mapping[str, float | str], spans: Mapping[str, Span]) -> None:
        self._starts = {name: float(parse(rate).start) for name, rate in rates.items()}
        self._moving = [(n, parse(r), spans[n]) for n, r in rates.items() if isinstance(r, str)]

    def at(self, step: int) -> dict[str, float]:
        values = self._starts.copy()
        for name, schedule, span in self._moving:
            values[name] = schedule.at(step, span)
        return values
