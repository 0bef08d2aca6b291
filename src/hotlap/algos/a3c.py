"""The advantage actor-critic of Mnih et al. (2016, arXiv:1602.01783).

The runner makes it asynchronous. On `sync` it is A2C.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from hotlap.algos.on_policy import WITHOUT_TRACES, ActorCritic
from hotlap.algos.optimiser import follow
from hotlap.algos.records import Across, Metrics, Rates, Rollouts, State, Updated
from hotlap.algos.samples import Samples
from hotlap.core.errors import UsageError
from hotlap.core.settings import COUNT, FRACTION, setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout
from hotlap.nets import statistics
from hotlap.nets.model import Model, Predictions, Statistics
from hotlap.nets.noise import Rng


@dataclasses.dataclass(frozen=True, kw_only=True)
class A3C(ActorCritic):
    """One gradient step for each rollout. Any setting may also be given as text."""

    name, runners, workers_send = "a3c", ("sync", "hogwild", "ray"), "gradients"
    run_defaults: ClassVar = {"runner": "hogwild"}
    ranges: ClassVar = {
        "learning_rate": "log(1e-4, 1e-2)",
        "gamma": "choice(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)",
        "gae_lambda": "choice(0.8, 0.9, 0.95, 1)",
        "ent_coef": "log(1e-4, 0.05)",
        "n_steps": "choice(8, 16, 32)",
    }

    n_steps: int = setting(
        16,
        "The rollout length, for each environment.",
        **COUNT,
        unused={"with whole_episodes: see longest_episode": lambda own, _: own.whole_episodes},
    )
    gae_lambda: float = setting(
        1.0, "GAE's lambda: 1 gives n-step returns.", **FRACTION, unused=WITHOUT_TRACES
    )
    ent_coef: Rate = setting(0.01, "The entropy bonus's coefficient.", minimum=0)
    normalize_advantage: bool = setting(False, "Normalise advantages in each rollout.")
    whole_episodes: bool = setting(False, "Learn from whole episodes, not `n_steps`.", fixed=True)
    longest_episode: int = setting(
        1000,
        "With `whole_episodes`, longer episodes are split.",
        **COUNT,
        unused={"without whole_episodes": lambda own, _: not own.whole_episodes},
    )
    value_clamp: tuple[float, ...] = setting(
        (), "The critic's lowest and highest target, in the environment's reward units."
    )
    tau: float | None = setting(
        None,
        "Bootstrap from a target network, with this Polyak coefficient.",
        positive=True,
        maximum=1,
        fixed=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        clamp = self.value_clamp
        if clamp and not (len(clamp) == 2 and clamp[0] < clamp[1]):
            raise UsageError(f"value_clamp must be [LOW,HIGH], but it is {list(clamp)}.")

    @property
    def rollout_length(self) -> int:
        return self.longest_episode if self.whole_episodes else self.n_steps

    def data(self) -> Rollouts:
        return Rollouts(self.rollout_length, self.whole_episodes)

    def init(self, model: Model, envs: int) -> State:
        target = None if self.tau is None else model.networks
        return super().init(model, envs)._replace(extra=target)

    def minibatches(self, rng: Rng, envs: int) -> np.ndarray:
        return np.arange(self.sample_count(envs), dtype=np.int32)[None]

    def value_targets(self, state: State, rollout: Rollout, predicted: Predictions) -> Array:
        if self.tau is not None:
            predicted = state.model._replace(networks=state.extra).predict(
                rollout._replace(notes=None)
            )
        return super().value_targets(state, rollout, predicted)

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        samples, metrics = super().prepare(state, rollout)
        if self.value_clamp:
            low, high = (limit / state.model.reward_scale for limit in self.value_clamp)
            samples = samples._replace(value_target=jnp.clip(samples.value_target, low, high))
        return samples, metrics

    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        return -log_prob * batch.advantage, {}

    def finish(self, state: State, seen: Statistics) -> State:
        if self.tau is not None:
            state = state._replace(extra=follow(state.extra, state.model.networks, self.tau))
        return super().finish(state, seen)

    def contribute(
        self, state: State, batch: Rollout, noise: Array, rates: Rates, across: Across
    ) -> Updated:
        """A worker's half of `update`. It outputs the gradient, the statistics and their count."""
        state, seen = self.measure(state, batch)
        begun = self.begin(state, seen)
        samples, rollout_metrics = self.prepare(begun, batch)
        grads, metrics, _ = self.gradients(begun, self.minibatch(begun, samples, noise[0]), rates)
        output = ravel_pytree((grads, seen, batch.valid.sum(dtype=jnp.float32)))[0]
        return Updated(state, 0, metrics | rollout_metrics, output)

    def absorb(
        self, state: State, batch: Array, noise: Any, rates: Rates, across: Across
    ) -> Updated:
        """The shared half of `update`, on possibly newer weights. `batch` has a row per worker."""
        unravel = ravel_pytree(self.blank_contribution(state.model))[1]
        shares = batch[:, -1:] / jnp.maximum(batch[:, -1].sum(), 1)
        grads = unravel((shares * batch).sum(0))[0]
        seen = functools.reduce(statistics.merge, [unravel(row)[1] for row in batch])
        return Updated(self.finish(self.apply(self.begin(state, seen), grads, rates), seen), 1, {})

    def blank_contribution(self, model: Model) -> Any:
        grads = eqx.filter(model.networks, eqx.is_inexact_array)
        return grads, Statistics(model.normaliser, model.returns), np.float32(0)
