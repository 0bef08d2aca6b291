"""Weight updates: Adam, and Polyak averaging of a target network."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from hotlap.nets.layers import projected
from hotlap.nets.statistics import Moments, map_moments, trainable

_BATCHES = 99
"""A layer's running statistics average over this many batches: a momentum of 0.99."""


_BETAS = 0.9, 0.999


class AdamState(NamedTuple):
    count: Any
    mu: Any
    nu: Any


class Adam(NamedTuple):
    """Kingma and Ba (2015), on all of a network's weights as one vector.

    That takes a few large kernels, not many small ones. Importing Optax would add a twentieth to
    every start, and its clipping a pass over the gradient.
    """

    epsilon: float = 1e-8
    max_grad_norm: float | None = None

    def init(self, network: Any) -> AdamState:
        weights = jax.tree.leaves(eqx.filter(trainable(network), eqx.is_inexact_array))
        zeros = np.zeros(sum(x.size for x in weights), np.float32)
        return AdamState(np.int32(0), zeros, zeros)

    def step(self, network: Any, grads: Any, state: AdamState, rate: Any) -> tuple[Any, AdamState]:
        """The network after one step, and the optimiser's state."""
        flat, unravel = ravel_pytree(trainable(grads))
        if self.max_grad_norm is not None:
            flat *= jnp.minimum(self.max_grad_norm / jnp.sqrt((flat * flat).sum()), 1)
        (first, second), count = _BETAS, jnp.minimum(state.count, 2**31 - 2) + 1
        mu = (1 - first) * flat + first * state.mu
        nu = (1 - second) * flat**2 + second * state.nu
        direction = mu / (1 - first**count) / (jnp.sqrt(nu / (1 - second**count)) + self.epsilon)
        network = eqx.apply_updates(network, unravel(-rate * direction))
        return projected(map_moments(_running, network, grads)), AdamState(count, mu, nu)


def _running(node: Any, grad: Any) -> Any:
    """The "gradient" of a layer's running statistics is those of the batch."""
    return node.follow(grad, _BATCHES) if isinstance(node, Moments) else node


def follow(target: Any, online: Any, tau: Any) -> Any:
    """Polyak averaging with the coefficient `tau`. At 0 and at 1 it is exact."""

    def move(old: Array, new: Array) -> Array:
        return (1 - tau) * old + tau * new if jnp.issubdtype(old.dtype, jnp.inexact) else new

    return jax.tree.map(move, target, online)


def zero_gradients(network: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, eqx.filter(network, eqx.is_inexact_array))
