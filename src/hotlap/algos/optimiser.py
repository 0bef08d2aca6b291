"""How weights move: by Adam, or towards those of another network."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from hotlap.nets.layers import projected
from hotlap.nets.statistics import Moments, map_moments, trainable

_BATCHES = 99
"""That a layer's running statistics remember, which makes their momentum 0.99."""


class Adam(NamedTuple):
    """On all of a network's weights as one vector: a few large kernels, not many small ones."""

    epsilon: float = 1e-8
    max_grad_norm: float | None = None

    def init(self, network: Any) -> Any:
        weights = eqx.filter(trainable(network), eqx.is_inexact_array)
        return self._transform().init(ravel_pytree(weights)[0])

    def step(self, network: Any, grads: Any, state: Any, rate: Any) -> tuple[Any, Any]:
        """The network after one step, and the optimiser's state."""
        flat, unravel = ravel_pytree(trainable(grads))
        if self.max_grad_norm is not None:
            flat, _ = optax.clip_by_global_norm(self.max_grad_norm).update(flat, optax.EmptyState())
        direction, state = self._transform().update(flat, state)
        network = eqx.apply_updates(network, unravel(-rate * direction))
        return projected(map_moments(_running, network, grads)), state

    def _transform(self) -> Any:
        return optax.scale_by_adam(eps=self.epsilon)


def _running(node: Any, grad: Any) -> Any:
    """The "gradient" of a layer's running statistics is those of the batch."""
    return node.follow(grad, _BATCHES) if isinstance(node, Moments) else node


def follow(target: Any, online: Any, tau: Any) -> Any:
    """Move a target network the share `tau` of the way. At 0 and at 1 it is exact."""

    def move(old: Array, new: Array) -> Array:
        return (1 - tau) * old + tau * new if jnp.issubdtype(old.dtype, jnp.inexact) else new

    return jax.tree.map(move, target, online)


def zero_gradients(network: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, eqx.filter(network, eqx.is_inexact_array))
