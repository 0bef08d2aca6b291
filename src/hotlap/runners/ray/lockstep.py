"""A data-parallel worker. Its update pauses at each all-reduce, which the master computes."""

import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from hotlap.algos.records import Across
from hotlap.nets import statistics
from hotlap.roles.state import Packs
from hotlap.runners.job import Job
from hotlap.runners.worker import Worker


class LockstepWorker(Worker):
    """Each call returns a vector to sum over workers. The last returns the progress and state."""

    def __init__(self, job: Job, index: int, life: int) -> None:
        self._given: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sums: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        across = Across(
            total=functools.partial(_on_the_host, self._total),
            merge=functools.partial(_on_the_host, lambda x: statistics.pooled(x, self._total)),
            by_epoch=job.run.exchange_every == "epoch",
        )
        super().__init__(job, index, life, across)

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
        leaves, structure = jax.tree.flatten(tree)
        self._given.put(np.concatenate(leaves, axis=None))
        sums = np.split(self._sums.get(), np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int))
        pairs = zip(sums, leaves, strict=True)
        return jax.tree.unflatten(structure, [x.reshape(own.shape) for x, own in pairs])


def _on_the_host(exchange: Callable[[Any], Any], tree: Any) -> Any:
    """Call `exchange` from compiled code. It must return a pytree like the one that it takes."""
    if not jax.tree.leaves(tree):
        return tree
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
    return io_callback(lambda own: exchange(jax.device_get(own)), shapes, tree, ordered=True)
