"""Starting a private Ray, or joining a cluster with the user's own code."""

import contextlib
import ipaddress
import logging
import math
import os
import secrets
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
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from hotlap.core import paths, terminal, usercode, variables
from hotlap.core.errors import UsageError
from hotlap.core.processes import Remote
from hotlap.runners.ray.janitor import MARK, Janitor

_PRIVATE = {
    # With 0, Ray listens on loopback only, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_ALWAYS = {
    # Send whole packages, with files that git ignores. Under `uv run`, send nothing else.
    "RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONSTANTS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "ENABLE_RAY_CLUSTER",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
}
_OBJECT_STORE_BYTES = 500_000_000
_JOBS_ON_A_GPU = 4


@contextlib.contextmanager
def connected(address: str | None, cpus: int, with_gpus: bool = False) -> Iterator[None]:
    """A connection that the user's program already has is used, and left open."""
    if ray.is_initialized():
        if address:
            raise UsageError("This program is already connected to Ray. Leave out the address.")
        terminal.say("Using the Ray that this program is connected to.")
        yield
        return
    with _joined(address) if address else _private(cpus, with_gpus):
        yield


@contextlib.contextmanager
def _private(cpus: int, with_gpus: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        janitor = stack.enter_context(contextlib.closing(Remote(Janitor, "Ray")))
        janitor.receive()
        janitor.send("folder")
        folder = janitor.receive()
        # With no token, Ray would write one into the home folder. It caches the last that it read.
        token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        stack.callback(forget_token := AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(_configured(_PRIVATE | token | usercode.search_path()))
        forget_token()
        gpus = None if with_gpus else 0  # With None, Ray counts those of the machine.
        options = {"num_cpus": cpus, "num_gpus": gpus, "object_store_memory": _OBJECT_STORE_BYTES}
        with variables.changed({MARK: folder}):
            stack.enter_context(
                _initialised(address="local", include_dashboard=False, _temp_dir=folder, **options)
            )
        if not ipaddress.ip_address(host := ray.nodes()[0]["NodeManagerAddress"]).is_loopback:
            raise UsageError(
                f"This release of Ray would listen on {host}. To keep it on loopback, set "
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Python starts."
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
    # Ray's workers import from the directory that it was started in, which may be someone's run.
    is_searched = str(paths.cwd()) in usercode.search_path()["PYTHONPATH"].split(os.pathsep)
    start = paths.starting_in(paths.cwd() if is_searched else Path(sys.prefix))
    try:
        with warnings.catch_warnings(), start, _timers_blocked(), _configured(_ALWAYS):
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
def _timers_blocked() -> Iterator[None]:
    """Block timer signals. Each restarts a fork, so under a profiler Ray's would never finish."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGPROF, signal.SIGVTALRM, signal.SIGALRM]
    )
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _configured(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and the private constants that Ray made of them on import."""
    constants = sys.modules.get("ray._private.ray_constants")
    names = [_CONSTANTS[name] for name in settings if name in _CONSTANTS]
    before = {name: getattr(constants, name) for name in names if hasattr(constants, name)}
    with variables.changed(settings), contextlib.ExitStack() as stack:
        for name, value in before.items():
            stack.callback(setattr, constants, name, value)
            setattr(constants, name, False)
        yield


def require_gpus(workers: int) -> None:
    if workers and workers > (gpus := int(ray.cluster_resources().get("GPU", 0))):
        raise UsageError(
            f"With --device gpu each worker needs a GPU of its own, but there are {workers} and "
            f"Ray has {gpus} GPUs. {f'Use --workers {gpus}, or' if gpus else 'Use'} --device cpu."
        )


def gpu_share(jobs: int, device: str) -> float:
    """The share of a GPU for each job, so that all the jobs fit on the cluster."""
    if device == "cpu" or not (gpus := ray.cluster_resources().get("GPU", 0)):
        return int(device == "gpu")  # An autoscaler has to add one.
    return math.floor(100 / min(math.ceil(jobs / gpus), _JOBS_ON_A_GPU)) / 100


def cpu_share(wanted: int) -> int:
    """The CPUs for a job: at most the largest node's, unless an autoscaler has to add a node."""
    if largest := int(
        max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
    ):
        return min(wanted, largest)
    terminal.say("The cluster has no CPUs now. Waiting for it to get some.")
    return wanted


def room_for(cpus: int, device: str) -> int:
    """How many jobs of this size the cluster can hold now, and one at least."""
    has = ray.cluster_resources()
    by_gpus = has["GPU"] * _JOBS_ON_A_GPU if device != "cpu" and has.get("GPU") else math.inf
    return max(int(min(has.get("CPU", 0) // cpus, by_gpus)), 1)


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
