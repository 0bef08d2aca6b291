"""What the command does to a process that is its own, and that a library must not."""

import gc
import os
from typing import Any

import hotlap
from hotlap.cli import watchdog

_ours = False


def take_over() -> None:
    global _ours
    _ours = True
    gc.set_threshold(50_000)
    if os.name == "posix":
        watchdog.start()


def imported(name: str) -> Any:
    """A function of the API. What its imports make lasts, so the collector need never visit it.

    That spares a third of a short run, most of it on leaving. A user's own objects come later, and
    are finalised as usual.
    """
    if not _ours:
        return getattr(hotlap, name)
    gc.disable()
    function = getattr(hotlap, name)
    gc.freeze()
    gc.enable()
    return function
