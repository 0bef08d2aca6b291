"""Building a model, after checking that it fits in RAM."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hotlap.compute.devices import usual_options
from hotlap.core import machine, seeds

TRAINING_COPIES = 20
"""Copies of the weights, at the most: Adam's moments, targets, gradients, actors, checkpoints."""

ACTING_COPIES = 6


def require_room(weights: int, copies: int) -> None:
    sizes = {"their weights (see hidden)": weights}
    machine.require_memory(4 * copies * weights, f"Networks of {weights:,} weights", sizes)


@usual_options()
def build(model_of: Callable[[np.random.Generator], Any], seed: int, copies: int) -> Any:
    model = jax.device_get(model_of(seeds.generator(seed, "weights")))
    require_room(sum(map(np.size, jax.tree.leaves(model))), copies)
    return model
