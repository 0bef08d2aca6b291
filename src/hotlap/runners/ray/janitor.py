"""Cleans up after a private Ray, even if the process that started it gets SIGKILL.

Ray's agents would otherwise outlive that process by a minute, and its folder would stay.
"""

import contextlib
import os
import shutil
import tempfile
import threading

import psutil

MARK = "HOTLAP_PRIVATE_RAY"
"""An environment variable that marks the processes which Ray starts. It holds the folder."""

_POLL_SECONDS = 0.25


class Janitor:
    """Runs in a subprocess, which calls `close` however its parent ends."""

    def __init__(self) -> None:
        # A socket's path in the folder has to be short, and macOS's own temporary folder is not.
        self._folder = tempfile.mkdtemp(prefix="ray", dir=None if os.name == "nt" else "/tmp")
        self._parent = os.getppid()
        self._rays: set[psutil.Process] = set()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def folder(self) -> str:
        return self._folder

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._look()
        for process in self._rays:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(self._rays, timeout=0.3)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            self._look()

    def _look(self) -> None:
        """Find Ray's processes. Some overwrite their variables, so children count too."""
        children: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                children.setdefault(parent := process.ppid(), []).append(process)
                if parent == self._parent and process.environ().get(MARK) == self._folder:
                    self._rays.add(process)
        self._rays = {process for process in self._rays if process.is_running()}
        unvisited = list(self._rays)
        while unvisited:
            offspring = set(children.get(unvisited.pop().pid, ())) - self._rays
            self._rays |= offspring
            unvisited += offspring
