"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021, arXiv:2110.06169).

No critic is asked about an action that was not taken, so it can learn from a fixed dataset.
"""

import dataclasses
from collections.abc import Set
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.algos import losses
from hotlap.algos.off_policy import Batch, OffPolicy
from hotlap.algos.optimiser import follow
from hotlap.algos.records import Gradients, Metrics, Rates, Replay, State
from hotlap.algos.twin_critics import CLONE_LOG_STD, Critics, both
from hotlap.core.errors import UsageError
from hotlap.core.settings import redefault, setting
from hotlap.core.values import Rate
from hotlap.nets import noise
from hotlap.nets.architecture import WIDTHS
from hotlap.nets.encoders import Network
from hotlap.nets.heads import PolicyHead
from hotlap.nets.layers import Linear
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng
from hotlap.nets.statistics import ReturnSize
from hotlap.replay.layout import Transitions
from hotlap.spaces.spec import Spec

PerSample = Float[Array, "batch"]

_LARGEST_WEIGHT, _BATCHES_OF_STATISTICS = 100, 100

_OUTPUT = 0.1
"""What a critic's output of 1 is worth, in the reward scale. An advantage is a small part of a
return, and has to stand out from the jitter of Adam's steps."""


def expectile_loss(error: PerSample, expectile: Any) -> PerSample:
    """Equation 5. Above 0.5, a value that is too low costs more than one that is too high."""
    return jnp.where(error > 0, expectile, 1 - expectile) * error**2


def advantage_weights(advantage: PerSample, beta: Any) -> PerSample:
    """Equation 7, with advantages in units of their mean size, so that one beta suits any task."""
    relative = advantage / (jnp.abs(advantage).mean() + 1e-12)
    return jnp.exp(jnp.minimum(beta * relative, np.log(_LARGEST_WEIGHT, dtype=np.float32)))


