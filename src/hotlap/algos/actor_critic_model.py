"""An actor-critic's model: networks, and the running statistics that scale what they see."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.base import Rollout
from hotlap.algos.samples import join_axes
from hotlap.nets.actor_critic import Networks, Outputs
from hotlap.nets.statistics import Moments, Normaliser, map_moments, merge


class Statistics(NamedTuple):
    """Those of some rollouts alone."""

    observations: Normaliser
    returns: Moments | None


class Judged(NamedTuple):
    """What a model makes of each step of a rollout. `carry` is that before the step."""

    log_prob: Array
    value: Array
    next_value: Array
    carry: Any


class Model(NamedTuple):
    networks: Networks
    normaliser: Normaliser
    returns: Moments | None

    @property
    def reward_scale(self) -> Any:
        # Unlike the usual standard deviation this is not 0 for a constant reward, so rewards
        # need no clipping, and values can be turned back into the environment's units.
        return 1.0 if self.returns is None else self.returns.root_mean_square

    def __call__(self, observation: Any, mask: Any, carry: Any, noise: Any = None) -> Outputs:
        return self.networks(self.normaliser(observation), mask, carry, noise)

    def judge(self, rollout: Rollout) -> Judged:
        """Acting computed none of this: one pass afterwards costs far less than a bit a step."""

        def step(carry: Any, now: Rollout, looks_ahead: Any = True) -> tuple[Any, Judged]:
            outputs = self(now.observation, now.mask, carry, now.held_noise)
            after = self.networks.next_carry(outputs, now.action)

            def ahead() -> Array:
                return self(now.next_observation, None, after).value

            next_value = jax.lax.cond(looks_ahead, ahead, lambda: outputs.value)
            judged = Judged(outputs.policy.log_prob(now.action), outputs.value, next_value, carry)
            return None if after is None else after * now.goes_on[:, None], judged

        steps = rollout._replace(carry=None)
        images = any(field.kind == "image" for field in self.networks.actor.torso.encoder.fields)
        if not images and rollout.carry is None:
            _, judged = step(None, join_axes(steps))
            return jax.tree.map(lambda x: x.reshape(rollout.reward.shape), judged)
        # Unless an episode is cut there, a step's next value is the next step's value.
        own = jnp.any(rollout.truncated, axis=1).at[-1].set(True)
        _, judged = jax.lax.scan(lambda carry, x: step(carry, *x), rollout.carry, (steps, own))
        following = jnp.roll(judged.value, -1, axis=0)
        return judged._replace(next_value=jnp.where(own[:, None], judged.next_value, following))

    def before_update(self, new: Statistics) -> "Model":
        """The first update must not see raw observations, which may be of any size.

        A new policy's actions hardly depended on them, so the rollout is still its own.
        """

        def borrow(old: Moments, seen: Moments) -> Moments:
            mean, variance = (jnp.where(old.samples == 0, seen[i], old[i]) for i in range(2))
            return Moments(mean, variance, old.samples)

        normaliser = map_moments(borrow, self.normaliser, new.observations)
        return Model(self.networks, normaliser, merge(self.returns, new.returns))

    def after_update(self, new: Statistics) -> "Model":
        """Observation statistics move between rollouts only, so a rollout has one policy."""
        return self._replace(normaliser=merge(self.normaliser, new.observations))
