"""For a policy with a memory: its samples as sequences of steps, and back."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.compute.arrays import join_axes
from hotlap.nets.actor_critic import SequenceInfo


def into_sequences(steps: Any, length: int) -> Any:
    """From (time, environment, ...) to (sequence, time, ...), with the carry at each start.

    An environment's last sequence is padded with steps that do not count.
    """

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1))
        return join_axes(padded.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2))

    sequences = jax.tree.map(cut, steps._replace(carry=None))
    return sequences._replace(carry=join_axes(steps.carry[::length]))


def in_order_of_time(batch: Any) -> tuple[Any, SequenceInfo | None]:
    """A minibatch as single steps, and how they follow one another if they are sequences."""
    if batch.carry is None:
        return batch, None
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), batch._replace(carry=None))
    steps = join_axes(by_time)._replace(carry=batch.carry)
    return steps, SequenceInfo(steps.action, by_time.goes_on)
