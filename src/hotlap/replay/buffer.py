"""Storage and priorities together: what a learner adds to and samples from."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from hotlap.replay.priorities import SumTree
from hotlap.replay.storage import Layout, Storage, Tables, Transitions

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Sample(NamedTuple):
    """Batches drawn from one snapshot of the priorities, as (batch, transition, ...)."""

    tables: Tables
    weights: np.ndarray | None
    slots: np.ndarray
    added: int


class Replay:
    def __init__(self, layout: Layout, capacity: int, prioritized: bool) -> None:
        self.storage = Storage(layout, capacity)
        self._tree = SumTree(capacity) if prioritized else None
        self._highest = 1.0
        self._ranked = 0

    @staticmethod
    def bytes_for(layout: Layout, capacity: int, prioritized: bool) -> int:
        return capacity * layout.bytes_each + prioritized * SumTree.bytes_for(capacity)

    def add(self, transitions: Transitions) -> None:
        self.storage.add(transitions)

    def sample(
        self, rng: np.random.Generator, batches: int, size: int, beta: float | None = None
    ) -> Sample:
        """With `beta`, also importance weights, of which the largest in each batch is 1."""
        shares, weights = rng.random((batches, size)), None
        if self._tree is None:
            slots = (shares * len(self.storage)).astype(np.intp)
        else:
            self._rank_new(self._tree)
            # One draw from each of `size` equal shares of the total, as in the paper.
            slots = self._tree.find((shares + np.arange(size)) / size)
            if beta is not None:
                priorities = self._tree.priorities[slots]
                weights = (priorities.min(1, keepdims=True) / priorities) ** np.float32(beta)
        return Sample(self.storage.take(slots), weights, slots, self.storage.added)

    def prioritize(self, sample: Sample, priorities: np.ndarray) -> None:
        """Give sampled transitions new priorities, unless they have been overwritten since."""
        assert self._tree is not None
        kept = self.storage.unchanged_since(sample.added, sample.slots)
        self._rank_new(self._tree)
        self._tree.set(sample.slots[kept], priorities[kept])
        self._highest = float(priorities[kept].max(initial=self._highest))

    def save(self) -> dict[str, Any]:
        saved = {"storage": self.storage.save(), "highest": self._highest, "ranked": self._ranked}
        if self._tree is not None:
            saved["priorities"] = self._tree.priorities[: len(self.storage)]
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        self.storage.restore(saved["storage"])
        self._highest, self._ranked = saved["highest"], saved["ranked"]
        if self._tree is not None:
            self._tree.set(np.arange(len(self.storage)), saved["priorities"])

    def _rank_new(self, tree: SumTree) -> None:
        """New transitions get the highest priority so far: all at once, when it first matters."""
        added, capacity = self.storage.added, self.storage.capacity
        if self._ranked < added:
            tree.set(
                np.arange(max(self._ranked, added - capacity), added) % capacity, self._highest
            )
            self._ranked = added


def usable_memory() -> int:
    """The bytes that this process can still take, on the machine and within its container."""
    free = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return max(min(free), 0)
