"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, arXiv:1812.05905)."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.off_policy import Batch
from hotlap.algos.optimiser import follow, zero_gradients
from hotlap.algos.records import Gradients, Rates, State
from hotlap.algos.twin_critics import CLONE_LOG_STD, Critics, TwinCritics, both
from hotlap.core.settings import COUNT, setting
from hotlap.nets.batch_norm import training
from hotlap.nets.distributions import SquashedGaussian
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng

_UNLEARNED = {"with a constant ent_coef": lambda own, _: own.ent_coef != "auto"}


class _Extra(NamedTuple):
    target: Critics
    log_temperature: Array


class _Learned(NamedTuple):
    """Something for each part that has a gradient."""

    actor: Any
    critic: Any
    log_temperature: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(TwinCritics):
    """SAC, for bounded continuous actions. Any setting may also be given as text."""

    name, _outputs_per_dimension = "sac", 2
    goal_defaults: ClassVar = TwinCritics.goal_defaults | {"ent_coef_init": 0.1}
    ranges: ClassVar = TwinCritics.ranges | {"ent_coef_init": "log(0.01, 1)"}

    ent_coef: Literal["auto"] | float = setting(
        "auto", "The entropy temperature: a constant, or learned.", minimum=0
    )
    target_entropy: Literal["auto"] | float = setting(
        "auto", "The target of a learned temperature, in nats.", unused=_UNLEARNED
    )
    entropy_per_dimension: float = setting(
        -1.0,
        "With target_entropy=auto, the target for each dimension of the action.",
        unused=_UNLEARNED
        | {"with a number for target_entropy": lambda own, _: own.target_entropy != "auto"},
    )
    ent_coef_init: float = setting(
        1.0, "Where a learned temperature starts.", positive=True, fixed=True, unused=_UNLEARNED
    )
    policy_delay: int = setting(1, "Critic updates for each actor update.", **COUNT, fixed=True)

    def init(self, model: Model, envs: int) -> State:
        log_temperature = np.log(np.float32(self.ent_coef_init))
        optimiser = _Learned(*map(self._adam.init, (*model.networks, log_temperature)))
        return State(model, optimiser, _Extra(model.networks.critic, log_temperature))

    def act(self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        policy = SquashedGaussian.of(model.networks.actor(model.normaliser(observation)))
        return policy.mode() if noise is None else policy.sample(noise)[0], carry

    def update_noise(self, rng: Rng, model: Model, steps: int) -> Any:
        # One draw for the target's action, and one for the actor's.
        return rng.standard_normal((steps, 2, self.batch_size, self._dimensions(model)), np.float32)

    def gradients(self, state: State, batch: Batch, rates: Rates) -> Gradients:
        batch = batch.seen_by(state.model)
        steps, (actor, critics) = batch.transitions, state.model.networks
        learned_temperature = jnp.exp(state.extra.log_temperature)
        temperature = learned_temperature if self.ent_coef == "auto" else self.ent_coef

        def loss(actor: Branch) -> tuple[Array, Array]:
            policy = SquashedGaussian.of(training(actor)(steps.observation))
            action, log_prob = policy.sample(batch.noise[1])
            q = self._form.mean(both(critics, steps.observation, action)).min(0)
            gaps = jnp.concatenate(
                [policy.mode() - steps.action, policy.log_std - CLONE_LOG_STD], -1
            )
            value = q - temperature * log_prob
            return self._with_cloning(-value.mean(), gaps, batch, rates), -log_prob.mean()

        next_policy = SquashedGaussian.of(actor(steps.next_observation))
        next_action, next_log_prob = next_policy.sample(batch.noise[0])
        bonus = -temperature * next_log_prob[:, None]
        critic_grads, metrics, errors = self._critic_gradients(
            state.model, state.extra.target, batch, next_action, bonus
        )
        actor_grads, entropy = self._on_actors_turn(
            state,
            lambda: eqx.filter_grad(loss, has_aux=True)(actor),
            (zero_gradients(actor), -next_log_prob.mean()),
        )
        wanted = self.target_entropy
        if wanted == "auto":
            wanted = self.entropy_per_dimension * self._dimensions(state.model)
        metrics |= {"entropy": entropy, "ent_coef": jnp.float32(temperature)}
        return Gradients(_Learned(actor_grads, critic_grads, entropy - wanted), metrics, errors)

    def apply(self, state: State, grads: _Learned, rates: Rates) -> State:
        critics, critic_moments = self._step("critic", state, grads, rates)
        actor, actor_moments = self._on_actors_turn(
            state,
            lambda: self._step("actor", state, grads, rates),
            (state.model.networks.actor, state.optimiser.actor),
        )
        log_temperature, moments = state.extra.log_temperature, state.optimiser.log_temperature
        if self.ent_coef == "auto":
            log_temperature, moments = self._adam.step(
                log_temperature, grads.log_temperature, moments, rates["learning_rate"]
            )
        return State(
            state.model._replace(networks=Networks(actor, critics)),
            _Learned(actor_moments, critic_moments, moments),
            _Extra(follow(state.extra.target, critics, self.tau), log_temperature),
        )

    def _on_actors_turn(self, state: State, work: Callable[[], Any], otherwise: Any) -> Any:
        if self.policy_delay == 1:
            return work()
        actor, critic, _ = (moments.count + 1 for moments in state.optimiser)
        return jax.lax.cond(critic >= self.policy_delay * actor, work, lambda: otherwise)
