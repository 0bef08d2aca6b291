"""Starting from demonstrations: the defaults that suit it, and each algorithm while it clones.

Cloning is an algorithm's own update, on demonstrations, while the rate `imitation` is 1. So the
critic and the running statistics learn from them too.
"""

import dataclasses
import functools
from collections.abc import Set
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.on_policy import ActorCritic, LambdaReturns
from hotlap.algos.pqn import PQN
from hotlap.algos.records import Across, Gradients, Metrics, Rates, State, Updated
from hotlap.algos.samples import Samples
from hotlap.algos.twin_critics import CLONE_LOG_STD
from hotlap.core.errors import UsageError

A = TypeVar("A", bound=Algorithm)

WITH_DEMONSTRATIONS: dict[str, Any] = {
    "imitation": "linear(1, 0, fraction=0.2)",
    "learning_starts": 0,
    "sparse_noise_repeat": None,
    "log_std_init": CLONE_LOG_STD,
    "epsilon": "linear(0.2, 0.05, fraction=0.2)",
}

_WHILE_CLONING: dict[str, Any] = {
    "n_epochs": 2,
    "target_kl": None,
    "policy_lag": 0,
    "exploration_bonus": None,
    "whole_episodes": False,
    "gradient_steps": 10,
    "replay": "uniform",
}

_ENTROPY_OF_A_CLONE = 0.25
"""This entropy bonus leaves each undemonstrated action a few per cent, so that it is tried."""


def for_imitation(algo: A, given: Set[str]) -> A:
    """With the defaults that suit a start from demonstrations."""
    if "imitation" not in (own := algo.as_dict()):
        raise UsageError(
            f"{type(algo).__name__} cannot learn from demonstrations. Leave out --imitate, or "
            "make it a variant of one of Hotlap's algorithms."
        )
    free = own.keys() - given - {"imitation"} | (
        {"imitation"} if own["imitation"] is None else set()
    )
    return dataclasses.replace(algo, **{k: v for k, v in WITH_DEMONSTRATIONS.items() if k in free})


def while_cloning(algo: Algorithm) -> Algorithm:
    own = algo.as_dict()
    return _cloner(type(algo))(**{k: _WHILE_CLONING.get(k, value) for k, value in own.items()})


class _FromRollouts(LambdaReturns):
    def update(self, state: State, batch: Any, noise: Any, rates: Rates, across: Across) -> Updated:
        """It outputs the carry at the last step, from which the next rollout goes on."""
        updated = super().update(state, batch, noise, rates, across)
        if not self.has_memory:
            return updated
        return updated._replace(output=updated.state.model.predict(batch).carry[-1])


class _ByLikelihood(_FromRollouts, ActorCritic):
    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        return -log_prob, {}

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        found = super().gradients(state, batch, {**rates, "ent_coef": _ENTROPY_OF_A_CLONE})
        if found.grads.actor.head.log_std is None:
            return found
        # The standard deviation would shrink to 0 on a deterministic teacher.
        return eqx.tree_at(lambda x: x.grads.actor.head.log_std, found, replace_fn=jnp.zeros_like)

    def apply(self, state: State, grads: Any, rates: Rates) -> State:
        return super().apply(state, grads, {**rates, "imitation": 0})


class _ByMargin(_FromRollouts, PQN):
    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        """Treat every demonstrated action as greedy, so that the margin loss applies to it."""
        as_greedy = batch._replace(log_prob=jnp.zeros_like(batch.log_prob))
        return super().gradients(state, as_greedy, rates)


@functools.lru_cache(16)
def _cloner(cls: Any) -> Any:
    """The class that clones. Off-policy algorithms already have a loss for demonstrations."""
    for base, cloning in (ActorCritic, _ByLikelihood), (PQN, _ByMargin):
        if issubclass(cls, base):
            return type(cls.__name__, (cloning, cls), {})
    return cls
