"""A worker whose update stops at each sum over all workers, until the master has added it up."""

import queue
import threading
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.flatten_util import ravel_pytree

from hotlap.algos.across import Across
from hotlap.roles.state import Packs
from hotlap.runners.job import Job
from hotlap.runners.worker import Worker


class LockstepWorker(Worker):
    """Each call gives a vector to add up, or in the end the progress and the new state."""

    def __init__(self, job: Job, index: int, life: int) -> None:
        self._given: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sums: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        super().__init__(job, index, life, Across(self._total))

    def begin(self, packs: Packs, step: int) -> Any:
        self._collect(packs, step)

        def learn() -> None:
            try:
                self._given.put((self._learn()[0], list(map(np.array, self._learner.packs))))
            except Exception as error:
                self._given.put(error)

        threading.Thread(target=learn, daemon=True).start()
        return self._next()

    def go_on(self, total: np.ndarray) -> Any:
        self._sums.put(total)
        return self._next()

    def _next(self) -> Any:
        if isinstance(given := self._given.get(), Exception):
            raise given
        return given

    def _total(self, tree: Any) -> Any:
        def exchange(own: Any) -> np.ndarray:
            self._given.put(np.array(own))
            return self._sums.get()

        flat, unravel = ravel_pytree(tree)
        shape = jax.ShapeDtypeStruct(flat.shape, flat.dtype)
        return unravel(io_callback(exchange, shape, flat, ordered=True)) if flat.size else tree
