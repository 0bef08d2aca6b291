"""Whole runs, side by side."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hotlap.core.errors import Interrupted
from hotlap.envs.processes import Remote
from hotlap.monitor.events import Callback
from hotlap.monitor.signals import StopRequest

Work = Callable[[Path, Sequence[Callback]], Any]
"""Trains or resumes in a folder, with these callbacks beside its own."""

Host = Callable[[Work, Path, threading.Event], Any]
"""Does the work somewhere, for the folder here. It saves and gives up once the event is set."""

_SECONDS_BETWEEN_LOOKS = 0.2


def side_by_side(
    works: Mapping[Path, Work], jobs: int, host: Host, look: Callable[[], None]
) -> tuple[dict[Path, Any], int | None]:
    """Each folder's result or exception, and the signal that stopped them, if one did."""
    stop = threading.Event()

    def start(work: Work, out: Path) -> Any:
        return None if stop.is_set() else host(work, out, stop)

    with StopRequest() as request, concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        futures = {out: pool.submit(start, work, out) for out, work in works.items()}
        try:
            while concurrent.futures.wait(futures.values(), _SECONDS_BETWEEN_LOOKS).not_done:
                if request.signal:
                    stop.set()
                look()
        finally:
            stop.set()
    return {out: f.exception() or f.result() for out, f in futures.items()}, request.signal


class _Job:
    def __init__(self, work: Work) -> None:
        self._work = work

    def run(self, out: Path) -> Any:
        with contextlib.suppress(Interrupted):
            return self._work(out, ())

    def close(self) -> None:
        pass


def in_a_process(work: Work, out: Path, stop: threading.Event) -> Any:
    remote = Remote(functools.partial(_Job, work), out.name, may_use_gpu=True)
    with contextlib.closing(remote), concurrent.futures.ThreadPoolExecutor(1) as pool:
        remote.receive()
        remote.send("run", out)
        answer = pool.submit(remote.receive)
        while concurrent.futures.wait([answer], _SECONDS_BETWEEN_LOOKS).not_done:
            if stop.is_set():
                remote.interrupt()
        return answer.result()
