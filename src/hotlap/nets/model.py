"""A model: its networks, and the running statistics that normalise observations and rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.compute.arrays import join_axes
from hotlap.envs.base import Rollout
from hotlap.nets.networks import Networks, Outputs
from hotlap.nets.statistics import Moments, Normaliser, map_moments, merge

_MIN_CHUNK = 32


class Statistics(NamedTuple):
    """The moments of some rollouts, before they are merged into the running statistics."""

    observations: Normaliser
    returns: Moments | None


class Predictions(NamedTuple):
    """A model's outputs at each step of a rollout. `carry` is the one before the step."""

    log_prob: Array
    value: Array
    next_value: Array
    carry: Any


class Model(NamedTuple):
    networks: Networks
    normaliser: Normaliser
    returns: Any = None
    """What scales rewards: the `Moments` of returns, or with replay their `ReturnSize`."""

    @property
    def reward_scale(self) -> Any:
        # Unlike the usual standard deviation this is not 0 for a constant reward, so rewards
        # need no clipping, and values can be turned back into the environment's units.
        return 1.0 if self.returns is None else self.returns.root_mean_square

    def __call__(self, observation: Any, mask: Any, carry: Any, noise: Any = None) -> Outputs:
        inputs = self.normaliser.foreground(self.normaliser(observation))
        return self.networks(inputs, mask, carry, noise)

    def note(self, observation: Any, mask: Any, carry: Any, noise: Any, *, action: Array) -> Any:
        """The log-probability, value and carry while acting, so that the update need not run a CNN.

        None unless every field is an image. For a small network, one pass after the rollout is
        cheaper, and other fields are normalised again before the first update.
        """
        if not all(self._convolves):
            return None
        outputs = self(observation, mask, carry, noise)
        columns = outputs.policy.log_prob(action), outputs.value, carry
        return jnp.column_stack([column for column in columns if column is not None])

    def predict(self, rollout: Rollout) -> Predictions:
        """The rollout's `notes`, if it has them, must be this model's."""
        if rollout.carry is None and not any(self._convolves):
            return self._predict_at_once(rollout)
        steps = rollout._replace(carry=None)
        # Unless an episode is cut there, a step's next value is the next step's value.
        looks_ahead = jnp.append(rollout.truncated[:-1].any(axis=1), True)
        if rollout.notes is None:
            _, predicted = jax.lax.scan(self._predict_step, rollout.carry, (steps, looks_ahead))
        else:
            predicted = jax.lax.map(self._read_notes, (steps, looks_ahead))
        following = jnp.roll(predicted.value, -1, axis=0)
        return predicted._replace(
            next_value=jnp.where(looks_ahead[:, None], predicted.next_value, following)
        )

    @property
    def _convolves(self) -> list[bool]:
        return self.networks.actor.torso.encoder.convolves

    def _predict_at_once(self, rollout: Rollout) -> Predictions:
        """All steps in one batch.

        A step's next value is usually the next step's value. The few other next observations are
        evaluated in chunks of a fixed size.
        """
        shape, count, steps = rollout.reward.shape, rollout.reward.size, join_axes(rollout)
        outputs = self(steps.observation, steps.mask, None, steps.held_noise)
        cut = (rollout.truncated | ~jnp.roll(rollout.valid, -1, 0)).at[-1].set(True)
        cut, chunk = (cut & ~rollout.terminated).ravel(), min(max(shape[1], _MIN_CHUNK), count)
        places = jnp.where(cut, cut.cumsum() - 1, count + chunk)
        order = jnp.full(count + chunk, count).at[places].set(jnp.arange(count), mode="drop")

        def look_ahead(number: Array, next_value: Array) -> Array:
            rows = jax.lax.dynamic_slice_in_dim(order, number * chunk, chunk)
            ends = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), steps)
            value = self(ends.next_observation, ends.next_mask, None, ends.held_noise).value
            return next_value.at[rows].set(value, mode="drop")

        following = jnp.roll(outputs.value, -shape[1])
        next_value = jax.lax.fori_loop(0, -(-cut.sum() // chunk), look_ahead, following)
        columns = outputs.policy.log_prob(steps.action), outputs.value, next_value
        return Predictions._make([*(x.reshape(shape) for x in columns), None])

    def _predict_step(self, carry: Any, step: tuple[Rollout, Any]) -> tuple[Any, Predictions]:
        now, looks_ahead = step
        outputs = self(now.observation, now.mask, carry, now.held_noise)
        after = self.networks.next_carry(outputs, now.action)
        next_value = jax.lax.cond(
            looks_ahead,
            lambda: self(now.next_observation, now.next_mask, after).value,
            lambda: outputs.value,
        )
        predicted = Predictions(
            outputs.policy.log_prob(now.action), outputs.value, next_value, carry
        )
        return None if after is None else after * now.goes_on[:, None], predicted

    def _read_notes(self, step: tuple[Rollout, Any]) -> Predictions:
        now, looks_ahead = step
        log_prob, value = now.notes[:, 0], now.notes[:, 1]
        carry = now.notes[:, 2:] if self.networks.carry_size else None
        next_value = jax.lax.cond(
            looks_ahead, lambda: self._predict_step(carry, (now, True))[1].next_value, lambda: value
        )
        return Predictions(log_prob, value, next_value, carry)

    def before_update(self, new: Statistics) -> "Model":
        """Update the reward scale. If there are no observation statistics yet, use the rollout's.

        The first update must not see raw observations, which may be of any size. An untrained
        policy's actions hardly depend on them, so the rollout is still on-policy.
        """

        def initialised(old: Moments, seen: Moments) -> Moments:
            mean, deviation = (jnp.where(old.samples == 0, seen[i], old[i]) for i in range(2))
            return Moments(mean, deviation, old.samples)

        normaliser = map_moments(initialised, self.normaliser, new.observations)
        return Model(self.networks, normaliser, merge(self.returns, new.returns))

    def having_seen(self, observation: Any, reward: Array, discount: Array) -> "Model":
        """Update the running statistics with a batch from the replay buffer."""
        seen = self.normaliser.measure(observation, jnp.ones(len(reward), bool))
        returns = self.returns and self.returns.having_seen(reward, discount)
        return Model(self.networks, merge(self.normaliser, seen), returns)

    def after_update(self, new: Statistics) -> "Model":
        """Observation statistics move between rollouts only, so a rollout has one policy."""
        return self._replace(normaliser=merge(self.normaliser, new.observations))


class CachingModel(Model):
    """Caches its outputs during a trace, so that the networks run once on the same arrays."""

    def __call__(self, observation: Any, mask: Any, carry: Any, noise: Any = None) -> Outputs:
        inputs = observation, mask, carry, noise
        if (key := tuple(map(id, inputs))) not in vars(self).setdefault("seen", {}):
            vars(self)["seen"][key] = inputs, super().__call__(*inputs)
        return vars(self)["seen"][key][1]
