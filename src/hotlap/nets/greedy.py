"""The policy of a Q-learner: the best legal action, or now and then a random one."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hotlap.envs.actions import Actions
from hotlap.nets.layers import Linear

_OVERWHELMING, _NOTHING = np.float32(1e30), np.float32(0)


def value_of(q: Float[Array, "batch action"], action: Array) -> Float[Array, "batch"]:
    return jnp.where(action == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def random_bonus(rng: np.random.Generator, epsilon: Any, choices: int, *batch: int) -> np.ndarray:
    """For `Greedy.sample`. With the chance `epsilon`, a row drowns the values; else it is 0."""
    draws = rng.random((*batch, 1 + choices), np.float32)
    return np.where(draws[..., :1] < epsilon, draws[..., 1:] * _OVERWHELMING, _NOTHING)


class Greedy(NamedTuple):
    q: Float[Array, "batch action"]
    legal: Bool[Array, "batch action"] | None

    def mode(self) -> Int[Array, "batch 1"]:
        q = self.q if self.legal is None else jnp.where(self.legal, self.q, -jnp.inf)
        return jnp.argmax(q, axis=-1)[:, None].astype(jnp.int32)

    def sample(self, bonus: Array) -> Int[Array, "batch 1"]:
        return Greedy(self.q + bonus, self.legal).mode()

    def best_value(self) -> Float[Array, "batch"]:
        """It is finite even where nothing is legal, as after an episode's end."""
        return value_of(self.q, self.mode())

    def probabilities(self, choices: tuple[int, ...] = ()) -> Float[Array, "batch action"]:
        return jax.nn.one_hot(self.mode()[:, 0], self.q.shape[-1])

    def log_prob(self, action: Int[Array, "batch 1"]) -> Float[Array, "batch"]:
        return jnp.log(value_of(self.probabilities(), action))


class QHead(eqx.Module):
    """From features to the value of each action."""

    linear: Linear
    actions: Actions = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, inputs: int, actions: Actions) -> None:
        self.linear, self.actions = Linear.new(rng, inputs, actions.width, gain=0.1), actions

    def __call__(self, features: Array, legal: Array | None, noise: None) -> Greedy:
        return Greedy(self.linear(features), legal)
