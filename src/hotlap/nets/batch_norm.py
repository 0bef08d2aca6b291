"""Batch normalisation (Ioffe and Szegedy, 2015), as a layer that needs no state passed around.

A layer uses its running statistics, unless its network went through `training`. Then it uses the
batch's, and gives those as the "gradient" of the running ones. So they reach the optimiser's step,
averaged over learners, by the way that gradients do.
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
            return _by_the_batch(x, self.gain, self.shift, self.running)
        running = jax.lax.stop_gradient(self.running)
        return (x - running.mean) * (self.gain * _inverse(running)) + self.shift


def training(network: Any) -> Any:
    """The same network, but that it normalises each batch by that batch's own statistics."""

    def is_one(node: Any) -> bool:
        return isinstance(node, BatchNorm)

    def switched(node: Any) -> Any:
        return dataclasses.replace(node, is_training=True) if is_one(node) else node

    return jax.tree.map(switched, network, is_leaf=is_one)


def _inverse(moments: Moments) -> Array:
    return jax.lax.rsqrt(moments.variance + _EPSILON)


def _forward(x: Features, gain: Array, shift: Array, _: Moments) -> tuple[Features, Any]:
    mean = x.mean(0)
    seen = Moments(mean, jax.lax.sqrt(jax.lax.square(x - mean).mean(0)), np.float32(1))
    return (x - mean) * (gain * _inverse(seen)) + shift, (x, gain, seen)


def _backward(kept: Any, grad: Features) -> tuple[Features, Array, Array, Moments]:
    x, gain, seen = kept
    inverse = _inverse(seen)
    of_shift, of_gain = grad.sum(0), (grad * (x - seen.mean)).sum(0) * inverse
    centred = grad - of_shift / len(x) - (x - seen.mean) * (inverse * of_gain / len(x))
    return centred * (gain * inverse), of_gain, of_shift, seen


_by_the_batch = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_by_the_batch.defvjp(_forward, _backward)
