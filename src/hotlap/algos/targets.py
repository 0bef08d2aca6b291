"""What Q-values are trained towards."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def best_legal(q: Float[Array, "batch action"], legal: Bool[Array, "batch action"] | None) -> Array:
    return jnp.argmax(q if legal is None else jnp.where(legal, q, -jnp.inf), axis=-1)


def value_of(q: Float[Array, "batch action"], action: Array) -> Float[Array, "batch"]:
    return jnp.where(action[:, None] == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def double_q_target(
    reward: Float[Array, "batch"],
    discount: Float[Array, "batch"],
    *,
    choosing_q: Float[Array, "batch action"],
    target_q: Float[Array, "batch action"],
    legal: Bool[Array, "batch action"] | None,
) -> Float[Array, "batch"]:
    """One network picks the next action, and the target network values it.

    In plain Q-learning, the target network also picks (van Hasselt et al., 2016).
    """
    return reward + discount * value_of(target_q, best_legal(choosing_q, legal))


def smoothed_action(action: Array, *, normal: Array, scale: float, clip: float) -> Array:
    """TD3's target policy (Fujimoto et al., 2018, equation 14), for actions in [-1, 1]."""
    return jnp.clip(action + jnp.clip(scale * normal, -clip, clip), -1, 1)


def follow(target: Any, online: Any, tau: Any) -> Any:
    """Move a target network the share `tau` of the way. At 0 and at 1 it is exact."""

    def move(old: Array, new: Array) -> Array:
        return (1 - tau) * old + tau * new if jnp.issubdtype(old.dtype, jnp.inexact) else new

    return jax.tree.map(move, target, online)
