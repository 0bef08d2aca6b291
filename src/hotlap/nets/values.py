"""Networks that value actions, and the actor that climbs them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.encoders import Torso
from hotlap.nets.layers import ACTIVATIONS, Activation, Linear


class Dense(eqx.Module):
    """A linear layer, with factorised Gaussian noise on its weights if it is noisy.

    Both start as Fortunato et al. (2018) say. Without noise, it uses the mean weights.
    """

    mean: Linear
    spread: Linear | None

    def __init__(self, rng: np.random.Generator, inputs: int, outputs: int, noisy: bool) -> None:
        bound, shapes = 1 / math.sqrt(inputs), ((inputs, outputs), (outputs,))
        self.mean = Linear(*(rng.uniform(-bound, bound, s).astype(np.float32) for s in shapes))
        self.spread = (
            Linear(*(np.full(s, bound / 2, np.float32) for s in shapes)) if noisy else None
        )

    @property
    def noise_size(self) -> int:
        return 0 if self.spread is None else sum(self.mean.weight.shape)

    def __call__(self, x: Array, noise: Array | None) -> Array:
        if self.spread is None or noise is None:
            return self.mean(x)
        inputs = x.shape[-1]
        return self.mean(x) + self.spread(x * noise[:, :inputs]) * noise[:, inputs:]


def factorised_noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    normal = rng.standard_normal(shape, np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)


class Perceptron(eqx.Module):
    """An encoder, then dense layers. `extra` numbers, such as an action, join after the encoder."""

    encoder: Torso
    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: Torso,
        widths: Sequence[int],
        activation: Activation,
        extra: int = 0,
        noisy: bool = False,
    ) -> None:
        pairs = itertools.pairwise([encoder.size + extra, *widths])
        self.layers = tuple(Dense(rng, *pair, noisy) for pair in pairs)
        self.encoder, self.activation = encoder, activation

    @property
    def noise_size(self) -> int:
        return sum(layer.noise_size for layer in self.layers)

    def __call__(
        self, observation: Any, extra: Array | None = None, noise: Array | None = None
    ) -> Float[Array, "batch outputs"]:
        x = self.encoder(observation)
        x = x if extra is None else jnp.concatenate([x, extra], axis=-1)
        start = 0
        for index, layer in enumerate(self.layers):
            x = ACTIVATIONS[self.activation](x) if index else x
            x = layer(x, None if noise is None else noise[:, start : start + layer.noise_size])
            start += layer.noise_size
        return x


def dueling(outputs: Float[Array, "batch 1+action"]) -> Float[Array, "batch action"]:
    """A state's value, plus each action's advantage less their mean (Wang et al., 2016)."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    return value + advantage - advantage.mean(-1, keepdims=True)
