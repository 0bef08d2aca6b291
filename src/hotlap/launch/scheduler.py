"""Schedules several runs: in one compiled loop, in threads, in processes or on a cluster."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hotlap.compute import devices
from hotlap.config.plan import Plan
from hotlap.core import extras, machine
from hotlap.core.errors import Interrupted, UsageError
from hotlap.core.processes import Remote, recipe_for
from hotlap.core.settings import counted
from hotlap.launch import environments, placing
from hotlap.launch.session import LaunchOptions, Turns, finish
from hotlap.monitor import signals
from hotlap.monitor.events import Callback
from hotlap.monitor.signals import StopRequest
from hotlap.roles.buffers import bytes_of, can_scan
from hotlap.runners.compiled import is_one_loop, vectorise
from hotlap.runners.shared_memory import SharedArrays
from hotlap.runs.folder import RunFolder

_PROCESS_BYTES, _GPU_BYTES = 800_000_000, 2_500_000_000
"""Roughly the RAM and GPU memory that a run needs, apart from its replay buffer."""

_POLL_SECONDS = 0.2


class Work(NamedTuple):
    """A plan to begin or a request to resume, in a form that can go to another process."""

    function: Callable[[Any, LaunchOptions, Path], Turns]
    subject: Any
    launch: LaunchOptions

    def start(self, out: Path, *more: Callback) -> Turns:
        launch = self.launch._replace(callbacks=[*self.launch.callbacks, *more])
        return self.function(self.subject, launch, out)


class Stop(NamedTuple):
    """`soon` asks a run to save and stop. `now` ends it without waiting."""

    soon: threading.Event
    now: threading.Event


Host = Callable[[Work, Path, Stop], Any]
"""Runs a `Work` in a thread, a process or a node, and writes to a local folder."""


OnEnd = Callable[[Path, Any], None]
"""Called with a run's folder, and its result or exception."""


