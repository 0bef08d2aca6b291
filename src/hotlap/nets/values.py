"""Networks that value actions, and the actor that climbs them."""

import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.encoders import Encoder
from hotlap.nets.layers import ACTIVATIONS, Activation, Dense


class Perceptron(eqx.Module):
    """An encoder, then dense layers. `extra` numbers, such as an action, join after the encoder."""

    encoder: Encoder
    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: Encoder,
        widths: Sequence[int],
        activation: Activation,
        extra: int = 0,
        noisy: bool = False,
    ) -> None:
        pairs = itertools.pairwise([encoder.size + extra, *widths])
        self.layers = tuple(Dense.new(rng, *pair, noisy) for pair in pairs)
        self.encoder, self.activation, self.outputs = encoder, activation, widths[-1]

    @property
    def noise_size(self) -> int:
        return sum(part.noise_size for part in (self.encoder.network, *self.layers))

    def __call__(
        self, observation: Any, extra: Array | None = None, noise: Array | None = None
    ) -> Float[Array, "batch outputs"]:
        x = self.encoder(observation, noise)
        x = x if extra is None else jnp.concatenate([x, extra], axis=-1)
        start = self.encoder.network.noise_size
        for index, layer in enumerate(self.layers):
            x = ACTIVATIONS[self.activation](x) if index else x
            x = layer(x, None if noise is None else noise[:, start : start + layer.noise_size])
            start += layer.noise_size
        return x


def dueling(outputs: Float[Array, "batch 1+action"]) -> Float[Array, "batch action"]:
    """A state's value, plus each action's advantage less their mean (Wang et al., 2016)."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    return value + advantage - advantage.mean(-1, keepdims=True)
