"""How a network's outputs stand for a value, and the loss by which they learn a target.

Each form has a `size`, the outputs for one value; their `mean`; and a `loss` for each sample.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Outputs = Float[Array, "*critic batch size"]
PerSample = Float[Array, "*critic batch"]
Backup = Callable[[Any], Float[Array, "batch returns"]]
"""From returns that may follow the next state, in a row for each sample, to those of this one."""

LIMIT = 5.0
"""Of the atoms, in units of the reward scale."""


def huber(error: Array) -> Array:
    """Half the square up to an error of 1, and linear beyond it."""
    quadratic = jnp.minimum(size := jnp.abs(error), 1.0)
    return 0.5 * quadratic**2 + (size - quadratic)


class Scalar(NamedTuple):
    """The expected return, as one number."""

    huber: bool
    size: int = 1

    def mean(self, outputs: Outputs) -> PerSample:
        return outputs[..., 0]

    def loss(self, outputs: Outputs, later: Outputs, backup: Backup) -> PerSample:
        error = self.mean(backup(later)) - self.mean(outputs)
        return huber(error) if self.huber else error**2


class Atoms(NamedTuple):
    """Logits of evenly spaced returns (Bellemare, Dabney and Munos, 2017)."""

    size: int

    @property
    def support(self) -> np.ndarray:
        return np.linspace(-LIMIT, LIMIT, self.size, dtype=np.float32)

    def mean(self, outputs: Outputs) -> PerSample:
        return (jax.nn.softmax(outputs) * self.support).sum(-1)

    def loss(self, outputs: Outputs, later: Outputs, backup: Backup) -> PerSample:
        target = self.project(backup(self.support[None]), jax.nn.softmax(later))
        return -(target * jax.nn.log_softmax(outputs)).sum(-1)

    def project(self, returns: Array, probabilities: Array) -> Float[Array, "batch size"]:
        """Each return's probability is shared by the two atoms beside it, by their nearness."""
        place = (jnp.clip(returns, -LIMIT, LIMIT) + LIMIT) * ((self.size - 1) / (2 * LIMIT))
        distance = jnp.abs(place[:, :, None] - np.arange(self.size, dtype=np.float32))
        return jnp.where(distance < 1, probabilities[:, :, None] * (1 - distance), 0).sum(1)


class Quantiles(NamedTuple):
    """Equally likely returns, learned by quantile regression (Dabney et al., 2018)."""

    size: int

    def mean(self, outputs: Outputs) -> PerSample:
        return outputs.mean(-1)

    def loss(self, outputs: Outputs, later: Outputs, backup: Backup) -> PerSample:
        levels = (np.arange(self.size, dtype=np.float32) + 0.5) / self.size
        errors = backup(later)[:, :, None] - outputs[..., None, :]
        weights = jnp.where(errors < 0, 1 - levels, levels)
        return (weights * huber(errors)).mean((-2, -1))
