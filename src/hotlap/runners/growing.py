"""Rebuilds a runner with more room whenever a list of entities outgrows `max_entities=auto`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from hotlap.core import seeds, terminal
from hotlap.envs.base import Envs
from hotlap.monitor.runner import IsDue, Progress, Runner, RunnerWrapper
from hotlap.roles.buffers import fit_to_memory
from hotlap.runners.job import Job
from hotlap.spaces.entities import ListTooLong


class GrowingRunner(RunnerWrapper):
    """The weights, the optimiser and the buffer carry over. Episodes in progress start again.

    A replay buffer that would no longer fit in RAM keeps its newest transitions. `rooms` are the
    lists' sizes, for a checkpoint that is too old to record them.
    """

    def __init__(
        self,
        make: Callable[[Job, Any], Runner],
        job: Job,
        model: Any,
        envs: Envs,
        rooms: Sequence[int],
    ) -> None:
        self._make, self.job, self._envs, self._rooms = make, job, envs, rooms
        self._build(model, None, job.spec.reading.room if job.spec != envs.spec else None)
        self.runs_in_background = self._runner.runs_in_background

    def advance(self, is_due: IsDue) -> Progress:
        try:
            progress, room = self._runner.advance(is_due), None
        except ListTooLong as error:
            progress, room = self._runner.unreported(), error.room
        self.job = dataclasses.replace(self.job, first_step=self.job.first_step + progress.steps)
        if room:
            terminal.say(
                f"A list has outgrown its room at step {self.job.first_step:,}. The run goes on "
                f"with room for {room:,} entities, and with new episodes."
            )
            self._runner.close()
            self._make_room(room)
            saved = self._runner.save()
            if "actor" in saved:
                saved["actor"]["envs"] = [None] * self._envs.size
            self._build(self.model, saved)
        return progress

    def save(self) -> dict[str, Any]:
        return self._runner.save() | {"rooms": self.job.spec.rooms}

    def restore(self, saved: dict[str, Any]) -> int:
        rooms, lists = saved.get("rooms", self._rooms), self.job.spec.observations.lists.values()
        if replay := saved.get("buffer", {}).get("replay"):
            replay["storage"].setdefault("rooms", rooms)
        pairs = zip(rooms, lists, strict=True)
        if not (room := max((n for n, x in pairs if x.grows and n > x.room), default=0)):
            try:
                return self._runner.restore(saved)
            except ListTooLong as error:
                room = error.room
        return self._build(self.model, saved, room)

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _build(self, model: Any, saved: dict[str, Any] | None, room: int | None = None) -> int:
        """Build the runner. That is repeated if a new episode begins with a still longer list."""
        while True:
            self.close()
            if room:
                self._make_room(room)
            try:
                self._runner = self._make(self.job, model)
                return self._runner.restore(saved) if saved else 0
            except ListTooLong as error:
                room = error.room

    def _make_room(self, room: int) -> None:
        job, envs = self.job, self._envs
        spec = job.spec.grown(room)
        if not job.run.is_distributed:
            envs.make_room(room)
            fresh = seeds.env_seeds(job.run.seed, "restart", envs.size, skip=job.first_step)
            envs.with_room(lambda: envs.reset(fresh))
            spec = envs.spec
        algo = fit_to_memory(job.algo, spec, job.run.envs, set())
        self.job = dataclasses.replace(job, spec=spec, algo=algo)
