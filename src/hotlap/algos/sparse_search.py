"""The learner's part in a search for sparse rewards. The actor's is in `roles/exploration.py`."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp

from hotlap.algos.on_policy import ActorCritic
from hotlap.algos.records import Gradients, Metrics, Rates, State
from hotlap.algos.samples import Samples
from hotlap.core.settings import COUNT, setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseSearch(ActorCritic):
    """An actor-critic whose policy is not updated until the first reward."""

    sparse_noise_repeat: Rate | None = setting(
        "linear(100, 1, fraction=0.5)", "`noise_repeat` while rewards are sparse.", **COUNT
    )

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        samples, metrics = super().prepare(state, rollout)
        if self._waits_for_a_reward:
            # Before any reward, advantages are only the critic's errors, and would end the search.
            has_reward = (state.model.returns.samples > 0) | rollout.reward.any()
            samples = samples._replace(advantage=jnp.where(has_reward, samples.advantage, 0))
        return samples, metrics

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        found = super().gradients(state, batch, rates)
        if not self._waits_for_a_reward or (grad := found.grads.actor.head.log_std) is None:
            return found
        # With no advantages against it, an entropy bonus would widen the noise without limit.
        grad = jnp.where(state.model.returns.samples > 0, grad, 0)
        return eqx.tree_at(lambda x: x.grads.actor.head.log_std, found, grad)

    @property
    def _waits_for_a_reward(self) -> bool:
        return self.sparse_noise_repeat is not None and self.norm_reward
