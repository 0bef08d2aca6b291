"""A whole run on one node of a cluster, copied back at each checkpoint. No disk need be shared."""

import contextlib
import dataclasses
import os
import pickle
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ray

from hotlap.core import machine
from hotlap.core.errors import RunError
from hotlap.core.processes import attempt, recipe_for
from hotlap.launch.scheduler import IdleProcesses, Stop, Work
from hotlap.launch.session import Run, finish
from hotlap.monitor.events import Event
from hotlap.runs import files
from hotlap.runs.folder import RunFolder

Listing = dict[str, tuple[int, int]]
"""The size and modification time of each file."""

_POLL_SECONDS = 0.5
_SECONDS_TO_CLOSE = 5


def _listing(folder: Path) -> Listing:
    paths = (
        path
        for path in folder.rglob("*")
        if path.is_file() and not path.is_symlink() and path.name != ".lock"
    )
    return {
        path.relative_to(folder).as_posix(): (path.stat().st_size, path.stat().st_mtime_ns)
        for path in paths
    }


class _Node:
    """Training runs on a thread, which waits after each checkpoint until it has been copied."""

    def __init__(self, cpus: int, gpus: float) -> None:
        self._budget = machine.Budget(cpus, gpu=gpus)
        if gpus < 1 or "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if not gpus:  # Ray leaves the node's GPUs visible, and JAX is imported already.
            os.environ["JAX_PLATFORMS"] = "cpu"
            jax.config.update("jax_platforms", "cpu")
        self._scratch = tempfile.TemporaryDirectory(prefix="hotlap")
        self._out = Path(self._scratch.name)
        self._reports: queue.Queue[tuple[Listing, Any]] = queue.Queue()
        self._waiting = False
        self._stop: Callable[[], None] = lambda: None

    def clear(self) -> None:
        """Empty the folder for a new run. Ray delivers this call once the actor has a node."""
        shutil.rmtree(self._out)
        self._out.mkdir(0o700)
        self._reports, self._waiting, self._stop = queue.Queue(), False, lambda: None

    def put(self, name: str, contents: bytes) -> None:
        (self._out / name).parent.mkdir(parents=True, exist_ok=True)
        (self._out / name).write_bytes(contents)

    def get(self, name: str) -> bytes:
        return (self._out / name).read_bytes()

    def start(self, recipe: bytes) -> Listing:
        def train() -> None:
            machine.share.set(self._budget)
            outcome = attempt(lambda: finish(pickle.loads(recipe)(self._out, self._on_event)))
            self._reports.put((_listing(self._out), outcome))

        listing = _listing(self._out)
        threading.Thread(target=train, daemon=True).start()
        return listing

    def next_report(self, stop: bool) -> tuple[Listing, Any] | None:
        """The folder's listing at the next checkpoint, or with the outcome at the run's end.

        Each call also confirms that the previous checkpoint has been copied, so training continues.
        """
        if stop:
            self._stop()
        if self._waiting:
            self._waiting = False
            self._reports.task_done()
        try:
            report = self._reports.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        self._waiting = True
        return report

    def close(self) -> None:
        self._scratch.cleanup()

    def _on_event(self, event: Event) -> None:
        self._stop = event.stop
        if event.kind == "checkpoint":
            self._reports.put((_listing(self._out), None))
            self._reports.join()


class _Lease:
    def __init__(self, cpus: int, gpus: float) -> None:
        kind: Any = ray.remote(_Node)
        placed = kind.options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy="SPREAD")
        self.node = placed.remote(cpus, gpus)

    def close(self, seconds: float = _SECONDS_TO_CLOSE) -> None:
        ray.wait([self.node.close.remote()], timeout=seconds)
        ray.kill(self.node)


def on_a_node(
    cpus: int, gpus: float, idle: IdleProcesses, work: Work, out: Path, stop: Stop
) -> Any:
    folder, recipe = RunFolder(out), recipe_for(work.start, out.name)
    lease, begun, outcome = idle.take() or _Lease(cpus, gpus), folder.has_begun(), None
    try:
        ready = lease.node.clear.remote()
        while not ray.wait([ready], timeout=_POLL_SECONDS)[0]:
            if stop.soon.is_set():
                return None
            if free := idle.take():  # The idle actor may hold the CPUs that this one waits for.
                lease.close(seconds=0)
                lease, ready = free, free.node.clear.remote()
        node = lease.node
        with folder.locked() if begun else RunFolder.new(out, out.name) as new:
            for name in _listing(out):
                ray.get(node.put.remote(name, (out / name).read_bytes()))
            copied = ray.get(node.start.remote(recipe))
            while outcome is None:
                if stop.now.is_set():
                    return None
                if report := ray.get(node.next_report.remote(stop.soon.is_set())):
                    _copy_back(node, new or folder, copied, report[0])
                    copied, outcome = report
    except ray.exceptions.RayError as error:
        raise RunError(f"The node of {out.name} was lost: {error}\nResume to go on.") from None
    finally:
        idle.give_back(lease, is_reusable=bool(outcome and outcome[0]))
    succeeded, value = outcome
    if succeeded and isinstance(value, Run):
        return value.with_paths(lambda path: out / path.relative_to(value.out))
    if succeeded:
        return dataclasses.replace(value, out=out)
    raise value


def _copy_back(node: Any, run: RunFolder, copied: Listing, now: Listing) -> None:
    """Copy changed files. Checkpoints appear atomically after the rest, and removals come last."""
    out, renames = run.path, {}
    with files.writing(out):
        changed = (name for name in now if now[name] != copied.get(name))
        for name in sorted(changed, key=lambda name: not name.endswith(files.CONFIG)):
            path, contents = out / name, ray.get(node.get.remote(name))
            run.require_in_place()
            if ".tfevents." in name and name in copied:
                # TensorBoard keeps the file open and would miss a replacement, so append to it.
                with path.open("ab") as file:
                    file.write(contents[file.tell() :])
                continue
            if path.parent.parent.name == "checkpoints":
                renames[path.parent] = path.parent.with_name(path.parent.name + files.PARTIAL)
                path = renames[path.parent] / path.name
            if path.parent.is_symlink():
                path.parent.unlink()
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as partial:
                partial.write_bytes(contents)
        for folder, partial in renames.items():
            # If this folder exists it was damaged, and the node has kept it under another name.
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
        for name in copied.keys() - now.keys():
            (out / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (out / name).parent.rmdir()
