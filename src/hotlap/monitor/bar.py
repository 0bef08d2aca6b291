"""The live progress bar of a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class Bar(Live):
    """A context manager. Inside it, what goes to standard error is printed above the bar."""

    def __init__(self, total: int, width: int) -> None:
        # A refreshing thread would take the GIL away from the training loop.
        super().__init__(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
        self._total, self._width = total, width

    def draw(self, step: int, pace: str, curve: str, returns: str, more: Sequence[str]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_row(ProgressBar(self._total, step, width=self._width), Text(pace))
        table.add_row(Text("" if self.console.options.ascii_only else curve), Text(returns))
        for text in filter(None, more):
            table.add_row("", Text(text))
        self.update(table, refresh=True)
