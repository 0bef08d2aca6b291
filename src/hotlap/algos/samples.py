"""A rollout as samples, which are single steps or sequences, and the minibatches of those."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.compute.arrays import join_axes
from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.envs.base import Rollout
from hotlap.nets.model import Predictions
from hotlap.nets.networks import SequenceInfo
from hotlap.nets.noise import Rng, library_of

_LONGEST_SEQUENCE = 32


class Samples(NamedTuple):
    """Observations and values are normalised. `carry` is the recurrent state before the step."""

    observation: Any
    mask: Any
    action: Array
    held_noise: Any
    log_prob: Array
    advantage: Array
    value_target: Array
    valid: Array
    goes_on: Any
    carry: Any

    @classmethod
    def of(cls, rollout: Rollout, predicted: Predictions, target: Array, length: int) -> "Samples":
        """With a carry they are (sequence, time, ...), and have the carry at each start.

        An environment's last sequence is padded with steps that do not count.
        """
        chosen = rollout.observation, rollout.mask, rollout.action, rollout.held_noise
        judged = predicted.log_prob, target - predicted.value, target
        steps = cls(*chosen, *judged, rollout.valid, goes_on=None, carry=None)
        if predicted.carry is None:
            return join_axes(steps)
        sequences = jax.tree.map(lambda x: _cut(x, length), steps._replace(goes_on=rollout.goes_on))
        return sequences._replace(carry=join_axes(predicted.carry[::length]))

    def arranged(self, column: Array, length: int) -> Array:
        """Another (time, environment) array of the rollout, in the layout of these samples."""
        return join_axes(column) if self.carry is None else _cut(column, length)


def _cut(x: Array, length: int) -> Array:
    padded = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1))
    return join_axes(padded.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2))


def in_order_of_time(batch: Samples) -> tuple[Samples, SequenceInfo | None]:
    """A minibatch as single steps, and how they follow one another if they are sequences."""
    if batch.carry is None:
        return batch, None
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(carry=None))
    steps = join_axes(by_time)._replace(carry=batch.carry)
    return steps, SequenceInfo(steps.action, by_time.goes_on)


def minibatch(samples: Any, indices: Array) -> Any:
    """The samples at `indices`. Those at -1 do not count."""
    batch = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), samples)
    present = (indices >= 0).reshape(-1, *[1] * (batch.valid.ndim - 1))
    return batch._replace(valid=batch.valid & present)


def shuffled(rng: Rng, count: int, size: int, epochs: int) -> Any:
    """Rows of at most `size` indices, in which each epoch has each sample once."""
    # NumPy shuffles 64-bit numbers nearly twice as fast as any others.
    order = np.tile(np.arange(count, dtype=np.int64), (epochs, 1))
    if size >= count:
        return order.astype(np.int32)
    parts = rng.permuted(order, axis=1), np.full((epochs, -count % size), -1)
    return library_of(rng).concatenate(parts, axis=1, dtype=np.int32).reshape(-1, size)


def even_length(n_steps: int, batch_size: int) -> int:
    """The sequence length that cuts a rollout into the fewest, most equal sequences."""
    return math.ceil(n_steps / math.ceil(n_steps / min(batch_size, _LONGEST_SEQUENCE)))


def require_fit(algo: Any, envs: int, is_size_chosen: bool) -> None:
    """Refuse minibatches that a rollout cannot be cut into."""
    samples = envs * algo.n_steps
    limits.require(samples * algo.n_epochs, limits.SAMPLES, "envs x n_steps x n_epochs")
    if algo.batch_size > samples and is_size_chosen:
        raise UsageError(
            f"batch_size={algo.batch_size} is more than a rollout holds: {envs} envs x "
            f"{algo.n_steps} n_steps = {samples}. Lower it, or raise envs or n_steps."
        )
    if algo.sample_length > min(algo.n_steps, algo.batch_size):
        raise UsageError(
            f"sequence_length={algo.sequence_length} must fit in n_steps ({algo.n_steps}) "
            f"and in batch_size ({algo.batch_size}). Lower it, or raise them."
        )
