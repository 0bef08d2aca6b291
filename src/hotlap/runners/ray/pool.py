"""Workers as Ray actors. One that dies or hangs is replaced.

Ray is not asked to restart an actor or to retry a call, which could deliver a gradient twice.
"""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import ray
from ray import exceptions
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hotlap.compute import compilers
from hotlap.core import terminal
from hotlap.core.errors import RunError
from hotlap.core.processes import recipe_for
from hotlap.runners.job import Job
from hotlap.runners.ray import connection
from hotlap.runners.ray.actor import Actor

_DEATHS = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)

_MOST_DEATHS = 3
"""The run stops if one worker dies this many times in a row, with no result in between."""

_POLL_SECONDS = 0.5
"""Seconds to wait for an answer, before the caller gets a chance to see a signal."""

_HUNG_AFTER, _TIMES_THE_SLOWEST = 120, 20
"""A worker hangs if its answer takes this many seconds, and this many times as long as any yet."""

_UNTIL_MEASURED = 90
"""The seconds that an answer is assumed to take, until one has been timed."""

_SECONDS_TO_CLOSE = _SECONDS_TO_RESERVE = 5
_WORTH_SHARING = 100_000
"""Bytes. Ray copies a smaller argument into each call anyway."""


class WorkerPool:
    def __init__(
        self, kind: Callable[[Job, int, int], Any], job: Job, cpus: int = 1, gpus: int = 0
    ) -> None:
        """Connects to Ray until `close`. `kind` builds a worker from a job, an index and a life."""
        self._kind, self._job, self._cpus, self._gpus = kind, job, cpus, gpus
        self._sent_at: dict[int, float] = {}
        self._slowest: float | None = None
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._starting: set[int] = set()
        self._lives: collections.Counter[int] = collections.Counter()
        self._deaths: collections.Counter[int] = collections.Counter()
        self._class: Any = ray.remote(Actor)
        with contextlib.ExitStack() as stack:
            stack.enter_context(connection.connected(job.address, cpus * job.workers, gpus > 0))
            connection.require_gpus(gpus * job.workers)
            # Reserve all workers' CPUs at once, so that two runs never hold half each.
            bundle: dict[str, Any] = {"CPU": cpus} | ({"GPU": gpus} if gpus else {})
            self._group = placement_group([bundle] * job.workers, strategy="SPREAD")
            stack.callback(remove_placement_group, self._group)
            stack.callback(self._stop_all)
            # Until the cluster has them, workers reserve none, and an autoscaler sees the request.
            self._granted = self._group.ready()
            is_granted = bool(ray.wait([self._granted], timeout=_SECONDS_TO_RESERVE)[0])
            if gpus and not is_granted:
                terminal.say(f"Waiting for a free GPU and {cpus} CPUs for each worker.")
            self._start_all(reserved=is_granted or gpus > 0)
            self._open = stack.pop_all()

    def move_to_reserved(self, wait: bool = True) -> None:
        """Between updates, restart the workers on the reserved CPUs if those are now granted."""
        if not self._reserved and ray.wait([self._granted], timeout=0)[0]:
            terminal.say("The cluster now has a CPU for each worker. They move, with new episodes.")
            self._stop_all()
            self._lives.update(range(self._job.workers))
            self._start_all(reserved=True, wait=wait)

    @property
    def idle(self) -> list[int]:
        return sorted(self._actors.keys() - self._calls.values())

    @property
    def busy(self) -> set[int]:
        """The workers that have yet to answer a call."""
        return set(self._calls.values()) - self._starting

    def send(self, index: int, method: str, *arguments: Any) -> None:
        self._calls[self._actors[index].call.remote(method, *arguments)] = index
        self._sent_at[index] = time.monotonic()

    def receive(self, wait: bool = True) -> dict[int, Any]:
        """The next worker's answer, if one comes soon."""
        answers = {}
        for call in ray.wait(list(self._calls), timeout=_POLL_SECONDS * wait)[0]:
            index = self._calls.pop(call)
            try:
                succeeded, value = ray.get(call)
            except _DEATHS as error:
                self._replace(index, "died", f"Ray says: {error}")
                continue
            if not succeeded:
                value.add_note(f"This happened in worker {index}.")
                raise value
            if index in self._starting:
                self._starting.remove(index)
                compilers.report(value)
            else:
                answers[index], self._deaths[index] = value, 0
                self._slowest = max(self._slowest or 0, time.monotonic() - self._sent_at[index])
        self._replace_hung()
        return answers

    def ask(self, workers: Iterable[int], method: str, arrays: Any, *more: Any) -> dict[int, Any]:
        """Call these workers, and return the survivors' answers. `arrays` are sent once."""
        if sum(array.nbytes for array in jax.tree.leaves(arrays)) > _WORTH_SHARING:
            arrays = ray.put(arrays)
        waiting = set(workers)
        answers: dict[int, Any] = {}
        for index in waiting:
            self.send(index, method, arrays, *more)
        while waiting:
            answers |= self.receive()
            waiting -= answers.keys() | self._starting
        return dict(sorted(answers.items()))

    def close(self) -> None:
        self._open.close()

    def _stop_all(self) -> None:
        ready = [actor for index, actor in self._actors.items() if index not in self._starting]
        closing = [actor.call.remote("close") for actor in ready]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        while self._actors:
            ray.kill(self._actors.popitem()[1])
        self._calls.clear()

    def _start_all(self, reserved: bool, wait: bool = True) -> None:
        self._reserved = reserved
        for index in range(self._job.workers):
            self._start(index, reserved)
        while wait and self._starting:
            self.receive()

    def _start(self, index: int, reserved: bool) -> None:
        worker = functools.partial(self._kind, self._job, index, self._lives[index])
        recipe = recipe_for(worker, self._job.source.label)
        where = PlacementGroupSchedulingStrategy(self._group, index) if reserved else "SPREAD"
        options = {"num_cpus": self._cpus * reserved, "scheduling_strategy": where}
        actor = self._class.options(**options, num_gpus=self._gpus).remote()
        self._actors[index], self._calls[actor.build.remote(recipe, self._gpus > 0)] = actor, index
        self._starting.add(index)

    def _replace_hung(self) -> None:
        """Replace workers that hang. A replacement gets twice as long, in case it was only slow."""
        usual = _UNTIL_MEASURED if self._slowest is None else self._slowest
        limit, now = max(_HUNG_AFTER, _TIMES_THE_SLOWEST * usual), time.monotonic()
        for call, index in list(self._calls.items()):
            own = limit * 2 ** self._deaths[index]
            is_late = index not in self._starting and now > self._sent_at[index] + own
            if is_late and not ray.wait([call], timeout=0)[0]:
                del self._calls[call]
                self._replace(index, "hung", f"It last gave no answer for {own:,.0f} seconds.")

    def _replace(self, index: int, fate: str, why: str) -> None:
        self._lives[index] += 1
        self._deaths[index] += 1
        if self._deaths[index] == _MOST_DEATHS:
            raise RunError(f"Worker {index} {fate} {_MOST_DEATHS} times in a row. {why}")
        terminal.say(f"Worker {index} {fate}. Another takes its place, with new episodes.")
        ray.kill(self._actors[index])
        # Its node may be gone too, and then a request for a CPU could wait for ever. But the
        # only GPU to be had is the one that is reserved.
        self._start(index, reserved=self._gpus > 0)
