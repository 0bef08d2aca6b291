"""Dense layers. Their first weights come from NumPy, which needs no compiling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Activation = Literal["tanh", "relu", "elu", "silu"]

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "elu": jax.nn.elu, "silu": jax.nn.silu}


def orthogonal(rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= np.sign(np.diag(r))
    return np.ascontiguousarray(gain * (q if inputs >= outputs else q.T), np.float32)


class Linear(eqx.Module):
    weight: Any
    bias: Any

    @classmethod
    def new(
        cls, rng: np.random.Generator, inputs: int, outputs: int, gain: float = math.sqrt(2)
    ) -> "Linear":
        return cls(orthogonal(rng, inputs, outputs, gain), np.zeros(outputs, np.float32))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return x @ self.weight + self.bias


class Layers(eqx.Module):
    """Dense layers with an activation after each. With no widths it changes nothing."""

    layers: tuple[Linear, ...]
    activation: Activation = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, inputs: int, widths: Sequence[int], activation: Activation
    ) -> None:
        sizes = [inputs, *widths]
        self.layers = tuple(Linear.new(rng, *pair) for pair in itertools.pairwise(sizes))
        self.activation = activation
        self.size = sizes[-1]

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch size"]:
        for layer in self.layers:
            x = ACTIVATIONS[self.activation](layer(x))
        return x
