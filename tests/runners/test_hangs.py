"""An environment that hangs, in Python or in C, can always be ended, and leaves no process."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from helpers import TOYS, command_line, has_ended, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's signals")

HANGS = """
import ctypes, os, pathlib, time, toy_envs

class Hangs(toy_envs.Counter):
    def __init__(self, in_c):
        super().__init__()
        self.in_c = in_c

    def step(self, action):
        pathlib.Path(f"pid-{os.getpid()}").touch()
        if self.in_c:
            # Locking twice holds the interpreter's lock for good, whatever signals come.
            lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
            lock(mutex), lock(mutex)
        time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("flags", "in_c", "names"),
    [
        ("", False, "SIGTERM SIGTERM"),
        ("", True, "SIGINT SIGINT"),
        ("--seeds=2 --jobs=2", True, "SIGINT SIGTERM"),
        ("--workers=1", True, "SIGKILL"),
    ],
)
def test_a_second_signal_ends_everything(flags, in_c, names):
    Path("hangs.py").write_text(HANGS)
    words = "train", "hangs.py:Hangs", f"--env-arg=in_c={in_c}", "--algo=dqn", "--set=hidden=2"
    line = command_line(*words, "--set=eval_episodes=0", *flags.split())
    process = subprocess.Popen(line, env=os.environ | {"PYTHONPATH": TOYS.parent})
    family = [psutil.Process(process.pid)]
    try:
        wait_until(lambda: list(Path().glob("pid-*")))
        family += family[0].children(recursive=True)
        for name in names.split():
            time.sleep(0.5)
            process.send_signal(signal.Signals[name])
        wait_until(lambda: all(map(has_ended, family)), seconds=30)
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    assert process.wait() != 0
