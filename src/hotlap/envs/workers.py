"""Environments shared out among worker processes, which step at the same time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.core.processes import ProcessPool, shares
from hotlap.envs.base import Envs, Options, Step, join
from hotlap.envs.copies import CannotBuild, CannotBuildAnother, TooManyCopies
from hotlap.envs.episodes import Episode
from hotlap.envs.kinds import kind_of
from hotlap.envs.local import LocalEnvs
from hotlap.envs.rendering import Clip
from hotlap.envs.source import Source

NO_WORKERS_FOR_VECTORS = (
    "A vector environment does its own stepping, so it cannot be shared among workers. "
    "Use --runner sync without --workers, or give the single environment."
)
NO_WORKERS = {
    "vector": NO_WORKERS_FOR_VECTORS,
    "envpool": "envpool steps its environments on threads. Leave out --workers.",
    "jax": "Environments written in JAX are stepped as one batch. Leave out --workers.",
}


class NotGymnasium(UsageError):
    """A worker built another kind of environment. The message names that kind's back end."""


class _Worker(LocalEnvs):
    """The environments of one worker."""

    def __init__(self, source: Source, rows: range, options: Options) -> None:
        if (kind := kind_of(first := source.build())) != "gymnasium":
            getattr(first, "close", lambda: None)()
            raise UsageError(NO_WORKERS[kind]) if kind in NO_WORKERS else NotGymnasium(kind)
        super().__init__(source, len(rows), options, first, rows.start)

    def about(self) -> tuple[Any, ...]:
        return self.spec, self.time_limit, self.notices, self.can_save_state

    def call(self, method: str, *batches: Any) -> tuple[Any, ...]:
        # The parent has the observation that was acted on. Unless an episode ended, the last
        # two values are the step's own arrays, and pickle sends those once.
        result = getattr(self, method)(*batches)
        return result[2:] if method == "step" else result, self.observation, self.mask


class WorkerEnvs(Envs):
    def __init__(self, source: Source, size: int, workers: int, options: Options) -> None:
        self.name, self.size, self.workers = source.label, size, workers
        self._rows, source = shares(size, workers), source.portable()
        factories = (functools.partial(_Worker, source, rows, options) for rows in self._rows)
        self._pool = ProcessPool(factories, self.name, tolerated=CannotBuild)
        if faults := self._pool.faults:
            self.close()
            again = [error for error in faults if isinstance(error, CannotBuildAnother)]
            if again or not (built := workers - len(faults)):
                raise (again or faults)[0]
            raise TooManyCopies(
                f"{faults[0]}\nOnly {built} of {workers} copies could be built at once. "
                f"Use --envs {built}."
            )

    def reset(self, seeds: Sequence[int]) -> None:
        self._call("reset", seeds)
        (about,) = self._pool.call("about", [()])
        self.spec, self.time_limit, self.notices, self.can_save_state = about

    def step(self, actions: np.ndarray) -> Step:
        before = self.observation, self.mask
        return Step(*before, *map(join, zip(*self._call("step", actions), strict=True)))

    def make_room(self, room: int) -> None:
        self._pool.call("make_room", [(room,)] * self.workers)

    def record(self, recorder: Callable[..., Any]) -> None:
        self._pool.call("record", [(recorder,)] * self.workers)

    def recorded(self) -> list[Any]:
        return join(self._pool.call("recorded", [()] * self.workers))

    def native_observations(self) -> list[Any]:
        return join(self._call("native_observations"))

    def unfinished(self) -> list[Episode]:
        return join(self._call("unfinished"))

    def render(self) -> Clip:
        return self._pool.call("render", [()])[0]

    def save(self) -> list[dict[str, Any] | None]:
        return join(self._call("save"))

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        return join(self._call("restore", saved, seeds))

    def close(self) -> None:
        self._pool.close()

    def _call(self, method: str, *batches: Any) -> Any:
        arguments = [(method, *(x[own.start : own.stop] for x in batches)) for own in self._rows]
        results, observations, masks = zip(*self._pool.call("call", arguments), strict=True)
        self.observation, self.mask = join(observations), join(masks)
        return results
