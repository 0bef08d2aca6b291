"""Distributions over actions.

Their randomness is noise drawn beforehand by NumPy: drawing it inside a compiled call would
double the cost of acting with a small network.
"""

import math
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hotlap.core.errors import UsageError
from hotlap.envs.actions import Actions
from hotlap.nets.layers import Dense, Linear

NO_PROBABILITIES = (
    "This policy gives no probabilities. Use act(observation, deterministic=False) to sample."
)

_ILLEGAL = -1e30
"""A logit whose probability is exactly 0. Being finite, it leaves no NaN in an entropy."""


class Categorical(NamedTuple):
    """Independent choices, one for each component, padded to the longest with illegal ones."""

    logits: Float[Array, "batch component choice"]

    @classmethod
    def of(
        cls,
        logits: Float[Array, "batch entries"],
        choices: tuple[int, ...],
        legal: Bool[Array, "batch entries"] | None = None,
    ) -> "Categorical":
        if legal is not None:
            logits = jnp.where(legal, logits, _ILLEGAL)
        if len(set(choices)) == 1:
            return cls(logits.reshape(len(logits), len(choices), -1))
        exists = _exists(choices)
        entry = np.cumsum(exists).reshape(exists.shape) - 1
        return cls(jnp.where(exists, logits[:, entry], _ILLEGAL))

    def mode(self) -> Int[Array, "batch component"]:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, gumbel: Array) -> Int[Array, "batch component"]:
        return Categorical(self.logits + gumbel).mode()

    def log_prob(self, action: Int[Array, "batch component"]) -> Float[Array, "batch"]:
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum((-2, -1))

    def entropy(self) -> Float[Array, "batch"]:
        log_p = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_p) * log_p).sum((-2, -1))

    def probabilities(self, choices: tuple[int, ...]) -> Float[Array, "batch entries"]:
        """Laid out as a mask is."""
        return jax.nn.softmax(self.logits)[:, _exists(choices)]


def _exists(choices: tuple[int, ...]) -> np.ndarray:
    return np.arange(max(choices)) < np.array(choices)[:, None]


class Gaussian(NamedTuple):
    """Independent normal variables."""

    mean: Float[Array, "batch dimension"]
    log_std: Float[Array, "dimension"]

    def mode(self) -> Float[Array, "batch dimension"]:
        return self.mean

    def sample(self, normal: Array) -> Float[Array, "batch dimension"]:
        return self.mean + jnp.exp(self.log_std) * normal

    def log_prob(self, action: Float[Array, "batch dimension"]) -> Float[Array, "batch"]:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(z * z / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Float[Array, "batch"]:
        each = self.log_std + math.log(2 * math.pi * math.e) / 2
        return jnp.broadcast_to(each, self.mean.shape).sum(-1)

    def probabilities(self, choices: tuple[int, ...]) -> NoReturn:
        raise UsageError(NO_PROBABILITIES)


class SquashedGaussian(NamedTuple):
    """Independent normal variables, each put through tanh."""

    mean: Float[Array, "batch dimension"]
    log_std: Float[Array, "batch dimension"]

    @classmethod
    def of(cls, outputs: Float[Array, "batch 2*dimension"]) -> "SquashedGaussian":
        size = outputs.shape[-1] // 2
        return cls(outputs[:, :size], jnp.clip(outputs[:, size:], -20, 2))

    def mode(self) -> Float[Array, "batch dimension"]:
        return jnp.tanh(self.mean)

    def sample(self, normal: Array) -> tuple[Array, Float[Array, "batch"]]:
        """An action and its log-density, both with gradients."""
        x = self.mean + jnp.exp(self.log_std) * normal
        # This is log(1 - tanh(x)**2), in a form that stays finite for large x.
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
        log_density = -(normal * normal / 2 + self.log_std + math.log(2 * math.pi) / 2)
        return jnp.tanh(x), (log_density - log_slope).sum(-1)


class PolicyHead(eqx.Module):
    """From features to a distribution over actions. At first it hardly depends on them."""

    linear: Dense
    log_std: Any
    actions: Actions = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, inputs: int, actions: Actions, log_std: float, noisy: bool
    ) -> None:
        self.linear = Dense.around(Linear.new(rng, inputs, actions.width, gain=0.01), noisy)
        self.log_std = None if actions.discrete else np.full(actions.size, log_std, np.float32)
        self.actions = actions

    def __call__(
        self, features: Array, legal: Array | None, noise: Array | None
    ) -> Categorical | Gaussian:
        outputs = self.linear(features, noise)
        if self.actions.discrete:
            return Categorical.of(outputs, self.actions.choices, legal)
        return Gaussian(outputs, self.log_std)


def draw_noise(rng: np.random.Generator, actions: Actions, *batch: int) -> np.ndarray:
    """The noise that `sample` takes."""
    if actions.discrete:
        return rng.gumbel(size=(*batch, actions.size, max(actions.choices))).astype(np.float32)
    return rng.standard_normal((*batch, actions.size), np.float32)
