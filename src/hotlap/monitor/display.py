"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import datetime
import math
import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.core import terminal
from hotlap.monitor.diagnosis import time_shares
from hotlap.monitor.history import History

_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_BETWEEN_LINES = 10

_WIDTH, _LEVELS = 24, "▁▂▃▄▅▆▇█"

_FIGURES = {
    **{"entropy": "entropy", "approx_kl": "KL", "explained_variance": "explained variance"},
    **{"epsilon": "epsilon", "action_noise": "action noise", "q": "Q"},
}


class Display:
    """The bar is drawn inside the context `live`. With a `name`, it prints prefixed lines."""

    def __init__(self, total: int, quiet: bool, name: str = "", plays: bool = True) -> None:
        self.prefix = name and f"{name}: "
        self._describe = _describe if plays else _describe_held_out
        self._total, self._quiet = total, quiet
        self._bar = None if quiet or name else _bar(total)
        self.live = self._bar or contextlib.nullcontext()
        self._next_at, self._curve, self._figures = -math.inf, list[float](), ""

    def note(self, *lines: str) -> None:
        if lines and not self._quiet:
            terminal.say("\n".join(self.prefix + line for line in lines))

    def add_row(self, row: Mapping[str, float], real_value: float | None) -> None:
        self._curve += [row["episode/return"]] if "episode/return" in row else []
        known = {name: row[f"train/{k}"] for k, name in _FIGURES.items() if f"train/{k}" in row}
        if "Q" in known and real_value is not None:
            known["real discounted return about"] = real_value
        self._figures = terminal.numbers(known) or self._figures

    def show(self, history: History, rate: float, seconds: Counter[str], last: bool) -> None:
        now, step = time.monotonic(), history.step
        if self._quiet or (now < self._next_at and not last):
            return
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / rate)) if rate else "?"
        pace = f"{step:,}/{self._total:,} steps  {rate:,.0f} steps/s  {left} left"
        if self._bar is None:
            self._next_at = now + _SECONDS_BETWEEN_LINES
            self.note(f"{pace}  {self._describe(history)}  {self._figures}".rstrip())
            return
        self._next_at, more = now + _SECONDS_BETWEEN_FRAMES, (self._figures, time_shares(seconds))
        self._bar.draw(step, pace, sparkline(self._curve), self._describe(history), more)


def _bar(total: int) -> Any:
    """None unless standard error is a terminal that can redraw a line."""
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    from hotlap.monitor.bar import Bar  # Rich is slow to import.

    console = (bar := Bar(total, _WIDTH)).console
    return bar if console.is_terminal and not console.is_dumb_terminal else None


def sparkline(values: list[float]) -> str:
    if not values:
        return ""
    means = np.array([part.mean() for part in np.array_split(values, min(len(values), _WIDTH))])
    levels = (means - means.min()) / (np.ptp(means) or 1) * (len(_LEVELS) - 1)
    return "".join(_LEVELS[round(level)] for level in levels)


def _describe_held_out(history: History) -> str:
    return f"held out: {terminal.numbers(found)}" if (found := history.held_out()) else ""


def _describe(history: History) -> str:
    if not (recent := history.recent()):
        return "no episode has ended yet"
    mean, median, spread = (terminal.number(recent[name]) for name in ("mean", "median", "std"))
    return f"last {len(history.recent_returns)} returns: mean {mean}, median {median}, sd {spread}"
