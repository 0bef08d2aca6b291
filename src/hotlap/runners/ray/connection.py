"""Starting a private Ray, or joining a cluster with the user's own code."""

import contextlib
import logging
import os
import signal
import site
import sys
import sysconfig
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from hotlap.core import terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.envs.processes import Remote
from hotlap.runners.ray.janitor import MARK, Janitor

_PRIVATE = {
    # With 0, Ray listens on loopback only, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_OBJECT_STORE_BYTES = 500_000_000


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    """A connection that the user's program already has is used, and left open."""
    if ray.is_initialized():
        if address:
            raise UsageError("This program is already connected to Ray. Leave out the address.")
        terminal.say("Using the Ray that this program is connected to.")
        yield
        return
    with _joined(address) if address else _private(workers):
        yield


@contextlib.contextmanager
def _private(workers: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        janitor = stack.enter_context(contextlib.closing(Remote(Janitor, "Ray")))
        janitor.receive()
        janitor.send("folder")
        folder = janitor.receive()
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
        stack.enter_context(_environment({**_PRIVATE, "PYTHONPATH": paths}))
        stack.enter_context(_loopback_only())
        options = {"num_cpus": workers, "num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES}
        with _environment({MARK: folder}):
            stack.enter_context(
                _initialised(address="local", include_dashboard=False, _temp_dir=folder, **options)
            )
        yield


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        shipped = {"py_modules": modules} if (modules := own_modules()) else None
        try:
            stack.enter_context(_initialised(address=address, runtime_env=shipped))
        except Exception as error:
            raise UsageError(
                f"Cannot join the Ray cluster at {address}: {error}\n"
                "Give the HOST:PORT that `ray start --head` printed, on a node of that cluster."
            ) from None
        yield


@contextlib.contextmanager
def _initialised(**options: Any) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings():
            # JAX warns of every fork, but Ray's only start other programs.
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
            ray.init(logging_level=logging.ERROR, **options)
        yield
    finally:
        ray.shutdown()
        # ray.init put in a handler of its own.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    """What the variable does for Ray's own processes, for this one: Ray has read it already."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def largest_node() -> int:
    """Its CPUs. A request for more would wait for ever."""
    return int(max(node["Resources"].get("CPU", 0) for node in ray.nodes()))


def own_modules() -> list[str]:
    """The files and packages that this process has imported, and that no installer put there."""
    installed = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.USER_SITE]
    folders = [Path(folder).resolve() for folder in installed if folder]
    found = set()
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__file__", None), name.partition(".")[0]
        if not isinstance(file, str) or top == "hotlap" or not usercode.is_importable(name):
            continue
        path = Path(file).resolve()
        if path.suffix == ".py" and not any(map(path.is_relative_to, folders)) and path.is_file():
            place = path.parent if path.stem == "__init__" else path
            root = [place, *place.parents][min(name.count("."), len(place.parents))]
            if root.stem == top:
                found.add(str(root))
    return sorted(found)
