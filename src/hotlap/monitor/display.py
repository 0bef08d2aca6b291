"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import math
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hotlap.core import terminal

_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_BETWEEN_LINES = 10


class Display:
    def __init__(self, total: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        console = Console(stderr=True)
        self._live = None
        if console.is_terminal and not console.is_dumb_terminal and not quiet:
            # A refreshing thread would take the interpreter's lock away from the loop.
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self._pause = _SECONDS_BETWEEN_FRAMES if self._live else _SECONDS_BETWEEN_LINES
        self._shown_at = -math.inf

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def note(self, text: str) -> None:
        if not self._quiet:
            terminal.say(text)

    def show(self, step: int, rate: float, returns: Sequence[float], last: bool = False) -> None:
        now = time.monotonic()
        if self._quiet or (now - self._shown_at < self._pause and not last):
            return
        self._shown_at = now
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / rate)) if rate else "?"
        pace = f"{step:,}/{self._total:,} steps  {rate:,.0f} steps/s  {left} left"
        if self._live is None:
            terminal.say(f"{pace}  {_describe(returns)}")
            return
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(self._total, step, width=24), Text(pace))
        self._live.update(Group(line, Text(_describe(returns))), refresh=True)


def _describe(returns: Sequence[float]) -> str:
    if not returns:
        return "no episode has ended yet"
    mean, median, spread = (
        terminal.number(float(f(returns))) for f in (np.mean, np.median, np.std)
    )
    return f"last {len(returns)} returns: mean {mean}, median {median}, sd {spread}"
