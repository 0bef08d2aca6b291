"""A copy on the device of the image frames from host environments. Each is transferred once.

The host tracks which frame is in which slot, and keeps its own copy for checkpoints. So
observations, rollouts and replay batches are transferred as frame indices.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute.devices import Placement, usual_options
from hotlap.compute.programs import CompiledCall
from hotlap.core.settings import Settings
from hotlap.replay.frames import Frames
from hotlap.roles.state import Packs
from hotlap.spaces.fields import Field

_LOTS = 4096, 1024, 256, 64, 16, 4, 1
"""The numbers of frames that one transfer may carry. Each size is compiled separately."""


class Exchange(NamedTuple):
    """Writes new frames into the ring, which is its state, and reads images of this `shape`."""

    shape: tuple[int, ...]

    def __call__(self, _: Any, state: Packs, new: Any, wanted: Any) -> Any:
        slots, pixels = new
        ring = state[0].at[slots].set(pixels, mode="drop", unique_indices=True)
        images = ring.at[wanted].get(mode="promise_in_bounds")
        return {0: ring}, images.reshape(*wanted.shape[:-1], *self.shape)


class MirroredFrames(Frames):
    """`take` gives images on the device. New frames go there with the next call that reads any.

    No update reads the ring itself, so an actor may write to it while one runs.
    """

    @usual_options()
    def __init__(self, field: Field, size: int, envs: int, placement: Placement) -> None:
        super().__init__(field, size)
        self.placement = placement._replace(compiler="xla", mesh=())
        self.exchange, self._envs, self._sent = Exchange(self._shape), envs, 0
        self._calls: dict[Any, CompiledCall] = {}
        nowhere = np.arange(size, size + envs, dtype=np.int32), self.at(np.zeros(envs, int))
        self.nothing_new = jax.device_put(nowhere, placement.device)
        zero = jax.device_put(np.zeros((), field.dtype), placement.device)
        self.on_device = jnp.broadcast_to(zero, self._ring.shape)
        self.ring_shape = jax.ShapeDtypeStruct(self._ring.shape, self._ring.dtype)

    def number(self, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A `MirroredCollector` has already replaced the images by frame numbers."""
        return (before, after) if before.ndim == 2 else super().number(before, after)

    def take(self, numbers: np.ndarray) -> Any:
        return self._exchange(self.unsent(), self.slots(numbers))

    def unsent(self) -> Any:
        """The slots and pixels of the latest step's frames. Older unsent frames are sent now."""
        self._sent = max(self._sent, self._added - len(self._ring))
        kept = self._envs if self._added - self._sent >= self._envs else 0
        while others := self._added - self._sent - kept:
            lot = self._next(next(size for size in _LOTS if size <= others))
            self._exchange(lot, np.zeros((0, self.depth), np.int32))
        return self._next(kept) if kept else self.nothing_new

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers % len(self._ring)).astype(np.int32)

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._sent = 0

    def _next(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        # These are copies: a transfer may still be reading them when the ring is next written.
        numbers, self._sent = self._sent + np.arange(count), self._sent + count
        return self.slots(numbers), self.at(numbers)

    def _exchange(self, new: Any, wanted: np.ndarray) -> Any:
        if (key := (len(new[0]), wanted.shape)) not in self._calls:
            state, example = [self.ring_shape], (new, wanted)
            call = CompiledCall(self.exchange, Settings(), state, example, self.placement)
            self._calls[key] = call
        return start(self._calls[key], 0, [self], new, wanted)


class Mirror(NamedTuple):
    """The frames of each image, by its place in an observation, and the lock that guards them."""

    rings: Mapping[int, MirroredFrames]
    lock: Any


def start(call: CompiledCall, first: int, rings: Sequence[MirroredFrames], *arguments: Any) -> Any:
    """Call a program that shares `rings` with others. They are in its state from index `first`."""
    for position, frames in enumerate(rings, first):
        call.state[position] = frames.on_device
    results = call.start(*arguments)
    for position, frames in enumerate(rings, first):
        frames.on_device = call.state[position]
    return results
