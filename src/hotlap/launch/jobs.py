"""Where the runs of several seeds go: one compiled loop, threads, processes or a cluster."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hotlap.compute import devices
from hotlap.config.plan import Plan
from hotlap.core import extras, machine, terminal
from hotlap.core.errors import Interrupted, UsageError
from hotlap.core.processes import Remote
from hotlap.core.settings import counted
from hotlap.launch import environments, placing
from hotlap.launch.session import LaunchOptions, Turns, finish
from hotlap.monitor import signals
from hotlap.monitor.events import Callback
from hotlap.monitor.signals import StopRequest
from hotlap.roles.buffers import bytes_of, can_scan
from hotlap.runners.compiled import is_one_loop, vectorise
from hotlap.runners.shared_memory import SharedArrays
from hotlap.runs import logs
from hotlap.runs.folder import RunFolder

_PROCESS_BYTES, _GPU_BYTES = 800_000_000, 2_500_000_000
"""Roughly what a run needs, apart from its replay."""

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LINES = 0.2, 10


class Work(NamedTuple):
    """A plan to begin or a request to resume, in a form that can go to another process."""

    function: Callable[[Any, LaunchOptions, Path], Turns]
    subject: Any
    launch: LaunchOptions

    def start(self, out: Path, *more: Callback) -> Turns:
        launch = self.launch._replace(callbacks=[*self.launch.callbacks, *more])
        return self.function(self.subject, launch, out)


class Stop(NamedTuple):
    """Once `soon` is set, a run saves and gives up. Once `now` is too, it is ended as it is."""

    soon: threading.Event
    now: threading.Event


Host = Callable[[Work, Path, Stop], Any]
"""Does the work somewhere, for the folder here."""


class Scheduler:
    """`plan` and `each` are as a run needs them in the place where it goes."""

    def __init__(self, plan: Plan, count: int, launch: LaunchOptions, jobs: Any) -> None:
        if plan.source.is_instance:
            raise UsageError(
                "Each seed needs its own environments. Give a function that builds them."
            )
        self._launch, self._on_nodes = launch, bool(launch.address) and plan.run.runner != "ray"
        with contextlib.ExitStack() as stack:
            fitted, envs = environments.open_for_training(plan.knowing(seeds=count), stack)
        run, algo = fitted.run, fitted.algo
        is_local = run.runner == "sync" and not self._on_nodes
        self._in_threads = is_local and can_scan(envs, algo)
        as_one = is_local and is_one_loop(envs, algo, run)
        threads = 1 if run.threads == "auto" else run.threads
        self._cores = max(int(run.workers), threads + (run.runner == "asl"))
        needed = _PROCESS_BYTES + bytes_of(algo, envs.spec, run.envs)
        room = [machine.cores() // self._cores, machine.usable_memory() // needed]
        self._uses_gpu = "gpu" in (run.device, run.actor_device)
        if self._uses_gpu and fitted.kind.workers_learn:
            room.append(1)  # Each private Ray would hand out the same GPUs.
        elif self._uses_gpu and not self._on_nodes:
            room.append(devices.free_memory(devices.find("gpu")) // _GPU_BYTES)
        fitting = count if self._on_nodes or as_one else max(min(room), 1)
        self._jobs = min(fitting if jobs is None else counted("jobs", jobs), count)
        is_alone = self._jobs == 1 and not self._on_nodes
        self._in_this_thread = as_one or is_alone
        if not (self._in_this_thread or self._in_threads or self._on_nodes):
            least = self._jobs * _PROCESS_BYTES / 2
            machine.require_memory(least, f"{self._jobs:,} jobs", {"jobs": self._jobs})
        teacher = plan.teacher.loaded() if plan.teacher and self._on_nodes else plan.teacher
        source = plan.source.portable(self._on_nodes)
        plan = plan if self._on_nodes else plan.knowing(device=run.device)
        self._remarks = [] if self._on_nodes else placing.remarks(fitted)
        self.plan = dataclasses.replace(plan, source=source, teacher=teacher)
        address = None if self._on_nodes else launch.address
        self.each = launch._replace(address=address, quiet=launch.quiet or not is_alone)

    def run(self, folder: RunFolder, works: Mapping[Path, Work]) -> dict[Path, Any]:
        """Each folder's result or exception. One that fails does not stop the others."""
        look = self._progress(folder, works)
        if not self._in_this_thread:
            with self._host() as host:
                return _side_by_side(works, self._jobs, host, look, folder)
        outcomes, folders = dict[Path, Any](), list(works)
        for first in range(0, len(folders), self._jobs):
            folder.require_in_place()
            group = {out: works[out].start(out) for out in folders[first : first + self._jobs]}
            outcomes |= _taking_turns(group, look)
            if any(isinstance(outcome, UsageError) for outcome in outcomes.values()):
                break  # The next would be refused too.
        return outcomes

    @contextlib.contextmanager
    def _host(self) -> Iterator[Host]:
        if not self._on_nodes:
            cores, memory = machine.cores() // self._jobs, machine.usable_memory() // self._jobs
            budget = machine.Budget(max(cores, 1), memory, self._uses_gpu / self._jobs)
            if self._in_threads:
                yield functools.partial(_in_a_thread, budget, contextvars.copy_context())
            else:
                yield functools.partial(_in_a_process, budget)
            return
        extras.require("ray", "--address")
        from hotlap.launch import hosting  # Ray is an extra.
        from hotlap.runners.ray import connection

        with connection.connected(self._launch.address, self._jobs):
            cpus = connection.cpu_share(self._cores)
            gpus = connection.gpu_share(self._jobs, self.plan.run.device)
            yield functools.partial(hosting.on_a_node, cpus, gpus)

    def _progress(self, folder: RunFolder, works: Mapping[Path, Work]) -> Callable[[], None]:
        """It speaks for runs that were told to be quiet only because there are several."""
        shown_at, speaks = time.monotonic(), self.each.quiet and not self._launch.quiet
        if speaks:
            title = f"{len(works)} seeds, {self._jobs} at a time, in {folder.path}"
            terminal.say("\n".join([title, *self._remarks]))

        def look() -> None:
            nonlocal shown_at
            if speaks and time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                shown_at, rows = time.monotonic(), map(logs.read, works)
                steps = ", ".join(f"{own[-1]['step'] if own else 0:,}" for own in rows)
                terminal.say(f"Steps of each, of {self.plan.run.steps:,}: {steps}")

        return look


