"""Targets and losses that several algorithms share, each near its paper's notation."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Series = Float[Array, "time env"]
Flags = Bool[Array, "time env"]


def generalised_advantage(
    reward: Series,
    *,
    value: Series,
    next_value: Series,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    gae_lambda: float,
) -> Series:
    """GAE (Schulman et al., 2016). Termination stops the bootstrap; any ending cuts the trace."""
    delta = reward + jnp.where(terminated, 0, gamma * next_value) - value
    decay = jnp.where(terminated | truncated, 0, gamma * gae_lambda).astype(delta.dtype)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def discounted_sums(
    before: Float[Array, "env"], reward: Series, ended: Flags, gamma: float
) -> tuple[Float[Array, "env"], Series]:
    """Each episode's rewards so far, the older discounted: the sums to carry on, and all sums.

    They are as large as returns are, and known without waiting for the episode's end.
    """

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = gamma * total + now[0]
        return jnp.where(now[1], 0, total), total

    return jax.lax.scan(step, before, (reward, ended))


def reward_size(reward: Float[Array, "batch"]) -> Array:
    """The unit in which a loss on actions is weighed against one on values."""
    size = jnp.abs(reward).mean()
    return jnp.where(size > 0, size, 1)
