"""Data parallelism: how one update is shared among learners that each hold a part of its batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array


class Across(NamedTuple):
    """Each function is one exchange among all the learners. A lone one has none.

    `total` adds up a vector, and `merge` makes one pytree of `Moments` of each learner's own.
    With `by_epoch`, learners take their own gradient steps, and average their weights.
    """

    total: Callable[[Any], Any] | None = None
    merge: Callable[[Any], Any] | None = None
    by_epoch: bool = False

    def mean(self, tree: Any, weight: Array) -> Any:
        """The mean over all samples, of which this learner's `tree` is the mean over `weight`."""
        if self.total is None:
            return tree
        flat, unravel = ravel_pytree(tree)
        sums = self.total(jnp.append(flat, 1) * weight)
        return unravel(sums[:-1] / jnp.maximum(sums[-1], 1))

    def pool(self, tree: Any) -> Any:
        """The moments of all the learners' samples, from a pytree of each one's own."""
        return tree if self.merge is None else self.merge(tree)


ALONE = Across()