def _taking_turns(runs: Mapping[Path, Turns], look: Callable[[], None]) -> dict[Path, Any]:
    """Advance them strictly in turn, in this thread. Several share one compiled loop.

    A run that ends saves within its turn, before the loop moves on.
    """
    outcomes: dict[Path, Any] = {}

    def take_a_turn_each() -> list[Any]:
        runners = []
        for out in [out for out in runs if out not in outcomes]:
            try:
                runners.append(next(runs[out]))
            except StopIteration as end:
                outcomes[out] = end.value
            except (Exception, Interrupted) as error:
                outcomes[out] = error
        return runners

    with contextlib.ExitStack() as stack:
        request = StopRequest()
        if len(runs) > 1:
            stack.enter_context(request)
            stack.callback(signals.asked.reset, signals.asked.set(lambda: request.signal))
        for turns in runs.values():
            stack.callback(turns.close)
        vectorise(take_a_turn_each())
        while take_a_turn_each():
            look()
    stops = [outcome.signal for outcome in outcomes.values() if isinstance(outcome, Interrupted)]
    if number := request.signal or max(stops, default=None):
        raise Interrupted(number, next(iter(runs)))
    return {out: outcomes[out] for out in runs}


def _side_by_side(
    works: Mapping[Path, Work], jobs: int, host: Host, look: Callable[[], None], folder: RunFolder
) -> dict[Path, Any]:
    stop = Stop(threading.Event(), threading.Event())

    def start(work: Work, out: Path) -> Any:
        folder.require_in_place()
        return None if stop.soon.is_set() else host(work, out, stop)

    with StopRequest() as request, concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        try:
            futures = {out: pool.submit(start, work, out) for out, work in works.items()}
            while concurrent.futures.wait(futures.values(), _SECONDS_BETWEEN_LOOKS).not_done:
                if request.signal:
                    stop.soon.set()
                look()
        finally:
            stop.soon.set()
            stop.now.set()
    if request.signal:
        raise Interrupted(request.signal, folder.path)
    return {out: future.exception() or future.result() for out, future in futures.items()}


def _in_a_thread(
    budget: machine.Budget, context: contextvars.Context, work: Work, out: Path, stop: Stop
) -> Any:
    """The threads share their compiled code."""
    context = context.copy()
    context.run(signals.asked.set, lambda: signal.SIGTERM if stop.soon.is_set() else None)
    context.run(machine.share.set, machine.Budget(budget.cores))
    return context.run(finish, work.start(out))


class _Job:
    """It is asked to stop through shared memory: Windows has no signal that would let it save."""

    def __init__(self, work: Work, budget: machine.Budget, memory: SharedArrays) -> None:
        machine.share.set(budget)
        self._work, (flag,) = work, memory.attach()
        signals.asked.set(lambda: signal.SIGTERM if flag else None)

    def run(self, out: Path) -> Any:
        with contextlib.suppress(Interrupted):
            return finish(self._work.start(out))

    def close(self) -> None:
        pass


def _in_a_process(budget: machine.Budget, work: Work, out: Path, stop: Stop) -> Any:
    def converse() -> Any:
        remote.receive()
        remote.send("run", out)
        return remote.receive()

    with contextlib.closing(SharedArrays.like([np.zeros((), bool)])) as memory:
        (flag,), job = memory.attach(), functools.partial(_Job, work, budget, memory)
        remote = Remote(job, out.name, memory.descriptors, may_use_gpu=budget.gpu > 0)
    with contextlib.closing(remote), concurrent.futures.ThreadPoolExecutor(1) as pool:
        answer = pool.submit(converse)
        while concurrent.futures.wait([answer], _SECONDS_BETWEEN_LOOKS).not_done:
            flag[...] = stop.soon.is_set()
            if stop.now.is_set():
                remote.kill()
        return answer.result()
