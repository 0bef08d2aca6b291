"""The buffer of the algorithms that learn from replay: its warm-up, its cadence and its size."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hotlap.algos.off_policy import Sampled
from hotlap.algos.records import Rates, Replay
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Envs
from hotlap.envs.episodes import Episode
from hotlap.replay.hindsight import Hindsight
from hotlap.replay.layout import Layout, Transitions
from hotlap.replay.memory import ReplayMemory, Shape
from hotlap.replay.parcels import Parcel, Receiver, Sender
from hotlap.roles.actor import ActorStep
from hotlap.roles.batches import Buffer
from hotlap.spaces.spec import Spec

_PARCEL = 64


class ReplayBuffer(Buffer):
    """Stores steps, and counts the gradient steps that fall due with them.

    One thread may add while another learns, since `lock` guards both. If the `frames` of its images
    are on a device too, a batch has its images there.
    """

    relabelled: Callable[[], list[Transitions]] = list
    """Returns new hindsight transitions to add. They trigger no gradient steps."""

    def __init__(self, data: Replay, spec: Spec, envs: int, frames: Any = None) -> None:
        shape = shape_of(data, spec, envs)
        self._data, self._layout, self.frames = data, shape.layout, frames
        self.memory = ReplayMemory(shape, data.gamma, frames)
        self.envs, self.size, self.filled_at = envs, data.steps_together(envs), data.n_steps * envs
        self.lock, self._empty_at, self._demonstration_rows = threading.RLock(), 0, 0
        self.batch_size = data.batch_size
        receiver = functools.partial(Receiver, self.memory.storage)
        self._receivers = collections.defaultdict[int, Receiver](receiver)
        self.move_to(0, 0)
        self.longest_turn = self.turn
        self.takes_joined = self.turn > 1 and data.n_steps == 1 and not shape.layout.images

    def example(self) -> Sampled:
        shape = self.size, self.batch_size
        weights = np.zeros(shape, np.float32) if self._data.weighted else None
        is_demonstration = np.zeros(shape, bool) if self._data.demonstrations else None
        return Sampled(self._layout, self._layout.zeros(*shape), weights, is_demonstration)

    def demonstrate(self, demonstrations: Demonstrations) -> None:
        """Add them with their own n-step windows. They trigger no gradient steps."""
        sender = Sender(self._layout, self._data.n_steps, self._data.gamma, 1, _PARCEL)
        receiver = Receiver(self.memory.storage)
        for first in range(0, len(demonstrations), _PARCEL):
            for number in np.arange(first, min(first + _PARCEL, len(demonstrations)))[:, None]:
                sender.add(demonstrations.steps(number), demonstrations.action[number])
            receiver.add(sender.take())
        self._demonstration_rows = self.memory.storage.added

    def add(self, taken: Iterable[ActorStep]) -> list[Episode]:
        episodes, steps = [], 0
        with self.lock:
            for step, action, _, _, _ in taken:
                self.memory.add(step, action)
                steps += step.valid.tobytes().count(1)
                episodes += step.episodes
            for transitions in self.relabelled():
                self.memory.storage.add(transitions)
            self._earn(steps)
        return episodes

    def receive(self, actor: int, parcel: Parcel, steps: int) -> None:
        """Add a message from a remote actor, which covers `steps` further steps."""
        with self.lock:
            self._receivers[actor].add(parcel)
            self._earn(steps)

    def take(self, rng: np.random.Generator, rates: Rates) -> Sampled:
        beta = rates["priority_beta"] if self._data.weighted else None
        with self.lock:
            self._sample = sample = self.memory.sample(rng, self.size, self.batch_size, beta)
            is_demonstration = None
            if self._data.demonstrations:
                is_demonstration = self.memory.storage.unchanged_since(
                    self._demonstration_rows, sample.slots
                )
        return Sampled(self._layout, sample.arrays, sample.weights, is_demonstration)

    def learned(self, output: np.ndarray | None) -> None:
        with self.lock:
            # The learner finds a divergence in the metrics. The priorities stay usable.
            if output is not None and self._data.priorities and np.isfinite(output).all():
                priorities = self._data.priorities(output).reshape(self.size, -1)
                self.memory.prioritize(self._sample, priorities)
            self.move_to(self.steps, self.pending - self.size)

    def save(self) -> dict[str, Any]:
        counts = {"owed": self.pending, "empty_at": self._empty_at}
        counts["shown"] = self._demonstration_rows
        return super().save() | counts | {"replay": self.memory.save()}

    def restore(self, saved: dict[str, Any], restarted: np.ndarray) -> None:
        steps, self._empty_at = saved["steps"], saved["empty_at"]
        self._demonstration_rows = saved.get("shown", 0)
        # A damaged checkpoint with too many pending steps would keep the run learning for ever.
        pending = min(saved["owed"], steps * self._data.gradient_steps)
        if not self.memory.restore(saved["replay"]):
            # The current policy refills the replay buffer before training goes on.
            pending, self._empty_at, self._demonstration_rows = 0, steps, 0
        self.memory.cut(restarted)
        self.relabelled()  # Drop those of the replayed episodes, which the buffer already has.
        self.filled_at = self._empty_at + self._data.n_steps * self.envs
        self.move_to(steps, pending)

    def earned(self, before: int, now: int) -> int:
        data = self._data
        before = max(before, self._empty_at + data.learning_starts)
        return max(now // data.train_freq - before // data.train_freq, 0) * data.gradient_steps

    def move_to(self, steps: int, pending: int) -> None:
        self.steps, self.pending = steps, pending
        every, storage = self._data.train_freq, self.memory.storage
        self.turn = -((steps % every - every) // self.envs)
        self.warming_up = steps < self._data.warm_up
        self.is_due = pending >= self.size and storage.added > storage.oldest

    def _earn(self, steps: int) -> None:
        now = self.steps + steps
        self.move_to(now, self.pending + self.earned(self.steps, now))


def relabelling(data: Replay, envs: Envs) -> Callable[[], list[Transitions]]:
    """A function that returns the hindsight transitions of the episodes that have ended."""
    if not (data.her and envs.spec.goals):
        return list
    return Hindsight(envs, data.n_steps, data.gamma, strict=data.her is True).take


def shape_of(data: Replay, spec: Spec, envs: int) -> Shape:
    layout = Layout(spec, masks=data.masks)
    return Shape(layout, data.buffer_size, bool(data.priorities), envs, data.n_steps)
