"""Ctrl-C and SIGTERM as a request to stop, so that the run can save first."""

import contextvars
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_TWICE_OVER = 0.3
"""A second SIGTERM within these seconds is the same one, sent to the process and its group."""

asked: contextvars.ContextVar[Callable[[], int | None] | None]
asked = contextvars.ContextVar("stop", default=None)
"""Set for each of several runs: a function that gives any signal which their scheduler got."""


class StopRequest:
    """Records the first signal. A second one raises `KeyboardInterrupt`, without saving."""

    def __init__(self) -> None:
        self._asked = asked.get()
        self._previous: dict[int, Any] = {}
        self._noted: int | None = None
        self._first_at: float | None = None

    @property
    def signal(self) -> int | None:
        return self._asked() if self._asked else self._noted

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and not self._asked:
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous.setdefault(number, signal.signal(number, self._note))
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self._first_at is None:
            self._noted, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() > self._first_at + _TWICE_OVER:
            raise KeyboardInterrupt
