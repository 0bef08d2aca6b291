"""Kill the command after a second signal, even if an environment is stuck in C code.

Python's C handler writes each signal to a pipe. This file runs as a separate process, and reads
that pipe.
"""

import os
import select
import signal
import sys
import time

_SAME_SIGNAL_SECONDS = 0.3
"""Signals this close count as one, which was sent both to the process and to its group."""

_SECONDS_TO_END = 8


def start() -> None:
    import subprocess  # The watching process starts sooner without it.

    reading, writing = os.pipe()
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    nowhere = subprocess.DEVNULL
    subprocess.run(command, stdin=reading, stdout=nowhere, stderr=nowhere, start_new_session=True)
    os.close(reading)
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _watch(command: int) -> None:
    first, deadline = None, None
    while deadline is None or select.select([0], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not (numbers := os.read(0, 4096)):
            return
        if signal.SIGINT in numbers or signal.SIGTERM in numbers:
            first = first or time.monotonic()
            if deadline is None and time.monotonic() > first + _SAME_SIGNAL_SECONDS:
                deadline = time.monotonic() + _SECONDS_TO_END
    os.kill(command, signal.SIGKILL)


if __name__ == "__main__" and not os.fork():
    _watch(int(sys.argv[1]))
