"""Runs the search's tries, which are short random rollouts: here at first, then on all cores."""

import functools
import time
from collections.abc import Sequence

from hotlap.core.processes import ProcessPool, shares
from hotlap.envs.base import Options, join
from hotlap.envs.source import Source
from hotlap.search.simulator import Node, Simulator

_SECONDS_ALONE = 2.0
"""A search that ends within this time is not worth starting subprocesses for."""


class Explorers:
    """A try gives the same nodes wherever it runs, so the number of `workers` changes nothing."""

    def __init__(self, source: Source, options: Options, workers: int) -> None:
        self.here, self._workers, self._seconds = Simulator(source, options), workers, 0.0
        self._factory = functools.partial(Simulator, source.portable(), options)
        self._pool: ProcessPool | None = None

    def explore(self, tries: Sequence[tuple[Node, int, int]]) -> list[list[Node]]:
        if self._workers < 2 or self._seconds < _SECONDS_ALONE:
            began, found = time.perf_counter(), self.here.explore(tries)
            self._seconds += time.perf_counter() - began
            return found
        self._pool = self._pool or ProcessPool([self._factory] * self._workers, self.here.name)
        parts = ((tries[own.start : own.stop],) for own in shares(len(tries), self._workers))
        return join(self._pool.call("explore", parts))

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        self.here.close()
