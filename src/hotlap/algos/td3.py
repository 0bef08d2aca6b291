"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018, arXiv:1802.09477)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.off_policy import Batch
from hotlap.algos.optimiser import follow, zero_gradients
from hotlap.algos.records import Gradients, Rates, State
from hotlap.algos.twin_critics import TwinCritics
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.nets.batch_norm import training
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng


def smoothed_action(action: Array, *, normal: Array, scale: float, clip: float) -> Array:
    """TD3's target policy (Fujimoto et al., 2018, equation 14), for actions in [-1, 1]."""
    return jnp.clip(action + jnp.clip(scale * normal, -clip, clip), -1, 1)


class _Extra(NamedTuple):
    target: Networks
    since_actor: Any
    """Gradient steps of the critics since the actor's last."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(TwinCritics):
    """TD3, for bounded continuous actions. Its noises are shares of each dimension's half-range."""

    name, exploration = "td3", "action_noise"
    ranges: ClassVar = TwinCritics.ranges | {"action_noise": "log(0.03, 0.5)"}

    policy_delay: int = setting(2, "Critic updates for each actor and target update.", minimum=1)
    action_noise: Rate = setting(0.1, "The exploration noise's standard deviation.", minimum=0)
    target_policy_noise: float = setting(
        0.2,
        "The standard deviation of target policy smoothing.",
        minimum=0,
        unused={
            "with target_noise_clip=0": lambda own, _: (
                own.target_noise_clip == 0 < own.target_policy_noise
            )
        },
    )
    target_noise_clip: float = setting(
        0.5,
        "The smoothing noise is clipped to this.",
        minimum=0,
        unused={
            "with target_policy_noise=0": lambda own, _: (
                own.target_policy_noise == 0 < own.target_noise_clip
            )
        },
    )

    def init(self, model: Model, envs: int) -> State:
        moments = Networks(*map(self._adam.init, model.networks))
        return State(model, moments, _Extra(model.networks, np.int32(0)))

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        return rates["action_noise"] * super().noise(rng, model, rates, *batch)

    def act(self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        action = jnp.tanh(model.networks.actor(model.normaliser(observation)))
        return action if noise is None else jnp.clip(action + noise, -1, 1), carry

    def update_noise(self, rng: Rng, model: Model, steps: int) -> Any:
        return rng.standard_normal((steps, self.batch_size, self._dimensions(model)), np.float32)

    def gradients(self, state: State, batch: Batch, rates: Rates) -> Gradients:
        batch, target = batch.seen_by(state.model), state.extra.target
        steps, (actor, critics) = batch.transitions, state.model.networks
        next_action = smoothed_action(
            jnp.tanh(target.actor(steps.next_observation)),
            normal=batch.noise,
            scale=self.target_policy_noise,
            clip=self.target_noise_clip,
        )
        learned = self._critic_gradients(state.model, target.critic, batch, next_action)

        def loss(actor: Branch) -> Array:
            action = jnp.tanh(training(actor)(steps.observation))
            value = self._form.mean(critics[0](steps.observation, action)).mean()
            return self._with_cloning(-value, action - steps.action, batch, rates)

        actor_grads = jax.lax.cond(
            self._actors_turn(state),
            lambda: eqx.filter_grad(loss)(actor),
            lambda: zero_gradients(actor),
        )
        return learned._replace(grads=Networks(actor_grads, learned.grads))

    def apply(self, state: State, grads: Networks, rates: Rates) -> State:
        critics, critic_moments = self._step("critic", state, grads, rates)

        def move() -> tuple[Branch, Any, _Extra]:
            actor, moments = self._step("actor", state, grads, rates)
            target = follow(state.extra.target, Networks(actor, critics), self.tau)
            return actor, moments, _Extra(target, jnp.int32(0))

        def wait() -> tuple[Branch, Any, _Extra]:
            extra = state.extra._replace(since_actor=state.extra.since_actor + 1)
            return state.model.networks.actor, state.optimiser.actor, extra

        actor, actor_moments, extra = jax.lax.cond(self._actors_turn(state), move, wait)
        model = state.model._replace(networks=Networks(actor, critics))
        return State(model, Networks(actor_moments, critic_moments), extra)

    def _actors_turn(self, state: State) -> Array:
        return state.extra.since_actor + 1 >= self.policy_delay
