"""Workers as Ray actors. One that dies is replaced.

Ray is not asked to restart an actor or to retry a call, which could deliver a gradient twice.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import ray
from ray import exceptions

from hotlap.core import terminal
from hotlap.core.errors import RunError
from hotlap.envs.processes import recipe_for
from hotlap.runners.job import Job
from hotlap.runners.ray.actor import Actor
from hotlap.runners.worker import Worker

_DEATHS = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)

_MOST_DEATHS = 3
"""In a row, in one place, with nothing delivered between them."""

_PATIENCE = 0.5
"""Seconds to wait for an answer, before the caller gets a chance to see a signal."""

_SECONDS_TO_CLOSE = 5


class WorkerPool:
    def __init__(self, kind: type[Worker], job: Job) -> None:
        self._kind, self._job = kind, job
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._starting: set[int] = set()
        self._lives: collections.Counter[int] = collections.Counter()
        self._deaths: collections.Counter[int] = collections.Counter()
        self._class: Any = ray.remote(Actor)

    def start(self) -> None:
        """Workers beyond the free CPUs reserve none, and share those of the others."""
        free = ray.available_resources().get("CPU", 0)
        for index in range(self._job.workers):
            self._hire(index, cpus=int(index + 1 <= free))
        while self._starting:
            self.receive()

    @property
    def idle(self) -> list[int]:
        return sorted(self._actors.keys() - self._calls.values())

    def send(self, index: int, method: str, *arguments: Any) -> None:
        self._calls[self._actors[index].call.remote(method, *arguments)] = index

    def receive(self, wait: bool = True) -> dict[int, Any]:
        """The next worker's answer, if one comes soon."""
        answers = {}
        for call in ray.wait(list(self._calls), timeout=_PATIENCE * wait)[0]:
            index = self._calls.pop(call)
            try:
                succeeded, value = ray.get(call)
            except _DEATHS as error:
                self._replace(index, error)
                continue
            if not succeeded:
                value.add_note(f"This happened in worker {index}.")
                raise value
            if index in self._starting:
                self._starting.remove(index)
            else:
                answers[index], self._deaths[index] = value, 0
        return answers

    def ask(self, team: Iterable[int], method: str, *arguments: Any) -> dict[int, Any]:
        """The answers of all those that live to give one, in order."""
        waiting = set(team)
        answers: dict[int, Any] = {}
        for index in waiting:
            self.send(index, method, *arguments)
        while waiting:
            answers |= self.receive()
            waiting -= answers.keys() | self._starting
        return dict(sorted(answers.items()))

    def close(self) -> None:
        ready = [actor for index, actor in self._actors.items() if index not in self._starting]
        closing = [actor.call.remote("close") for actor in ready]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_TO_CLOSE)
        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _hire(self, index: int, cpus: int) -> None:
        worker = functools.partial(self._kind, self._job, index, self._lives[index])
        recipe = recipe_for(worker, self._job.source.label)
        actor = self._class.options(num_cpus=cpus, scheduling_strategy="SPREAD").remote()
        self._actors[index], self._calls[actor.build.remote(recipe)] = actor, index
        self._starting.add(index)

    def _replace(self, index: int, error: Exception) -> None:
        self._lives[index] += 1
        self._deaths[index] += 1
        if self._deaths[index] == _MOST_DEATHS:
            raise RunError(f"Worker {index} died {_MOST_DEATHS} times in a row. Ray says: {error}")
        terminal.say(f"Worker {index} died. Another takes its place, with new episodes.")
        ray.kill(self._actors[index])
        # Its node may be gone too, and then a request for a CPU could wait for ever.
        self._hire(index, cpus=0)
