"""A run's learning curve in a notebook, redrawn as it trains."""

import math
import sys
import time
from pathlib import Path
from typing import Any

from hotlap.media import sketch
from hotlap.runs import curves

_SECONDS_BETWEEN_FRAMES = 1.0


def picture_of(folder: Path) -> bytes:
    """The returns of a run or of a folder of seeds, as a PNG file's bytes."""
    return sketch.draw(*curves.of_returns(folder))


class LiveCurve:
    """Outside a notebook it does nothing."""

    def __init__(self, folder: Path, quiet: bool) -> None:
        shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
        self._is_shown = hasattr(shell, "kernel") and not quiet
        self._folder, self._next_at = folder, -math.inf
        self._handle: Any = None

    def refresh(self, is_last: bool = False) -> None:
        if not self._is_shown or not (is_last or time.monotonic() > self._next_at):
            return
        if any(self._folder.rglob("config.toml")):
            frame = {"image/png": picture_of(self._folder)}
            if self._handle is None:
                display = sys.modules["IPython.display"].display
                self._handle = display(frame, raw=True, display_id=True)
            else:
                self._handle.update(frame, raw=True)
        self._next_at = time.monotonic() + _SECONDS_BETWEEN_FRAMES
