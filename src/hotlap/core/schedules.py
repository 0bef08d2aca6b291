"""Settings that change over a run, written as `linear(1e-3, 0)`."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"
_CALL = re.compile(rf"(linear|exponential)\({_NUMBER},{_NUMBER}(?:,(?:fraction=)?{_NUMBER})?\)")

Span = tuple[int, int]
"""The steps at which a schedule begins and ends."""


class Schedule(NamedTuple):
    """Moves from `start` to `end` over the first `fraction` of its span, and then stays."""

    curve: str
    start: float
    end: float
    fraction: float = 1.0

    def at(self, step: int, span: Span) -> float:
        first, last = span
        progress = min(max((step - first) / (self.fraction * max(last - first, 1)), 0.0), 1.0)
        if self.curve == "exponential":
            return self.start * (self.end / self.start) ** progress
        return self.start + (self.end - self.start) * progress

    def __str__(self) -> str:
        fraction = "" if self.fraction == 1 else f", fraction={self.fraction}"
        return f"{self.curve}({self.start}, {self.end}{fraction})"


@functools.cache
def parse(rate: float | str) -> Schedule:
    """The schedule that a setting describes. A number is a schedule that stays where it is."""
    if not isinstance(rate, str):
        return Schedule("linear", rate, rate)
    match = _CALL.fullmatch("".join(rate.lower().split()))
    if match is None:
        raise ValueError(
            "a number, or a schedule such as linear(1e-3, 0), linear(1, 0.05, fraction=0.1) "
            "or exponential(1e-3, 1e-5)"
        )
    schedule = Schedule(match[1], float(match[2]), float(match[3]), float(match[4] or 1))
    if not 0 < schedule.fraction <= 1:
        raise ValueError("a schedule whose fraction is above 0 and at most 1")
    if schedule.curve == "exponential" and min(schedule.start, schedule.end) <= 0:
        raise ValueError("an exponential schedule between two positive numbers")
    return schedule


def evaluate(
    rates: Mapping[str, float | str], spans: Mapping[str, Span], step: int
) -> dict[str, float]:
    """The value of each rate at a step."""
    return {name: parse(rate).at(step, spans[name]) for name, rate in rates.items()}