class _Critics(NamedTuple):
    q: Critics
    v: Branch


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(OffPolicy):
    """IQL, for a dataset, and for going on online from what it has learned of one."""

    name = "iql"
    run_defaults: ClassVar = {**OffPolicy.run_defaults, "steps": 30_000}
    ranges: ClassVar = {
        **OffPolicy.ranges,
        "expectile": "uniform(0.6, 0.95)",
        "beta": "log(0.3, 10)",
    }
    only_online: ClassVar = {
        *("buffer_size", "learning_starts", "train_freq", "gradient_steps", "noise_repeat"),
        *("replay", "priority_alpha", "priority_beta", "her"),
    }

    learning_rate: Rate = redefault(OffPolicy, "learning_rate", "linear(1e-3, 1e-5)")
    tau: float = redefault(OffPolicy, "tau", 0.05)
    hidden: tuple[int, ...] = redefault(OffPolicy, "hidden", (128, 128))
    her: Literal["auto"] | bool = redefault(OffPolicy, "her", False)
    learning_starts: int = setting(5000, "The policy's steps before the first update.", minimum=0)
    critic_hidden: tuple[int, ...] | None = setting(
        None, "The critics' hidden layers, if they differ.", **WIDTHS
    )
    expectile: float = setting(
        0.8, "A state's value is this expectile of its actions' values.", minimum=0.5, maximum=0.99
    )
    beta: float = setting(3.0, "How strongly better actions are preferred: 0 clones.", minimum=0)

    def data(self) -> Replay:
        return super().data()._replace(masks=True, starts_at_random=False)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        spec.actions.require_limits("IQL", "let a dataset give the spaces")
        if spec.actions.picks:
            raise UsageError("IQL's critics have no form for picks. Use --imitate with --algo ppo.")
        return super().fit(spec, envs, given)

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        def critic(extra: int) -> Branch:
            torso = self._torso(spec, rng, network, critic=True, extra=extra)
            return Branch(torso, Linear.new(rng, torso.hidden.size, 1, self._gain))

        torso, width = self._torso(spec, rng, network), spec.actions.width
        actor = Branch(torso, PolicyHead(rng, torso.hidden.size, spec.actions, -0.5, noisy=False))
        networks = Networks(actor, _Critics((critic(width), critic(width)), critic(0)))
        return Model(networks, self._normaliser(spec), ReturnSize.of_nothing())

    def init(self, model: Model, envs: int) -> State:
        return State(model, self._adam.init(model.networks), model.networks.critic.q)

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        return noise.for_policy(rng, model.networks.actor.head.actions, *batch)

    def act(self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        policy = _policy(model.networks.actor, model.normaliser(observation), mask)
        return policy.mode() if noise is None else policy.sample(noise), carry

    def probabilities(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        actor = model.networks.actor
        policy = _policy(actor, model.normaliser(observation), mask)
        return policy.probabilities(actor.head.actions.choices)

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        v = model.networks.critic.v(model.normaliser(observation))
        return v[:, 0] * _OUTPUT * model.reward_scale

    def q_values(self, model: Model, observation: Any, action: Any) -> Array:
        action = self.act(model, observation, None, None, None)[0] if action is None else action
        q = both(model.networks.critic.q, model.normaliser(observation), _as_input(model, action))
        return q.min(0)[:, 0] * _OUTPUT * model.reward_scale

    def having_seen(self, model: Model, steps: Transitions) -> Model:
        """Freeze the statistics early, or going online would shift the networks' inputs."""
        is_enough = model.returns.reward.samples >= _BATCHES_OF_STATISTICS * len(steps.reward)
        is_settled, new = (
            is_enough & (model.returns.largest_reward > 0),
            super().having_seen(model, steps),
        )
        kept = jax.tree.map(lambda x, y: jnp.where(is_settled, x, y), model[1:], new[1:])
        return Model(model.networks, *kept)

    def gradients(self, state: State, batch: Batch, rates: Rates) -> Gradients:
        batch, model = batch.seen_by(state.model), state.model
        steps, form = batch.transitions, losses.Scalar(huber=self.replay == "lap")
        seen, taken = steps.observation, _as_input(model, steps.action)
        target_q = _OUTPUT * both(state.extra, seen, taken).min(0)[:, 0]
        later = _OUTPUT * model.networks.critic.v(steps.next_observation)

        def loss(networks: Networks) -> tuple[Array, tuple[Metrics, Array]]:
            actor, critics = networks
            q_loss, (q, errors) = batch.td_loss(form, _OUTPUT * both(critics.q, seen, taken), later)
            advantage = target_q - _OUTPUT * critics.v(seen)[:, 0]
            v_loss = expectile_loss(advantage, self.expectile).mean()
            weights = advantage_weights(jax.lax.stop_gradient(advantage), self.beta)
            policy = _policy(actor, seen, steps.mask)
            policy_loss = -(weights * policy.log_prob(steps.action)).sum() / weights.sum()
            metrics = {
                "policy_loss": policy_loss,
                "entropy": policy.entropy().mean(),
                "q": q.mean() * model.reward_scale,
                "td_error": jnp.abs(errors).mean() * model.reward_scale,
            }
            return (q_loss + v_loss) / _OUTPUT**2 + policy_loss, (metrics, errors)

        grads, (metrics, errors) = eqx.filter_grad(loss, has_aux=True)(model.networks)
        return Gradients(grads, metrics, jnp.abs(errors).max(0) * model.reward_scale)

    def apply(self, state: State, grads: Networks, rates: Rates) -> State:
        rate = rates["learning_rate"]
        networks, moments = self._adam.step(state.model.networks, grads, state.optimiser, rate)
        if (log_std := networks.actor.head.log_std) is not None:
            # On deterministic data it would shrink to 0, and the policy would never explore.
            least = jnp.maximum(log_std, CLONE_LOG_STD)
            networks = eqx.tree_at(lambda x: x.actor.head.log_std, networks, least)
        target = follow(state.extra, networks.critic.q, self.tau)
        return State(state.model._replace(networks=networks), moments, target)


def _policy(actor: Branch, seen: Any, mask: Any) -> Any:
    return actor.head(actor.torso(seen)[0], mask, None, None)


def _as_input(model: Model, action: Array) -> Array:
    """The critics' input: choices are one-hot, and continuous actions clipped to their limits."""
    return jnp.clip(model.networks.as_input(action), -1, 1)
