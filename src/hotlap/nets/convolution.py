"""A convolution whose gradients are quick on a CPU.

XLA's convolution is fast for only one order of axes. JAX's own gradients use another, which XLA
does not fix inside a loop, and there they take ten times as long. The gradients here are plain
convolutions of rearranged arrays.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "side side channels filters"]


def plain(x: Images, kernel: Kernel, stride: int, padding: Any, spacing: int = 1) -> Images:
    """`padding` is one number, or a pair for each of height and width."""
    padding = [(padding, padding)] * 2 if isinstance(padding, int) else padding
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        rhs_dilation=(spacing, spacing),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def for_cpu(x: Images, kernel: Kernel, stride: int, padding: int) -> Images:
    return plain(x, kernel, stride, padding)


def _forward(x: Images, kernel: Kernel, stride: int, padding: int) -> tuple[Images, Any]:
    return plain(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: int, inputs: Any, grad: Images) -> tuple[Images, Kernel]:
    x, kernel = inputs
    read = [stride * (size - 1) + len(kernel) for size in grad.shape[1:3]]
    # The kernel's gradient: swap the batch and channel axes, and use `grad` as the kernel.
    channels = _window(x, -padding, read).transpose(3, 1, 2, 0)
    of_kernel = plain(channels, grad.transpose(1, 2, 0, 3), 1, 0, spacing=stride)
    of_x = _window(_transposed(grad, kernel, stride), padding, x.shape[1:3])
    return of_x, of_kernel.transpose(1, 2, 0, 3)


for_cpu.defvjp(_forward, _backward)


def _transposed(grad: Images, kernel: Kernel, stride: int) -> Images:
    """The transposed convolution. Squares of stride x stride pixels count as one pixel each."""
    side, _, channels, filters = kernel.shape
    taps = -(-side // stride)
    kernel = jnp.pad(kernel, [(0, taps * stride - side)] * 2 + [(0, 0)] * 2)
    kernel = kernel.reshape(taps, stride, taps, stride, channels, filters)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(taps, taps, filters, -1)
    squares = plain(grad, kernel, 1, taps - 1)
    batch, rows, columns, _ = squares.shape
    pixels = squares.reshape(batch, rows, columns, stride, stride, channels).swapaxes(2, 3)
    return pixels.reshape(batch, rows * stride, columns * stride, channels)


def _window(x: Images, start: int, sizes: Any) -> Images:
    """The rows and columns from `start` on, with zeros where they are outside the image."""
    ends = [(-start, start + new - old, 0) for new, old in zip(sizes, x.shape[1:3], strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *ends, (0, 0, 0)])
