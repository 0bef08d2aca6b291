"""Adam, on all of a network's weights as one vector: a few large kernels, not many small ones."""

from typing import Any, NamedTuple

import equinox as eqx
import optax
from jax.flatten_util import ravel_pytree


class Adam(NamedTuple):
    """The rate is an argument of each step, so a schedule needs no recompiling."""

    epsilon: float = 1e-8
    max_grad_norm: float | None = None

    def init(self, network: Any) -> Any:
        return self._transform().init(ravel_pytree(eqx.filter(network, eqx.is_inexact_array))[0])

    def step(self, network: Any, grads: Any, state: Any, rate: Any) -> tuple[Any, Any]:
        """The network after one step, and the optimiser's state."""
        flat, unravel = ravel_pytree(grads)
        if self.max_grad_norm is not None:
            flat, _ = optax.clip_by_global_norm(self.max_grad_norm).update(flat, optax.EmptyState())
        direction, state = self._transform().update(flat, state)
        return eqx.apply_updates(network, unravel(-rate * direction)), state

    def _transform(self) -> Any:
        return optax.scale_by_adam(eps=self.epsilon)
