"""An episodic novelty bonus: that of E3B (Henaff et al., 2022), on fixed random features.

Only the update adds it. Actors, scores and the statistics of rewards see the task's own reward.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.algos.losses import Flags, Series, discounted_sums
from hotlap.algos.on_policy import Epochs
from hotlap.algos.records import Across, Metrics, Rates, State, Updated
from hotlap.algos.samples import Samples
from hotlap.compute.arrays import join_axes
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout
from hotlap.nets import statistics
from hotlap.nets.inputs import as_vector, float_shape
from hotlap.nets.model import Model
from hotlap.nets.statistics import Moments
from hotlap.spaces.fields import Field

_FEATURES, _RIDGE, _LARGEST_RATIO, _STEPS_REMEMBERED = 64, 0.1, 10, 100_000
_FREQUENCIES = np.geomspace(0.5, 4, _FEATURES // 2, dtype=np.float32)
"""In radians for each standard deviation. High ones tell neighbours apart, and low ones regions."""

_UNVISITED = np.eye(_FEATURES, dtype=np.float32) / math.sqrt(_RIDGE)
_AGES = np.append(2 ** np.arange(0, 16, 0.5), np.inf).astype(np.float32)

Roots = Float[Array, "env feature feature"]


def projections(fields: Sequence[Field], steps: Any) -> Float[Array, "time env field direction"]:
    """Each field of the observations, along random directions that are the same in every call."""
    shapes = [(math.prod(float_shape(field)), len(_FREQUENCIES)) for field in fields]
    keys = jax.random.split(jax.random.key(0), len(fields))
    directions = [jax.random.uniform(*pair, minval=-1) for pair in zip(keys, shapes, strict=True)]

    def project(observation: Any) -> Array:
        return jnp.stack([*map(jnp.matmul, map(as_vector, fields, observation), directions)], 1)

    return jax.lax.map(project, steps)  # A whole rollout of images would be large as floats.


def fourier_features(standard: Float[Array, "... field direction"]) -> Float[Array, "... feature"]:
    """Of length 1, and alike for observations that are near (Rahimi and Recht, 2007)."""
    angles = _FREQUENCIES * standard.sum(-2) / math.sqrt(standard.shape[-2])
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1) / math.sqrt(len(_FREQUENCIES))


def elliptical_bonus(
    roots: Roots, features: Float[Array, "time env feature"], ended: Flags
) -> tuple[Roots, Series]:
    """x' C^-1 x, where C is the ridge plus the sum of x x' over the episode's earlier steps.

    It keeps a root R, with R'R = C^-1 (Potter's update), so that rounding cannot make it negative.
    """

    def step(root: Roots, now: tuple[Array, Array]) -> tuple[Roots, Array]:
        whitened = (root * now[0][:, None]).sum(2)
        bonus = (whitened**2).sum(1)
        gain = whitened / (1 + bonus + jnp.sqrt(1 + bonus))[:, None]
        root -= gain[:, :, None] * (whitened[:, :, None] * root).sum(1, keepdims=True)
        return jnp.where(now[1][:, None, None], _UNVISITED, root), bonus

    return jax.lax.scan(step, roots, (features, ended))


def relative_to_age(bonus: Series, *, age: Series, valid: Flags) -> Series:
    """The bonus relative to the mean of steps that are about as far into their episodes.

    A mean above 0 would reward staying alive. And since every episode's first steps are novel, one
    mean for all ages would teach the critic that the start is the best place to be.
    """
    peers = valid[..., None] & (age[..., None] >= _AGES[:-1]) & (age[..., None] < _AGES[1:])
    means = jnp.where(peers, bonus[..., None], 0).sum((0, 1)) / jnp.maximum(peers.sum((0, 1)), 1)
    usual = jnp.where(peers, means, 0).sum(-1)
    return jnp.where(usual > 0, jnp.minimum(bonus / usual, _LARGEST_RATIO) - 1, 0)


class Novelty(NamedTuple):
    """Each running episode's covariance root and step count, and the projections' moments."""

    roots: Any
    ages: Any
    spread: Moments

    def see(self, model: Model, rollout: Rollout) -> tuple["Novelty", Series, Series]:
        """The new state, and each step's absolute and relative bonus for its next observation."""
        valid, ended = rollout.valid, rollout.terminated | rollout.truncated
        seen = model.normaliser.measure(join_axes(rollout.next_observation), valid.ravel())
        observations = statistics.merge(model.normaliser, seen)(rollout.next_observation)
        projected = projections(model.networks.actor.torso.encoder.fields, observations)
        spread = self.spread.follow(Moments.of(*join_axes((projected, valid))), _STEPS_REMEMBERED)
        features = jnp.where(valid[..., None], fourier_features(spread.standardise(projected)), 0)
        roots, bonus = elliptical_bonus(self.roots, features, ended)
        ages, age = discounted_sums(self.ages, valid.astype(jnp.float32), ended, gamma=1)
        return Novelty(roots, ages, spread), bonus, relative_to_age(bonus, age=age, valid=valid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoveltyBonus(Epochs):
    """With a bonus, `local` is a pair of the usual `local` and the `Novelty`."""

    exploration_bonus: Rate | None = setting(
        None,
        "The size of a bonus for observations that are new in their episode.",
        minimum=0,
        fixed_if=lambda old, new: None in (old["exploration_bonus"], new.algo.exploration_bonus),
    )

    def _first_local(self, model: Model, envs: int) -> Any:
        local = super()._first_local(model, envs)
        if self.exploration_bonus is None:
            return local
        shape = len(model.networks.actor.torso.encoder.fields), len(_FREQUENCIES)
        roots = np.broadcast_to(_UNVISITED, (envs, *_UNVISITED.shape))
        return local, Novelty(roots, np.zeros(envs, np.float32), Moments.of_nothing(shape))

    def update(self, state: State, batch: Any, noise: Any, rates: Rates, across: Across) -> Updated:
        if self.exploration_bonus is None:
            return super().update(state, batch, noise, rates, across)
        local, novelty = state.local
        novelty, bonus, relative = novelty.see(state.model, batch)
        batch = batch._replace(bonus=rates["exploration_bonus"] * relative)
        new = super().update(state._replace(local=local), batch, noise, rates, across)
        return new._replace(
            state=new.state._replace(local=(new.state.local, novelty)),
            metrics=new.metrics | {"novelty": statistics.mean(bonus, batch.valid)},
        )

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        if rollout.bonus is not None:
            reward = rollout.reward + state.model.reward_scale * rollout.bonus
            rollout = rollout._replace(reward=reward)
        return super().prepare(state, rollout)
