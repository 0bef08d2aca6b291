"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

import dataclasses
from collections.abc import Set
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.novelty import NoveltyBonus
from hotlap.algos.records import Metrics, Rates, State
from hotlap.algos.samples import Samples
from hotlap.algos.sparse_search import SparseSearch
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout
from hotlap.nets.architecture import has_grids, has_only_choices
from hotlap.nets.statistics import Values
from hotlap.spaces.spec import Spec

_FEWER_PASSES: dict[str, Any] = {"n_epochs": 4, "batch_size": 256}
"""With the usual ten epochs, the larger networks for lists and grids overfit a rollout."""

_FOR_LISTS = _FEWER_PASSES | {"n_steps": 256, "gae_lambda": 0.8}
_FOR_GRIDS = _FEWER_PASSES | {"normalize_advantage": False, "ent_coef": 0.002, "target_kl": 0.02}
_FOR_GRIDS |= {"sparse_noise_repeat": None}
"""Rewards on grids are often rare. Until one comes, normalising advantages only amplifies noise."""

_FOR_CHOICES = {"ent_coef": 0.02}
"""Without an entropy bonus, the first rewards make the policy deterministic in all states."""

_HIGHEST_WEIGHT = 5


def clipped_surrogate(log_ratio: Values, *, advantage: Values, clip_range: Array) -> Values:
    """The negative of PPO's objective (Schulman et al., 2017, equation 7)."""
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def approximate_kl(log_ratio: Values) -> Values:
    """An unbiased estimate of KL(old, new) that is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPO(NoveltyBonus, SparseSearch):
    """PPO with a clipped objective. Any setting may also be given as text."""

    name = "ppo"
    ranges: ClassVar = {
        "learning_rate": "log(1e-4, 1e-2)",
        "gamma": "choice(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)",
        "gae_lambda": "choice(0.8, 0.9, 0.95, 0.98)",
        "ent_coef": "choice(0, 0.001, 0.005, 0.02, 0.05)",
        "n_steps": "choice(32, 128, 512)",
        "n_epochs": "choice(4, 10, 20)",
    }

    clip_range: Rate = setting(
        0.2, "The probability ratio is clipped to within this of 1.", positive=True
    )
    target_kl: float | None = setting(
        None, "Stop an update early once a minibatch's KL is 1.5 times this.", positive=True
    )

    @property
    def independent_part(self) -> tuple[str, ...]:
        is_apart = not self.shared and self.target_kl is None  # The actor's KL stops the critic.
        return ("model.networks.critic", "optimiser.critic", "value_loss") if is_apart else ()

    def for_spaces(self, spec: Spec, given: Set[str]) -> Self:
        plain = _FOR_CHOICES if has_only_choices(spec) else {}
        better = _FOR_LISTS if spec.observations.lists else _FOR_GRIDS if has_grids(spec) else plain
        chosen: dict[str, Any] = {x: better[x] for x in better.keys() - given - self.changed()}
        return dataclasses.replace(self, **chosen)

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        """With a lag, clip around the present policy and weigh for the older one that acted.

        That is the decoupled objective of Hilton, Cobbe and Schulman (2022).
        """
        samples, metrics = super().prepare(state, rollout)
        if not self.lags:
            return samples, metrics
        acted = samples.arranged(rollout.notes[..., 0], self.sample_length)
        log_weight = jnp.where(samples.valid, samples.log_prob - acted, 0)
        weight = jnp.minimum(jnp.exp(log_weight), _HIGHEST_WEIGHT)
        return samples._replace(advantage=weight * samples.advantage), metrics

    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        # A sample that does not count may hold any action, whose ratio could overflow.
        log_ratio = jnp.where(batch.valid, log_prob - batch.log_prob, 0)
        clip_range = rates["clip_range"]
        loss = clipped_surrogate(log_ratio, advantage=batch.advantage, clip_range=clip_range)
        return loss, {
            "approx_kl": approximate_kl(log_ratio),
            "clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > clip_range,
        }

    def should_stop(self, metrics: Metrics) -> Array | None:
        return None if self.target_kl is None else metrics["approx_kl"] > 1.5 * self.target_kl
