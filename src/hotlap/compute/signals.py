"""Keeping signals away from XLA's arithmetic on a CPU.

Its long products point the stack at a block of the heap. A signal's handler would write below
that block, over whatever is there.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator

_Mask = ctypes.c_char * 128

if os.name == "posix":
    # signal.pthread_sigmask takes longer to describe a mask than a small call takes to run.
    _libc, _ALL = ctypes.PyDLL(None), _Mask()
    _libc.sigfillset(_ALL)
    for _crash in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
        _libc.sigdelset(_ALL, _crash)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Block signals in this thread. Threads that it starts meanwhile keep them blocked."""
    if os.name != "posix":
        yield
        return
    before = _Mask()
    _libc.pthread_sigmask(signal.SIG_BLOCK, None, before)
    try:
        _libc.pthread_sigmask(signal.SIG_BLOCK, _ALL, None)
        yield
    finally:
        _libc.pthread_sigmask(signal.SIG_SETMASK, before, None)
