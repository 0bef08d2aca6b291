"""The convolutional encoder of Mnih et al. (2015)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.layers import Linear

Images = Float[Array, "batch height width channels"]


class Convolution(eqx.Module):
    """A convolution without padding, whose kernel's side is a multiple of its stride.

    It is written as one matrix product, because the gradient of XLA's CPU convolution is ten
    times slower inside a loop.
    """

    kernel: Linear
    side: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, channels: int, filters: int, side: int, stride: int
    ) -> None:
        self.kernel = Linear.new(rng, side * side * channels, filters)
        self.side, self.stride = side, stride

    def __call__(self, x: Images) -> Images:
        batch, height, width, channels = x.shape
        stride, taps = self.stride, self.side // self.stride
        rows, columns = height // stride, width // stride
        # Each block of stride x stride pixels becomes one pixel, which leaves a stride of 1.
        x = x[:, : rows * stride, : columns * stride]
        x = x.reshape(batch, rows, stride, columns, stride, channels).swapaxes(2, 3)
        x = x.reshape(batch, rows, columns, -1)
        patches = [
            x[:, i : rows - taps + 1 + i, j : columns - taps + 1 + j]
            for i in range(taps)
            for j in range(taps)
        ]
        # The stored kernel is in the usual order: row, column, channel, filter.
        weight = self.kernel.weight.reshape(taps, stride, taps, stride, channels, -1).swapaxes(1, 2)
        weight = weight.reshape(self.kernel.weight.shape)
        return jnp.concatenate(patches, axis=-1) @ weight + self.kernel.bias


class NatureEncoder(eqx.Module):
    convolutions: tuple[Convolution, ...]
    dense: Linear

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        height, width, channels = shape
        convolutions = []
        for filters, side, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            convolutions.append(Convolution(rng, channels, filters, side, stride))
            height, width = (height - side) // stride + 1, (width - side) // stride + 1
            channels = filters
        self.convolutions = tuple(convolutions)
        self.dense = Linear.new(rng, height * width * channels, 512)

    def __call__(self, x: Images) -> Float[Array, "batch 512"]:
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return jax.nn.relu(self.dense(x.reshape(len(x), -1)))
