"""An actor-critic's model: networks, and the running statistics that scale what they see."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.base import Rollout
from hotlap.algos.samples import join_axes
from hotlap.envs.observations import Field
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

    def note(self, observation: Any, mask: Any, carry: Any, noise: Any, action: Array) -> Any:
        """What spares `judge` a second pass over images. XLA shares the work with `act`.

        For a small network, one pass afterwards costs less than a bit more at every step. And
        anything but an image is normalised anew before the first update.
        """
        if any(field.kind != "image" for field in self._inputs):
            return None
        outputs = self(observation, mask, carry, noise)
        columns = outputs.policy.log_prob(action), outputs.value, carry
        return jnp.column_stack([column for column in columns if column is not None])

    def judge(self, rollout: Rollout) -> Judged:
        """The rollout's `notes`, if it has them, must be this model's."""
        steps = rollout._replace(carry=None)
        if rollout.carry is None and all(field.kind != "image" for field in self._inputs):
            _, judged = self._judge_step(None, (join_axes(steps), True))
            return jax.tree.map(lambda x: x.reshape(rollout.reward.shape), judged)
        # Unless an episode is cut there, a step's next value is the next step's value.
        own = jnp.any(rollout.truncated, axis=1).at[-1].set(True)
        if rollout.notes is None:
            _, judged = jax.lax.scan(self._judge_step, rollout.carry, (steps, own))
        else:
            judged = jax.lax.map(self._read_notes, (steps, own))
        following = jnp.roll(judged.value, -1, axis=0)
        return judged._replace(next_value=jnp.where(own[:, None], judged.next_value, following))

    @property
    def _inputs(self) -> tuple[Field, ...]:
        return self.networks.actor.torso.encoder.fields

    def _judge_step(self, carry: Any, step: tuple[Rollout, Any]) -> tuple[Any, Judged]:
        now, looks_ahead = step
        outputs = self(now.observation, now.mask, carry, now.held_noise)
        after = self.networks.next_carry(outputs, now.action)
        next_value = jax.lax.cond(
            looks_ahead,
            lambda: self(now.next_observation, None, after).value,
            lambda: outputs.value,
        )
        judged = Judged(outputs.policy.log_prob(now.action), outputs.value, next_value, carry)
        return None if after is None else after * now.goes_on[:, None], judged

    def _read_notes(self, step: tuple[Rollout, Any]) -> Judged:
        now, looks_ahead = step
        log_prob, value = now.notes[:, 0], now.notes[:, 1]
        carry = now.notes[:, 2:] if self.networks.carry_size else None
        next_value = jax.lax.cond(
            looks_ahead, lambda: self._judge_step(carry, (now, True))[1].next_value, lambda: value
        )
        return Judged(log_prob, value, next_value, carry)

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
