"""Batch normalisation (Ioffe and Szegedy, 2015), as a layer that needs no state passed around.

A layer uses its running statistics, unless its network went through `training`. Then it uses the
batch's statistics, and returns them as the "gradient" of the running ones. So they reach the
optimiser as gradients do, averaged over learners.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.statistics import Moments

Features = Float[Array, "batch features"]

_EPSILON = 1e-3


class BatchNorm(eqx.Module):
    gain: Any
    shift: Any
    running: Moments
    is_training: bool = eqx.field(static=True, default=False)

    @classmethod
    def new(cls, size: int) -> "BatchNorm":
        ones = np.ones(size, np.float32)
        return cls(ones, 0 * ones, Moments.of_nothing((size,)))

    def __call__(self, x: Features) -> Features:
        if self.is_training:
            return _with_batch_statistics(x, self.gain, self.shift, self.running)
        running = jax.lax.stop_gradient(self.running)
        return (x - running.mean) * (self.gain * _inverse_deviation(running)) + self.shift


def training(network: Any) -> Any:
    """The network in training mode, which normalises each batch by its own statistics."""

    def is_batch_norm(node: Any) -> bool:
        return isinstance(node, BatchNorm)

    def switched(node: Any) -> Any:
        return dataclasses.replace(node, is_training=True) if is_batch_norm(node) else node

    return jax.tree.map(switched, network, is_leaf=is_batch_norm)


def _inverse_deviation(moments: Moments) -> Array:
    return jax.lax.rsqrt(moments.variance + _EPSILON)


def _forward(x: Features, gain: Array, shift: Array, _: Moments) -> tuple[Features, Any]:
    mean = x.mean(0)
    seen = Moments(mean, jax.lax.sqrt(jax.lax.square(x - mean).mean(0)), np.float32(1))
    return (x - mean) * (gain * _inverse_deviation(seen)) + shift, (x, gain, seen)


def _backward(kept: Any, grad: Features) -> tuple[Features, Array, Array, Moments]:
    x, gain, seen = kept
    inverse = _inverse_deviation(seen)
    of_shift, of_gain = grad.sum(0), (grad * (x - seen.mean)).sum(0) * inverse
    centred = grad - of_shift / len(x) - (x - seen.mean) * (inverse * of_gain / len(x))
    return centred * (gain * inverse), of_gain, of_shift, seen


_with_batch_statistics = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_with_batch_statistics.defvjp(_forward, _backward)
