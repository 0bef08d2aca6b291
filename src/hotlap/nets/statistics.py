"""Running statistics, normalisation by them, and averages over the samples that count."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hotlap.envs.observations import Numbers, Observations

Values = Float[Array, "batch"]
Valid = Bool[Array, "batch"]

_CLIP = 10.0
_EPSILON = 1e-8


class Moments(NamedTuple):
    """The mean and variance of all the samples so far."""

    mean: Any
    variance: Any
    samples: Any

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(*(np.asarray(x, np.float32) for x in (np.zeros(shape), np.ones(shape), 0)))

    @classmethod
    def of(cls, x: Float[Array, "batch ..."], valid: Bool[Array, "batch"]) -> "Moments":
        count = valid.sum().astype(jnp.float32)
        weight = (valid / jnp.maximum(count, 1)).reshape(-1, *[1] * (x.ndim - 1))
        # Measuring from one of the samples keeps float32's digits when the mean is far from 0.
        origin = x[0].astype(jnp.float32)
        offset = (weight * (x - origin)).sum(0)
        return cls(origin + offset, (weight * (x - origin - offset) ** 2).sum(0), count)

    def merge(self, other: "Moments") -> "Moments":
        """Those of both sets of samples (Chan, Golub and LeVeque, 1979)."""
        share = other.samples / jnp.maximum(self.samples + other.samples, 1)
        shift = other.mean - self.mean
        within = (1 - share) * self.variance + share * other.variance
        between = share * (1 - share) * shift * shift
        return Moments(self.mean + share * shift, within + between, self.samples + other.samples)

    def standardise(self, x: Array) -> Array:
        return jnp.clip((x - self.mean) / jnp.sqrt(self.variance + _EPSILON), -_CLIP, _CLIP)

    @property
    def root_mean_square(self) -> Array:
        return jnp.sqrt(self.variance + self.mean**2 + _EPSILON)


class Normaliser(eqx.Module):
    """Standardises the numbers in an observation. Categories and images pass unchanged."""

    moments: tuple[Moments | None, ...]

    @classmethod
    def of(cls, observations: Observations, enabled: bool) -> "Normaliser":
        return cls(
            tuple(
                Moments.of_nothing(field.shape) if enabled and isinstance(field, Numbers) else None
                for field in observations.fields
            )
        )

    def __call__(self, observation: tuple[Array, ...]) -> tuple[Array, ...]:
        pairs = zip(self.moments, observation, strict=True)
        return tuple(x if moments is None else moments.standardise(x) for moments, x in pairs)

    def measure(self, observation: tuple[Array, ...], valid: Bool[Array, "batch"]) -> "Normaliser":
        """One like this, that has seen only these observations."""
        pairs = zip(self.moments, observation, strict=True)
        return Normaliser(tuple(None if m is None else Moments.of(x, valid) for m, x in pairs))


def map_moments(function: Callable[..., Moments], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Moments))


def merge(first: Any, second: Any) -> Any:
    """Two pytrees of moments, as one."""
    return map_moments(Moments.merge, first, second)


def mean(x: Values, valid: Valid) -> Float[Array, ""]:
    return jnp.where(valid, x, 0).sum() / jnp.maximum(valid.sum(), 1)


def variance(x: Values, valid: Valid) -> Float[Array, ""]:
    return mean((x - mean(x, valid)) ** 2, valid)


def standardise(x: Values, valid: Valid) -> Values:
    """To mean 0 and variance 1. A lone sample has no spread, and stays as it is."""
    standard = (x - mean(x, valid)) / (jnp.sqrt(variance(x, valid)) + 1e-8)
    return jnp.where(valid.sum() > 1, standard, x)


def explained_variance(prediction: Values, *, target: Values, valid: Valid) -> Float[Array, ""]:
    """1 for a perfect prediction, 0 for one no better than a constant."""
    spread = variance(target, valid)
    return jnp.where(spread > 1e-12, 1 - variance(target - prediction, valid) / spread, 0)
