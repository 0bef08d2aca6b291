"""Progress on standard error: a live bar on a terminal, and plain lines anywhere else."""

import datetime
import math
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hotlap.core import terminal
from hotlap.monitor.history import History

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

    def show(self, history: History, rate: float, last: bool = False) -> None:
        now, step = time.monotonic(), history.step
        if self._quiet or (now - self._shown_at < self._pause and not last):
            return
        self._shown_at = now
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / rate)) if rate else "?"
        pace = f"{step:,}/{self._total:,} steps  {rate:,.0f} steps/s  {left} left"
        if self._live is None:
            terminal.say(f"{pace}  {_describe(history)}")
            return
        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(self._total, step, width=24), Text(pace))
        self._live.update(Group(line, Text(_describe(history))), refresh=True)


def _describe(history: History) -> str:
    if not (recent := history.recent()):
        return "no episode has ended yet"
    mean, median, spread = (terminal.number(recent[name]) for name in ("mean", "median", "std"))
    return f"last {len(history.recent_returns)} returns: mean {mean}, median {median}, sd {spread}"
