"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

import dataclasses
import math
from collections.abc import Set
from typing import Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.actor_critic import ActorCritic, Samples
from hotlap.algos.algorithm import Metrics, Rates
from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.envs.spec import Spec
from hotlap.nets.statistics import Values

_LONGEST_SEQUENCE = 32


def clipped_surrogate(log_ratio: Values, *, advantage: Values, clip_range: Array) -> Values:
    """The negative of PPO's objective (Schulman et al., 2017, equation 7)."""
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Values) -> Values:
    """An unbiased estimate of KL(old, new) that is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(ActorCritic):
    """PPO with a clipped objective. Any setting may also be given as text."""

    name, runners = "ppo", ("sync", "ray")

    batch_size: int = setting(128, "Samples in a gradient step.", minimum=1)
    n_epochs: int = setting(10, "Passes over each rollout.", minimum=1, maximum=limits.COUNT)
    clip_range: Rate = setting(0.2, "How far a probability's ratio may move from 1.", positive=True)
    target_kl: float | None = setting(
        None, "Leave a rollout once a minibatch's KL passes 1.5 times this.", positive=True
    )
    sequence_length: Literal["auto"] | int = setting(
        "auto", "With a memory, the steps that a gradient goes back through: up to 32.", minimum=1
    )

    @property
    def sample_length(self) -> int:
        if not self.has_memory:
            return 1
        if self.sequence_length != "auto":
            return self.sequence_length
        sequences = math.ceil(self.n_steps / min(self.batch_size, _LONGEST_SEQUENCE))
        return math.ceil(self.n_steps / sequences)

    @property
    def independent_part(self) -> tuple[str, ...]:
        # The actor's KL stops the critic too.
        return super().independent_part if self.target_kl is None else ()

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        samples = envs * self.n_steps
        limits.require(samples * self.n_epochs, limits.SAMPLES, "envs x n_steps x n_epochs")
        if self.batch_size > samples and "batch_size" in given:
            raise UsageError(
                f"batch_size={self.batch_size} is more than a rollout holds: {envs} envs x "
                f"{self.n_steps} n_steps = {samples}. Lower it, or raise envs or n_steps."
            )
        if not self.has_memory:
            self.refuse_unused(given, "sequence_length", "without a memory")
        if self.sample_length > min(self.n_steps, self.batch_size):
            raise UsageError(
                f"sequence_length={self.sequence_length} must fit in n_steps ({self.n_steps}) "
                f"and in batch_size ({self.batch_size}). Lower it, or raise them."
            )
        fitted = super().fit(spec, envs, given)
        return dataclasses.replace(fitted, batch_size=min(self.batch_size, samples))

    def share(self, workers: int) -> Self:
        size = math.ceil(self.batch_size / workers)
        return dataclasses.replace(self, batch_size=size, sequence_length=self.sample_length)

    def minibatches(self, rng: np.random.Generator, envs: int) -> np.ndarray:
        count = self.sample_count(envs)
        size = min(math.ceil(self.batch_size / self.sample_length), count)
        order = np.tile(np.arange(count, dtype=np.int32), (self.n_epochs, 1))
        if size == count:
            return order
        padding = (0, 0), (0, -count % size)
        return np.pad(rng.permuted(order, axis=1), padding, constant_values=-1).reshape(-1, size)

    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        # A sample that does not count may hold any action, whose ratio could overflow.
        log_ratio = jnp.where(batch.valid, log_prob - batch.log_prob, 0)
        clip_range = rates["clip_range"]
        loss = clipped_surrogate(log_ratio, advantage=batch.advantage, clip_range=clip_range)
        return loss, {
            "approx_kl": approximate_kl(log_ratio),
            "clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > clip_range,
        }

    def should_stop(self, metrics: Metrics) -> Array | None:
        return None if self.target_kl is None else metrics["approx_kl"] > 1.5 * self.target_kl
