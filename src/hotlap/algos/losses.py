"""Losses for each sample, and averages over the samples that count."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Samples = Float[Array, "batch"]
Valid = Bool[Array, "batch"]


def clipped_surrogate(log_ratio: Samples, *, advantage: Samples, clip_range: Array) -> Samples:
    """The negative of PPO's objective (Schulman et al., 2017, equation 7)."""
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Samples) -> Samples:
    """An unbiased estimate of KL(old, new) that is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


def mean(x: Samples, valid: Valid) -> Float[Array, ""]:
    return jnp.where(valid, x, 0).sum() / jnp.maximum(valid.sum(), 1)


def variance(x: Samples, valid: Valid) -> Float[Array, ""]:
    return mean((x - mean(x, valid)) ** 2, valid)


def standardise(x: Samples, valid: Valid) -> Samples:
    """To mean 0 and variance 1. A lone sample has no spread, and stays as it is."""
    standard = (x - mean(x, valid)) / (jnp.sqrt(variance(x, valid)) + 1e-8)
    return jnp.where(valid.sum() > 1, standard, x)


def explained_variance(prediction: Samples, *, target: Samples, valid: Valid) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for one no better than a constant."""
    spread = variance(target, valid)
    return jnp.where(spread > 1e-12, 1 - variance(target - prediction, valid) / spread, 0)
