"""Data parallelism: how one update is shared among learners that each hold a part of its batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.nets.statistics import Moments, map_moments


class Across(NamedTuple):
    """`total` adds up a pytree over all the learners. A lone one has none, and nothing is done."""

    total: Callable[[Any], Any] | None = None

    def mean(self, tree: Any, weight: Array) -> Any:
        """The mean over all samples, of which this learner's `tree` is the mean over `weight`."""
        if self.total is None:
            return tree
        sums, weight = self.total((jax.tree.map(lambda x: x * weight, tree), weight))
        return jax.tree.map(lambda x: x / jnp.maximum(weight, 1), sums)

    def pool(self, tree: Any) -> Any:
        """The moments of all the learners' samples, from a pytree of each one's own."""
        if self.total is None:
            return tree
        return map_moments(functools.partial(Moments.pool, total=self.total), tree)


ALONE = Across()