class Scheduler:
    """A context manager for `count` runs. Each should be started with `plan` and `each`.

    `in_one_loop` is how many runs share a compiled loop by default. With `reuses`, a process that
    has finished one run takes the next, which saves the imports and the compiling.
    """

    def __init__(
        self,
        plan: Plan,
        count: int,
        launch: LaunchOptions,
        jobs: Any,
        in_one_loop: int | None = None,
        reuses: bool = False,
    ) -> None:
        if plan.source.is_instance:
            raise UsageError(
                "Each run needs its own environments. Give a function that builds them."
            )
        self._launch, self._on_nodes = launch, bool(launch.address) and plan.run.runner != "ray"
        self._idle, self._fills_cluster = IdleProcesses(reuses), jobs is None and reuses
        together = min(in_one_loop or count, count)
        with contextlib.ExitStack() as stack:
            fitted, envs = environments.open_for_training(plan.resolved_with(seeds=together), stack)
        self.fitted, run, algo = fitted, fitted.run, fitted.algo
        is_local = run.runner == "sync" and not self._on_nodes
        self._in_threads = is_local and can_scan(envs, algo)
        self.is_one_loop = as_one = is_local and is_one_loop(envs, algo, run)
        threads = 1 if run.threads == "auto" else run.threads
        self._cores = max(int(run.workers), threads + (run.runner == "asl"))
        needed = _PROCESS_BYTES + bytes_of(algo, envs.spec, run.envs)
        room = [machine.cores() // self._cores, machine.usable_memory() // needed]
        self._uses_gpu = "gpu" in (run.device, run.actor_device)
        if self._uses_gpu and fitted.kind.workers_learn:
            room.append(1)  # Each private Ray would hand out the same GPUs.
        elif self._uses_gpu and not self._on_nodes:
            room.append(devices.free_memory(devices.find("gpu")) // _GPU_BYTES)
        fitting = count if self._on_nodes else together if as_one else max(min(room), 1)
        self.jobs = min(fitting if jobs is None else counted("jobs", jobs), count)
        is_alone = self.jobs == 1 and not self._on_nodes
        self.in_this_thread = as_one or is_alone
        if not (self.in_this_thread or self._in_threads or self._on_nodes):
            least = self.jobs * _PROCESS_BYTES / 2
            machine.require_memory(least, f"{self.jobs:,} jobs", {"jobs": self.jobs})
        teacher = plan.teacher.loaded() if plan.teacher and self._on_nodes else plan.teacher
        source = plan.source.portable(self._on_nodes)
        plan = plan if self._on_nodes else plan.resolved_with(device=run.device)
        self.remarks = [] if self._on_nodes else placing.remarks(fitted)
        self.plan = dataclasses.replace(plan, source=source, teacher=teacher)
        address = None if self._on_nodes else launch.address
        self.each = launch._replace(address=address, quiet=launch.quiet or not is_alone)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._host = self._on_a_cluster(stack) if self._on_nodes else self._here()
            # On Linux a worker ends with the thread that started it, so the threads last too.
            self._pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(self.jobs))
            stack.callback(self._idle.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(
        self,
        folder: RunFolder,
        works: Iterable[tuple[Path, Work]],
        end: OnEnd,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        """Take each `Work` only when it can start. A run that fails does not stop the others."""
        works = iter(works)
        if not self.in_this_thread:
            return self._in_parallel(folder, works, end, poll)
        while group := dict(itertools.islice(works, self.jobs)):
            folder.require_in_place()
            _taking_turns({out: work.start(out) for out, work in group.items()}, end, poll)
        return None

    def _in_parallel(
        self, folder: RunFolder, works: Iterator[Any], end: OnEnd, poll: Callable[[], None]
    ) -> None:
        stop, running = Stop(threading.Event(), threading.Event()), dict[Any, Path]()
        with StopRequest() as request:
            try:
                while True:
                    free = 0 if request.signal else self.jobs - len(running)
                    for out, work in itertools.islice(works, free):
                        folder.require_in_place()
                        running[self._pool.submit(self._host, work, out, stop)] = out
                    if not running:
                        break
                    first = concurrent.futures.FIRST_COMPLETED
                    for future in concurrent.futures.wait(running, _POLL_SECONDS, first).done:
                        out = running.pop(future)
                        if not stop.soon.is_set():
                            end(out, future.exception() or future.result())
                    if request.signal:
                        stop.soon.set()
                    poll()
            finally:
                stop.soon.set()
                stop.now.set()
                concurrent.futures.wait(running)
        if request.signal:
            raise Interrupted(request.signal, folder.path)

    def _here(self) -> Host:
        cores, memory = machine.cores() // self.jobs, machine.usable_memory() // self.jobs
        budget = machine.Budget(max(cores, 1), memory, self._uses_gpu / self.jobs)
        if self._in_threads:
            return functools.partial(_in_a_thread, budget, contextvars.copy_context())
        return functools.partial(_in_a_process, budget, self._idle)

    def _on_a_cluster(self, stack: contextlib.ExitStack) -> Host:
        extras.require("ray", "--address")
        from hotlap.launch import hosting  # Ray is an extra.
        from hotlap.runners.ray import connection

        stack.enter_context(connection.connected(self._launch.address, self.jobs))
        cpus = connection.cpu_share(self._cores)
        if self._fills_cluster:
            self.jobs = min(self.jobs, connection.room_for(cpus, self.plan.run.device))
        gpus = connection.gpu_share(self.jobs, self.plan.run.device)
        return functools.partial(hosting.on_a_node, cpus, gpus, self._idle)


class IdleProcesses:
    """Processes that have finished a run. If `kept`, they wait for another."""

    def __init__(self, kept: bool) -> None:
        self._kept, self._waiting = kept, list[Any]()

    def take(self) -> Any:
        with contextlib.suppress(IndexError):
            return self._waiting.pop()

    def give_back(self, process: Any, is_reusable: bool) -> None:
        if is_reusable and self._kept:
            self._waiting.append(process)
        else:
            process.close()

    def close(self) -> None:
        while process := self.take():
            process.close()


def _taking_turns(runs: Mapping[Path, Turns], end: OnEnd, poll: Callable[[], None]) -> None:
    """Advance the runs strictly in turn, in this thread. Several share one compiled loop.

    A run that ends saves within its turn, before the loop moves on.
    """
    outcomes: dict[Path, Any] = {}

    def take_a_turn_each() -> list[Any]:
        runners = []
        for out in [out for out in runs if out not in outcomes]:
            try:
                runners.append(next(runs[out]))
            except StopIteration as last:
                outcomes[out] = last.value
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
            poll()
    stops = [outcome.signal for outcome in outcomes.values() if isinstance(outcome, Interrupted)]
    if number := request.signal or max(stops, default=None):
        raise Interrupted(number, next(iter(runs)))
    for out in runs:
        end(out, outcomes[out])


def _in_a_thread(
    budget: machine.Budget, context: contextvars.Context, work: Work, out: Path, stop: Stop
) -> Any:
    """The threads share their compiled code."""
    context = context.copy()
    context.run(signals.asked.set, lambda: signal.SIGTERM if stop.soon.is_set() else None)
    context.run(machine.share.set, machine.Budget(budget.cores))
    return context.run(finish, work.start(out))


class _Job:
    """Runs in a subprocess. Its stop flag is shared memory, as Windows has no signal to catch."""

    def __init__(self, budget: machine.Budget, memory: SharedArrays) -> None:
        machine.share.set(budget)
        (flag,) = memory.attach()
        signals.asked.set(lambda: signal.SIGTERM if flag else None)

    def run(self, recipe: bytes, out: Path) -> Any:
        with contextlib.suppress(Interrupted):
            return finish(pickle.loads(recipe)(out))

    def close(self) -> None:
        pass


class _Process(Remote):
    def __init__(self, budget: machine.Budget, name: str) -> None:
        with contextlib.closing(SharedArrays.like([np.zeros((), bool)])) as memory:
            (self.stops,), job = memory.attach(), functools.partial(_Job, budget, memory)
            super().__init__(job, name, memory.descriptors, may_use_gpu=budget.gpu > 0)
        self._is_built = False

    def run(self, recipe: bytes, out: Path) -> Any:
        self._name = out.name
        if not self._is_built:
            self._is_built = self.receive() is None
        self.send("run", recipe, out)
        return self.receive()


def _in_a_process(
    budget: machine.Budget, idle: IdleProcesses, work: Work, out: Path, stop: Stop
) -> Any:
    recipe = recipe_for(work.start, out.name)
    process = idle.take() or _Process(budget, out.name)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        answer = pool.submit(process.run, recipe, out)
        while concurrent.futures.wait([answer], _POLL_SECONDS).not_done:
            process.stops[...] = stop.soon.is_set()
            if stop.now.is_set():
                process.kill()
    idle.give_back(process, is_reusable=not (answer.exception() or stop.soon.is_set()))
    return answer.result()
