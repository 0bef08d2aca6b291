"""The replay buffer: n-step windows, storage and priorities together."""

from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.base import Step
from hotlap.replay.layout import Arrays, Layout
from hotlap.replay.priorities import SumTree
from hotlap.replay.ring import newest
from hotlap.replay.storage import Storage
from hotlap.replay.windows import Windows


class Shape(NamedTuple):
    """Everything that decides how much RAM a replay buffer takes."""

    layout: Layout
    capacity: int
    prioritized: bool = False
    envs: int = 1
    n_steps: int = 1

    @property
    def bytes(self) -> int:
        rows = Storage.bytes_for(self.layout, self.capacity, self.envs * self.n_steps)
        return rows + self.prioritized * SumTree.bytes_for(self.capacity)


class Sample(NamedTuple):
    """Batches drawn from one snapshot of the priorities, as (batch, transition, ...)."""

    arrays: Arrays
    weights: np.ndarray | None
    slots: np.ndarray
    added: int


class ReplayMemory:
    def __init__(self, shape: Shape, gamma: float, frames: Any = None) -> None:
        self._windows = Windows(shape.n_steps, gamma, shape.layout.masks)
        self.storage = Storage(shape.layout, shape.capacity, shape.envs * shape.n_steps, frames)
        self._tree = SumTree(shape.capacity) if shape.prioritized else None
        self._spec, self._has_images = shape.layout.spec, bool(shape.layout.images)
        self._max_priority = 1.0
        self._prioritized = self._dropped = 0

    def add(self, step: Step, action: np.ndarray, extras: Any = None) -> None:
        """Add the next step of every environment, with a value for each extra column."""
        step = self.storage.store_frames(step) if self._has_images else step
        for transitions in self._windows.push(step, action, extras):
            self.storage.add(transitions)

    def cut(self, envs: np.ndarray) -> None:
        """The marked environments' episodes end here, as if by a time limit."""
        for transitions in self._windows.cut(envs):
            self.storage.add(transitions)

    def sample(
        self, rng: np.random.Generator, batches: int, size: int, beta: float | None = None
    ) -> Sample:
        """With `beta`, also importance weights, of which the largest in each batch is 1."""
        storage, shares, weights = self.storage, rng.random((batches, size)), None
        if self._has_images:  # An actor may have stored frames ahead of their steps.
            storage.drop_overwritten()
        if self._tree is None:
            held = storage.added - storage.oldest
            slots = (shares * held).astype(np.intp)
            if storage.oldest and held < storage.capacity:
                slots = (slots + storage.oldest) % storage.capacity
        else:
            self._sync_priorities(self._tree)
            # One draw from each of `size` equal shares of the total, as in the paper.
            slots = self._tree.find((shares + np.arange(size)) / size)
            if beta is not None:
                priorities = self._tree.priorities[slots]
                weights = (priorities.min(1, keepdims=True) / priorities) ** np.float32(beta)
        return Sample(storage.take(slots), weights, slots, storage.added)

    def prioritize(self, sample: Sample, priorities: np.ndarray) -> None:
        """Give sampled transitions new priorities, unless they have been overwritten since."""
        assert self._tree is not None
        kept = self.storage.unchanged_since(sample.added, sample.slots)
        self._sync_priorities(self._tree)
        self._tree.set(sample.slots[kept], priorities[kept])
        self._max_priority = float(priorities[kept].max(initial=self._max_priority))

    def save(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"storage": self.storage.save(), "windows": self._windows.save()}
        if self._tree is not None:
            self._sync_priorities(self._tree)
            saved["priorities"] = self._tree.priorities[: self.storage.added]
        return saved | {"ranking": [self._max_priority, self._prioritized, self._dropped]}

    def restore(self, saved: dict[str, Any]) -> bool:
        """Returns False, and stays empty, if the saved transitions are missing."""
        if saved["storage"]["tables"][0] is None:
            return False
        self.storage.restore(saved["storage"])
        self._windows.restore(saved["windows"], self._spec)
        self._max_priority, self._prioritized, self._dropped = saved["ranking"]
        if max(self._prioritized, self._dropped, self.storage.oldest) > self.storage.added:
            raise ValueError("more transitions are counted than were added")
        if self._tree is not None:
            self._tree.set(*newest(saved["priorities"], self.storage.added, self.storage.capacity))
        return True

    def _sync_priorities(self, tree: SumTree) -> None:
        """Give new transitions the highest priority so far, and 0 to any that lost a frame."""
        storage = self.storage
        new = storage.slots_of(self._prioritized, storage.added)
        lost = storage.slots_of(self._dropped, storage.oldest)
        for slots, priority in ((new, self._max_priority), (lost, 0.0)):
            if len(slots):
                tree.set(slots, priority)
        self._prioritized, self._dropped = storage.added, storage.oldest
