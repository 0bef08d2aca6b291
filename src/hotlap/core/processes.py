"""An object in a subprocess, whose methods are called through a pair of pipes.

The subprocess is not a fork and never imports the parent's `__main__`, so it is safe beside JAX's
threads, and works from a notebook or a script with no main guard. It ends when its parent does.
"""

import contextlib
import ctypes
import itertools
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import cloudpickle
import psutil

from hotlap.core import usercode
from hotlap.core.errors import FAILURES, HotlapError, RunError, UsageError

_SECONDS_TO_CLOSE = 5


class Remote:
    """Builds `factory()` in a new process. Every `send` is answered by one `receive`.

    The first `receive` reports whether `factory()` succeeded. The process inherits the file
    `descriptors`. It sees the GPU only with `may_use_gpu`, and then allocates memory there on
    demand.
    """

    def __init__(
        self,
        factory: Callable[[], Any],
        name: str,
        descriptors: Sequence[int] = (),
        may_use_gpu: bool = False,
    ) -> None:
        recipe = recipe_for(factory, name)
        self._name, self._deadline = name, math.inf
        # Anything written in JAX would otherwise claim most of the GPU.
        gpu = (
            {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if may_use_gpu else {"JAX_PLATFORMS": "cpu"}
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve({os.getpid()})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            env=os.environ | usercode.search_path() | gpu,
            # Ctrl-C goes to the parent alone, which still needs its workers to save the run.
            start_new_session=True,
        )
        self._requests: Any = self._process.stdin
        self._replies: Any = self._process.stdout
        self._write(recipe)

    def send(self, method: str, *arguments: Any) -> None:
        self._write((method, arguments))

    def receive(self) -> Any:
        try:
            succeeded, value = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise self._died() from None
        if succeeded:
            return value
        raise value

    def kill(self) -> None:
        """Kill the process, and any simulator that it has started."""
        if os.name == "posix" and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def ask_to_close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        self._replies.close()
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_CLOSE)

    def close(self) -> None:
        self.ask_to_close()
        try:
            self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()

    def _write(self, message: Any) -> None:
        try:
            _write(self._requests, message)
        except OSError:
            raise self._died() from None

    def _died(self) -> RunError:
        self.close()
        status = self._process.returncode
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return RunError(f"The worker process of {self._name} {how}.")


class ProcessPool:
    """A `Remote` for each factory, built in parallel. If one fails, all are closed.

    Exceptions of the type `tolerated` are collected in `faults` instead.
    """

    def __init__(
        self,
        factories: Iterable[Callable[[], Any]],
        name: str,
        descriptors: Sequence[int] = (),
        tolerated: type[Exception] | tuple[()] = (),
    ) -> None:
        self.remotes, self.faults = list[Remote](), list[Exception]()
        self._asked = list[Remote]()
        try:
            self.remotes.extend(Remote(factory, name, descriptors) for factory in factories)
            for remote in self.remotes:
                try:
                    remote.receive()
                except tolerated as error:
                    self.faults.append(error)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Iterable[tuple[Any, ...] | None]) -> list[Any]:
        """Call `method` in parallel, with a tuple of arguments for each process. None skips one."""
        asked = self._asked
        while asked:  # An error in the last call left these replies unread.
            attempt(asked.pop().receive)
        for remote, own in zip(self.remotes, arguments, strict=False):
            if own is not None:
                remote.send(method, *own)
                asked.append(remote)
        return [asked.pop(0).receive() for _ in range(len(asked))]

    def close(self) -> None:
        """Ask all the processes to close, and then wait for each."""
        for remote in self.remotes:
            remote.ask_to_close()
        while self.remotes:
            self.remotes.pop().close()


def shares(count: int, workers: int) -> list[range]:
    """Split `range(count)` into a nearly equal part for each worker."""
    edges = (count * worker // workers for worker in range(workers + 1))
    return [range(*pair) for pair in itertools.pairwise(edges)]


def recipe_for(factory: Callable[..., Any], name: str) -> bytes:
    try:
        return cloudpickle.dumps(factory)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be sent to another process ({error}). Create such objects inside "
            "the environment's constructor, or use --runner sync --workers 0."
        ) from None


def serve(parent: int) -> None:
    """The worker's side: answer calls until the parent closes the pipe or dies."""
    for number in (signal.SIGINT, signal.SIGTERM):
        # A handler, unlike SIG_IGN, is not inherited by a simulator that the environment starts.
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    if sys.platform == "linux":
        _set_parent_death_alarm()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What the user's code prints or reads must stay out of the pipes.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.ExitStack() as stack:
        recipe = pickle.load(requests)
        built, target = attempt(lambda: pickle.loads(recipe)())
        if built:
            stack.callback(target.close)
        _write(replies, (built, None if built else target))
        while built:
            method, arguments = pickle.load(requests)
            _write(replies, attempt(getattr(target, method), *arguments))


def attempt(function: Callable[..., Any], *arguments: Any) -> tuple[bool, Any]:
    try:
        return True, function(*arguments)
    except HotlapError as error:
        # Neither a cause nor a traceback survives pickling.
        if error.__cause__:
            error.add_note("".join(traceback.format_exception(error.__cause__)).rstrip())
        return False, error
    except FAILURES:
        return False, RunError(f"A worker process failed.\n{traceback.format_exc().rstrip()}")


def _write(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _exit_with(parent: psutil.Process) -> None:
    """End this process when the parent has gone, even while the environment is stuck."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(1)  # An idle worker sees the pipe close, and closes its environments first.
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _set_parent_death_alarm() -> None:
    """Have the kernel end this process with its parent, even while C code holds the GIL.

    The kernel sends SIGTRAP, which is number 5, when the parent dies. Its handler is C's `alarm`,
    so that calls `alarm(5)`, and five seconds later SIGALRM ends the process.
    """
    libc, set_parent_death_signal = ctypes.CDLL(None), 1
    libc.signal(signal.SIGTRAP, libc.alarm)
    libc.prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGTRAP))
