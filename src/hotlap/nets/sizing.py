"""Building a model, if there is room for it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hotlap.compute.devices import usual_options
from hotlap.core import machine, seeds

TRAINING_COPIES = 20
"""Of the weights, at the most: with moments, targets, gradients, the actor's and a checkpoint's."""

ACTING_COPIES = 6


class Rehearsal(np.random.Generator):
    """Given this, a layer has weights of the right shapes that take no memory."""


@usual_options()
def build(model_of: Callable[[np.random.Generator], Any], seed: int, copies: int) -> Any:
    shapes = model_of(Rehearsal(np.random.PCG64(0)))
    weights = sum(np.size(leaf) for leaf in jax.tree.leaves(shapes))
    try:
        machine.require_memory(4 * copies * weights, f"Networks of {weights:,} weights")
    except machine.TooLarge as error:
        raise machine.with_remedy(error, {"their weights (see hidden)": weights}) from None
    return jax.device_get(model_of(seeds.generator(seed, "weights")))
