"""What an actor-critic learns from: single steps, or sequences of them if it has a memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.nets.actor_critic import Trail


class Samples(NamedTuple):
    """Observations are normalised, and so are values' units. `carry` is that before the step."""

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


def join_axes(tree: Any) -> Any:
    """Make one axis of the first two."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def into_sequences(steps: Samples, length: int) -> Samples:
    """From (time, environment, ...) to (sequence, time, ...), with the carry at each start.

    An environment's last sequence is padded with steps that do not count.
    """

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1))
        return join_axes(padded.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2))

    sequences = jax.tree.map(cut, steps._replace(carry=None))
    return sequences._replace(carry=join_axes(steps.carry[::length]))


def in_order_of_time(batch: Samples) -> tuple[Samples, Trail | None]:
    """A minibatch as single steps, and how they follow one another if they are sequences."""
    if batch.carry is None:
        return batch, None
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(carry=None))
    steps = join_axes(by_time)._replace(carry=batch.carry)
    return steps, Trail(steps.action, by_time.goes_on)


def minibatch(samples: Any, indices: Array) -> Any:
    """The samples at `indices`. Those at -1 do not count."""
    batch = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), samples)
    present = (indices >= 0).reshape(-1, *[1] * (batch.valid.ndim - 1))
    return batch._replace(valid=batch.valid & present)
