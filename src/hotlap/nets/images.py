"""Convolutional encoders."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.layers import Linear

Images = Float[Array, "batch height width channels"]

Architecture = Literal["nature", "small", "coarse"]

_LAYERS = {
    # Filters, side, stride and padding. The first is that of Mnih et al. (2015).
    "nature": ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)),
    "small": ((32, 3, 2, 1),) * 4,
}
_LAYERS["coarse"] = _LAYERS["nature"]
_FEATURES = 512
_ORDER = "NHWC", "HWIO", "NHWC"


class Convolution(eqx.Module):
    """The kernel's rows are in the usual order, on every device: row, column, channel.

    `planar` says that the input's channels came first in memory. It changes only the speed.
    """

    kernel: Linear
    side: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    padding: int = eqx.field(static=True)
    planar: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        channels: int,
        filters: int,
        side: int,
        stride: int,
        padding: int,
        planar: bool = False,
    ) -> None:
        self.kernel = Linear.new(rng, side * side * channels, filters)
        self.side, self.stride, self.padding, self.planar = side, stride, padding, planar

    def size_after(self, size: int) -> int:
        return (size + 2 * self.padding - self.side) // self.stride + 1

    def __call__(self, x: Images) -> Images:
        cls = type(self)
        return jax.lax.platform_dependent(self, x, cpu=cls.as_product, default=cls.plain)

    def plain(self, x: Images) -> Images:
        weight = self.kernel.weight.reshape(self.side, self.side, x.shape[-1], -1)
        strides, padding = (self.stride,) * 2, [(self.padding,) * 2] * 2
        outputs = jax.lax.conv_general_dilated(
            x, weight, strides, padding, dimension_numbers=_ORDER
        )
        return outputs + self.kernel.bias

    def as_product(self, x: Images) -> Images:
        """The gradient of XLA's CPU convolution is ten times slower inside a loop."""
        rows, columns = map(self.size_after, x.shape[1:3])
        taps = -(-self.side // self.stride)
        kernel = self.kernel.weight.reshape(self.side, self.side, x.shape[-1], -1)
        x = self._in_blocks(x, self.padding, rows + taps - 1, columns + taps - 1)
        kernel = self._in_blocks(jnp.moveaxis(kernel, -1, 0), 0, taps, taps)
        filters, channels = len(kernel), x.shape[-1]
        shifts = [np.s_[:, i : i + rows, j : j + columns] for i in range(taps) for j in range(taps)]
        # Shifting takes more time than multiplying, so the narrower of the two sides is shifted.
        if channels <= filters:
            patches = jnp.concatenate([x[shift] for shift in shifts], axis=-1)
            return _product(patches, kernel.reshape(filters, -1).T) + self.kernel.bias
        parts = _product(x, kernel.transpose(3, 1, 2, 0).reshape(channels, -1))
        starts = range(0, parts.shape[-1], filters)
        shifted = (parts[(*s, slice(i, i + filters))] for s, i in zip(shifts, starts, strict=True))
        return sum(shifted, self.kernel.bias)

    def _in_blocks(self, x: Images, padding: int, rows: int, columns: int) -> Images:
        """Each square of stride x stride pixels as one pixel, which leaves a stride of 1."""
        (batch, height, width, channels), stride = x.shape, self.stride
        ends = rows * stride - height - padding, columns * stride - width - padding
        if padding or any(ends):
            x = jax.lax.pad(x, 0.0, [(0, 0, 0), *((padding, end, 0) for end in ends), (0, 0, 0)])
        x = x.reshape(batch, rows, stride, columns, stride, channels)
        within = (5, 2, 4) if self.planar else (2, 4, 5)
        return x.transpose(0, 1, 3, *within).reshape(batch, rows, columns, -1)


def _product(x: Array, weight: Array) -> Array:
    return (x.reshape(-1, len(weight)) @ weight).reshape(*x.shape[:-1], -1)


class Halving(eqx.Module):
    """The mean of each square of four pixels, with zeros around."""

    def size_after(self, size: int) -> int:
        """The Nature layers read every pixel only of a side of 36, 44, 52 and so on."""
        return max(size // 2 + (4 - size // 2) % 8, 36)

    def __call__(self, x: Images) -> Images:
        rows, columns = (size - size % 2 for size in x.shape[1:3])
        first, *others = (x[:, i:rows:2, j:columns:2] for i in range(2) for j in range(2))
        return jnp.pad(sum(others, first) / 4, [(0, 0), *self._margins(x), (0, 0)])

    def plain(self, x: Images) -> Images:
        """The same as a convolution, for an exported graph."""
        rows, columns = (size - size % 2 for size in x.shape[1:3])
        kernel = jnp.tile(np.eye(x.shape[-1], dtype=np.float32) / 4, (2, 2, 1, 1))
        padding = [(2 * before, 2 * after) for before, after in self._margins(x)]
        return jax.lax.conv_general_dilated(
            x[:, :rows, :columns], kernel, (2, 2), padding, dimension_numbers=_ORDER
        )

    def _margins(self, x: Images) -> list[tuple[int, int]]:
        gaps = (self.size_after(size) - size // 2 for size in x.shape[1:3])
        return [(gap // 2, gap - gap // 2) for gap in gaps]


class ImageEncoder(eqx.Module):
    convolutions: tuple[Convolution, ...]
    dense: Linear
    halving: Halving | None

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        architecture: Architecture,
        planar: bool,
    ) -> None:
        height, width, channels = shape
        self.halving = Halving() if architecture == "coarse" else None
        if self.halving:
            height, width = map(self.halving.size_after, (height, width))
        convolutions = []
        for index, geometry in enumerate(_LAYERS[architecture]):
            convolutions.append(
                layer := Convolution(rng, channels, *geometry, planar and not index)
            )
            height, width, channels = layer.size_after(height), layer.size_after(width), geometry[0]
        self.convolutions = tuple(convolutions)
        self.dense = Linear.new(rng, height * width * channels, _FEATURES)

    def __call__(self, x: Images) -> Float[Array, "batch features"]:
        if self.halving:
            x = self.halving(x)
        for convolution in self.convolutions:
            x = jax.nn.relu(convolution(x))
        return jax.nn.relu(self.dense(x.reshape(len(x), -1)))
