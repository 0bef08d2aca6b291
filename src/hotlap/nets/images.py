"""Convolutional encoders."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets import convolution
from hotlap.nets.convolution import Images
from hotlap.nets.layers import Linear, normalised, relu

Cnn = Literal["nature", "small", "coarse", "slim"]

_LAYERS = {
    # Filters, side, stride and padding. The first is that of Mnih et al. (2015).
    "nature": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),
    "small": ((32, 3, 2, 1),) * 4,
    "slim": ((16, 8, 4, 0), (32, 4, 2, 0), (32, 3, 1, 0)),
}
_LAYERS["coarse"] = _LAYERS["nature"]
_FEATURES = {"nature": 512, "small": 512, "coarse": 512, "slim": 256, None: 128}


def _grid_layers(height: int, width: int, channels: int) -> list[tuple[int, int, int, int]]:
    """Many channels, such as one-hot codes, are first reduced by a 1x1 convolution."""
    each_cell = [(16, 1, 1, 0)] * (channels > 16)
    stride, padding = 1 + (min(height, width) > 12), int(min(height, width) < 7)
    return [*each_cell, (16, 3, 1, 1), (32, 3, stride, padding)]


class Convolution(eqx.Module):
    """The kernel's rows are in the usual order: row, column, channel."""

    kernel: Linear
    side: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        channels: int,
        filters: int,
        side: int,
        stride: int,
        padding: int,
        layer_norm: bool = False,
    ) -> None:
        self.kernel = Linear.new(rng, side * side * channels, filters, layer_norm=layer_norm)
        self.side, self.stride, self.padding = side, stride, padding

    def size_after(self, size: int) -> int:
        return (size + 2 * self.padding - self.side) // self.stride + 1

    def __call__(self, x: Images) -> Images:
        cls = type(self)
        return jax.lax.platform_dependent(self, x, cpu=cls.for_cpu, default=cls.plain)

    def plain(self, x: Images) -> Images:
        return convolution.plain(x, self._weight(), self.stride, self.padding) + self.kernel.bias

    def for_cpu(self, x: Images) -> Images:
        return convolution.for_cpu(x, self._weight(), self.stride, self.padding) + self.kernel.bias

    def _weight(self) -> Array:
        return self.kernel.weight.reshape(self.side, self.side, -1, self.kernel.bias.size)


class AveragePool(eqx.Module):
    """2x2 average pooling, padded with zeros."""

    def size_after(self, size: int) -> int:
        """The Nature CNN reads every pixel only if a side is 36, 44, 52 and so on."""
        return max(size // 2 + (4 - size // 2) % 8, 36)

    def __call__(self, x: Images) -> Images:
        rows, columns = (size - size % 2 for size in x.shape[1:3])
        first, *others = (x[:, i:rows:2, j:columns:2] for i in range(2) for j in range(2))
        return jnp.pad(sum(others, first) / 4, [(0, 0), *self._margins(x), (0, 0)])

    def plain(self, x: Images) -> Images:
        """The same result by a convolution, for an exported graph."""
        rows, columns = (size - size % 2 for size in x.shape[1:3])
        kernel = jnp.tile(np.eye(x.shape[-1], dtype=np.float32) / 4, (2, 2, 1, 1))
        padding = [(2 * before, 2 * after) for before, after in self._margins(x)]
        return convolution.plain(x[:, :rows, :columns], kernel, 2, padding)

    def _margins(self, x: Images) -> list[tuple[int, int]]:
        gaps = (self.size_after(size) - size // 2 for size in x.shape[1:3])
        return [(gap // 2, gap - gap // 2) for gap in gaps]


class ImageEncoder(eqx.Module):
    convolutions: tuple[Convolution, ...]
    dense: Linear
    halving: AveragePool | None
    layer_norm: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        architecture: Cnn | None,
        noisy: bool = False,
        layer_norm: bool = False,
    ) -> None:
        """An `architecture` of None gives the layers for a grid."""
        height, width, channels = shape
        self.halving = AveragePool() if architecture == "coarse" else None
        if self.halving:
            height, width = map(self.halving.size_after, (height, width))
        convolutions = []
        for geometry in _LAYERS[architecture] if architecture else _grid_layers(*shape):
            convolutions.append(layer := Convolution(rng, channels, *geometry, layer_norm))
            height, width, channels = layer.size_after(height), layer.size_after(width), geometry[0]
        self.convolutions = tuple(convolutions)
        shape = height * width * channels, _FEATURES[architecture]
        self.dense, self.layer_norm = Linear.new(rng, *shape, noisy=noisy), layer_norm

    def __call__(self, x: Images, noise: Array | None = None) -> Float[Array, "batch features"]:
        if self.halving:
            x = self.halving(x)
        for layer in self.convolutions:
            x = self._activate(layer(x))
        return self._activate(self.dense(x.reshape(len(x), -1), noise))

    def _activate(self, x: Array) -> Array:
        return relu(normalised(x) if self.layer_norm else x)
