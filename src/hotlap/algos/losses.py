"""Targets and losses that several algorithms share, each near its paper's notation.

`Scalar`, `Atoms` and `Quantiles` are the forms in which a network's outputs represent a value.
Each has a `size`, the outputs for one value; their `mean`; and a `loss` for each sample.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

Series = Float[Array, "time env"]
Flags = Bool[Array, "time env"]
Outputs = Float[Array, "*critic batch size"]
PerSample = Float[Array, "*critic batch"]
Backup = Callable[[Any], Float[Array, "batch returns"]]
"""The Bellman backup: from a row of next-state returns for each sample to this state's returns."""

LIMIT = 5.0
"""The largest atom, in units of the reward scale."""


def generalised_advantage(
    reward: Series,
    *,
    value: Series,
    next_value: Series,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    gae_lambda: float,
) -> Series:
    """GAE (Schulman et al., 2016). Termination stops the bootstrap; any ending cuts the trace."""
    delta = reward + jnp.where(terminated, 0, gamma * next_value) - value
    decay = jnp.where(terminated | truncated, 0, gamma * gae_lambda).astype(delta.dtype)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def discounted_sums(
    before: Float[Array, "env"], reward: Series, ended: Flags, gamma: float
) -> tuple[Float[Array, "env"], Series]:
    """Running discounted sums of each episode's rewards: the final sums, and those at each step.

    They have the scale of returns, and are known before the episode ends.
    """

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = gamma * total + now[0]
        return jnp.where(now[1], 0, total), total

    return jax.lax.scan(step, before, (reward, ended))


def reward_size(reward: Float[Array, "batch"]) -> Array:
    """The mean absolute reward, which scales an imitation loss against a value loss."""
    size = jnp.abs(reward).mean()
    return jnp.where(size > 0, size, 1)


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
