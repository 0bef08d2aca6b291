"""Dense layers. They are initialised with NumPy, which needs no compiling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.core import limits
from hotlap.nets.batch_norm import BatchNorm

Activation = Literal["tanh", "relu", "elu", "silu"]


@jax.custom_jvp
def _tanh(x: Array) -> Array:
    """JAX's own derivative takes two passes over a layer's outputs, and this takes one."""
    return jnp.tanh(x)


_tanh.defjvps(lambda tangent, y, _: tangent * ((1 + y) * (1 - y)))


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its derivative is read from its output, so its input need not be kept."""
    return jax.nn.relu(x)


relu.defjvps(lambda tangent, y, _: jax.lax.select(y > 0, tangent, jnp.zeros_like(tangent)))

ACTIVATIONS: dict[str, Any] = {
    "tanh": _tanh,
    "relu": relu,
    "elu": jax.nn.elu,
    "silu": jax.nn.silu,
}


RELU_GAIN = math.sqrt(2)


def orthogonal(rng: np.random.Generator, inputs: int, outputs: int, gain: float) -> np.ndarray:
    limits.require(inputs * outputs, limits.WEIGHTS, "The weights of one layer")
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= np.sign(np.diag(r))
    return np.ascontiguousarray(gain * (q if inputs >= outputs else q.T), np.float32)


class Linear(eqx.Module):
    """With a `spread` it is a NoisyNet layer, with factorised noise (Fortunato et al., 2018)."""

    weight: Any
    bias: Any
    spread: "Linear | None" = None

    @classmethod
    def new(
        cls,
        rng: np.random.Generator,
        inputs: int,
        outputs: int,
        gain: float | None = RELU_GAIN,
        noisy: bool = False,
        layer_norm: bool = False,
    ) -> "Linear":
        """Orthogonal initialisation, or uniform if `gain` is None.

        Before layer normalisation the bias is random too, or x and 2x would give the same output.
        """
        limits.require(inputs * outputs, limits.WEIGHTS, "The weights of one layer")
        bound, shapes = 1 / math.sqrt(inputs), ((inputs, outputs), (outputs,))
        if gain is None:
            weight, bias = (rng.uniform(-bound, bound, x).astype(np.float32) for x in shapes)
        else:
            rows = orthogonal(rng, inputs + layer_norm, outputs, gain)
            weight, bias = rows[:inputs], rows[-1] if layer_norm else np.zeros(outputs, np.float32)
        if not noisy:
            return cls(weight, bias)
        return cls(
            weight, bias, cls(np.full_like(weight, bound / 2), np.full_like(bias, bound / 2))
        )

    @property
    def noise_size(self) -> int:
        return sum(self.weight.shape) if self.spread else 0

    def __call__(
        self, x: Float[Array, "*batch inputs"], noise: Array | None = None
    ) -> Float[Array, "*batch outputs"]:
        """Given no noise, it uses the mean weights."""
        mean = x @ self.weight if self.bias is None else x @ self.weight + self.bias
        if self.spread is None or noise is None:
            return mean
        inputs, noise = x.shape[-1], noise if x.ndim == 2 else noise[:, None]
        return mean + self.spread(x * noise[..., :inputs]) * noise[..., inputs:]


def noise_size(network: Any) -> int:
    """How many random numbers the network's noisy layers take."""
    nodes = jax.tree.leaves(network, is_leaf=lambda node: isinstance(node, Linear))
    return sum(node.noise_size for node in nodes if isinstance(node, Linear))


def share_noise(noise: Array | None, parts: Sequence[Any]) -> list[Array | None]:
    """Split the columns of `noise` among the parts of a network, in order."""
    edges = itertools.pairwise(itertools.accumulate(map(noise_size, parts), initial=0))
    return [None if noise is None or a == b else noise[:, a:b] for a, b in edges]


def one_hot(x: Array, choices: tuple[int, ...]) -> Float[Array, "batch entries"]:
    """The one-hot vectors of all components, concatenated."""
    owner = np.repeat(np.arange(len(choices)), choices)
    choice = np.concatenate([np.arange(n) for n in choices])
    return ((x if len(choices) == 1 else x[:, owner]) == choice).astype(jnp.float32)


def normalised(x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
    """Layer normalisation (Ba, Kiros and Hinton, 2016), with no learned gain or bias."""
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6)


class Layers(eqx.Module):
    """Dense layers with an activation after each. With no widths it is the identity."""

    layers: tuple[Linear, ...]
    norms: tuple[BatchNorm, ...]
    activation: Activation = eqx.field(static=True)
    inputs: int = eqx.field(static=True)
    size: int = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        sizes: Sequence[int],
        activation: Activation,
        gain: float | None,
        noisy: bool,
        layer_norm: bool,
        batch_norm: bool = False,
    ) -> None:
        """`sizes` is the input's size followed by the layers' widths."""
        pairs = itertools.pairwise(sizes)
        self.layers = tuple(Linear.new(rng, *pair, gain, noisy, layer_norm) for pair in pairs)
        self.norms = tuple(map(BatchNorm.new, sizes[1:])) if batch_norm else ()
        if batch_norm:  # Batch normalisation cancels a bias.
            self.layers = tuple(Linear(_unit(x.weight), None, x.spread) for x in self.layers)
        self.activation, self.layer_norm = activation, layer_norm
        self.inputs, self.size = sizes[0], sizes[-1]

    def __call__(self, x: Float[Array, "batch inputs"], noise: Any) -> Float[Array, "batch size"]:
        norms = self.norms or [normalised if self.layer_norm else lambda x: x] * len(self.layers)
        parts = zip(self.layers, norms, share_noise(noise, self.layers), strict=True)
        for layer, norm, own in parts:
            x = ACTIVATIONS[self.activation](norm(layer(x, own)))
        return x


def projected(network: Any) -> Any:
    """Rescale the weights of each batch-normalised unit to length 1 (Lyle et al., 2024).

    Their length does not affect the unit's output, but as it grows, learning slows.
    """

    def weights(tree: Any) -> list[Array]:
        nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Layers))
        normed = (node for node in nodes if isinstance(node, Layers) and node.norms)
        return [layer.weight for node in normed for layer in node.layers]

    return eqx.tree_at(weights, network, replace_fn=_unit) if weights(network) else network


def _unit(weight: Any) -> Any:
    return weight * (weight * weight).sum(0) ** -0.5
