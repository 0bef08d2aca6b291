"""What on-policy actor-critics share: the network, normalisation, advantages and the optimiser."""

import abc
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos import losses, returns
from hotlap.algos.base import Gradients, Metrics, OnPolicy, Rates, Rollout, State
from hotlap.algos.optimiser import Adam
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.envs.spec import Spec
from hotlap.nets.distributions import Categorical, Gaussian, PolicyHead, draw_noise
from hotlap.nets.encoders import Network, Torso
from hotlap.nets.layers import Activation, Linear
from hotlap.nets.statistics import Moments, Normaliser


class Branch(NamedTuple):
    """The actor or the critic. A critic with no torso reads the actor's."""

    torso: Any
    head: Any


class Networks(NamedTuple):
    actor: Branch
    critic: Branch

    def policy(self, observation: Any, mask: Any) -> Categorical | Gaussian:
        return self.actor.head(self.actor.torso(observation), mask)

    def both(self, observation: Any, mask: Any) -> tuple[Categorical | Gaussian, Array]:
        features = self.actor.torso(observation)
        own = features if self.critic.torso is None else self.critic.torso(observation)
        return self.actor.head(features, mask), self.critic.head(own)[:, 0]


class Model(NamedTuple):
    networks: Networks
    normaliser: Normaliser
    returns: Moments | None

    @property
    def reward_scale(self) -> Any:
        # Unlike the usual standard deviation this is not 0 for a constant reward, so rewards
        # need no clipping, and values can be turned back into the environment's units.
        return 1.0 if self.returns is None else self.returns.root_mean_square


class Samples(NamedTuple):
    """Steps to learn from. Observations are normalised, and so are values' units."""

    observation: Any
    mask: Any
    action: Array
    log_prob: Array
    advantage: Array
    value_target: Array
    valid: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(OnPolicy):
    learning_rate: Rate = setting("linear(1e-3, 1e-4)", "Adam's step size.", positive=True)
    critic_learning_rate: Rate | None = setting(
        None, "The step size for what the critic does not share, if it differs.", positive=True
    )
    n_steps: int = setting(128, "Steps of each environment in a rollout.", minimum=1)
    gamma: float = setting(0.99, "The discount.", minimum=0, maximum=1)
    gae_lambda: float = setting(0.95, "GAE's trade of bias for variance.", minimum=0, maximum=1)
    ent_coef: Rate = setting(0.0, "The weight of the entropy bonus.", minimum=0)
    vf_coef: float = setting(0.5, "The weight of the critic's squared error.", minimum=0)
    max_grad_norm: float | None = setting(0.5, "The gradient's largest norm.", positive=True)
    normalize_advantage: bool = setting(True, "Standardise advantages in each minibatch.")
    norm_obs: bool = setting(True, "Standardise observations by running statistics.", fixed=True)
    norm_reward: bool = setting(True, "Scale rewards so that returns are near 1.", fixed=True)
    hidden: Literal["auto"] | tuple[int, ...] = setting(
        "auto", "Widths of the hidden layers: [64,64], or none after images.", minimum=1, fixed=True
    )
    activation_fn: Activation = setting("tanh", "The hidden layers' activation.", fixed=True)
    shared: Literal["auto"] | bool = setting(
        "auto", "Whether actor and critic share all but their heads: yes for images.", fixed=True
    )
    log_std_init: float = setting(
        -0.5, "The first log standard deviation of continuous actions in [-1, 1].", fixed=True
    )

    @abc.abstractmethod
    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        """The actor's loss and metrics for each sample, given its action's log-probability now."""

    @property
    def rollout_length(self) -> int:
        return self.n_steps

    @property
    def independent_part(self) -> tuple[str, ...]:
        # A variant that rewrites either function may tie the two together.
        cls = type(self)
        plain = (cls.gradients, cls.apply) == (ActorCritic.gradients, ActorCritic.apply)
        critic = "model.networks.critic", "optimiser.critic", "value_loss"
        return critic if plain and not self.shared else ()

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        if spec.actions.discrete:
            self.refuse_unused(given, "log_std_init", "on discrete actions")
        images = spec.observations.has_images
        only_images = all(field.kind == "image" for field in spec.observations.fields)
        hidden = (() if only_images else (64, 64)) if self.hidden == "auto" else self.hidden
        if not hidden:
            self.refuse_unused(given, "activation_fn", "without hidden layers")
        shared = images if self.shared == "auto" else self.shared
        return dataclasses.replace(self, hidden=hidden, shared=shared)

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        def torso() -> Torso:
            assert isinstance(self.hidden, tuple), "fit() comes first"
            return Torso(rng, spec.observations, network, self.hidden, self.activation_fn)

        first = torso()
        actor = Branch(first, PolicyHead(rng, first.size, spec.actions, self.log_std_init))
        critic = Branch(None if self.shared else torso(), Linear.new(rng, first.size, 1, gain=1.0))
        return Model(
            Networks(actor, critic),
            Normaliser.of(spec.observations, self.norm_obs),
            Moments.of_nothing() if self.norm_reward else None,
        )

    def init(self, model: Model, envs: int) -> State:
        optimiser = Networks(*map(self._adam.init, model.networks))
        return State(model, optimiser, jnp.zeros(envs, jnp.float32))

    def noise(
        self, rng: np.random.Generator, model: Model, rates: Mapping[str, float], *batch: int
    ) -> np.ndarray:
        return draw_noise(rng, model.networks.actor.head.actions, *batch)

    def act(
        self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any
    ) -> tuple[Array, Any]:
        policy = model.networks.policy(model.normaliser(observation), mask)
        return policy.mode() if noise is None else policy.sample(noise), carry

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        return model.networks.both(model.normaliser(observation), mask)[1] * model.reward_scale

    def probabilities(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        policy = model.networks.policy(model.normaliser(observation), mask)
        assert isinstance(policy, Categorical)
        return policy.probabilities(model.networks.actor.head.actions.choices)

    def prepare(self, state: State, rollout: Rollout) -> tuple[State, Samples, Metrics]:
        state = self._first_statistics(self._measure_returns(state, rollout), rollout)
        model = state.model
        observation = model.normaliser(rollout.observation)

        def judge(now: Any, mask: Any, action: Array, after: Any) -> tuple[Array, Array, Array]:
            policy, value = model.networks.both(now, mask)
            return policy.log_prob(action), value, model.networks.both(after, None)[1]

        # Acting computed none of this: one pass over the rollout costs far less than a step each.
        after = model.normaliser(rollout.next_observation)
        steps = observation, rollout.mask, rollout.action, after
        if any(field.kind == "image" for field in model.networks.actor.torso.fields):
            log_prob, value, next_value = jax.lax.map(lambda step: judge(*step), steps)
        else:
            judged = judge(*_merge(steps))
            log_prob, value, next_value = (x.reshape(rollout.reward.shape) for x in judged)

        advantage = returns.generalised_advantage(
            rollout.reward / model.reward_scale,
            value=value,
            next_value=next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )
        samples = _merge(
            Samples(
                observation, rollout.mask, rollout.action,
                log_prob, advantage, advantage + value, rollout.valid,
            )
        )  # fmt: skip
        explained = losses.explained_variance(
            value.ravel(), target=samples.value_target, valid=samples.valid
        )
        return state, samples, {"explained_variance": explained}

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        if self.normalize_advantage:
            batch = batch._replace(advantage=losses.standardise(batch.advantage, batch.valid))

        def loss(networks: Networks) -> tuple[Array, tuple[Metrics, Array]]:
            policy, value = networks.both(batch.observation, batch.mask)
            policy_loss, extra = self.policy_loss(policy.log_prob(batch.action), batch, rates)
            error, entropy = batch.value_target - value, policy.entropy()
            total = policy_loss + self.vf_coef * error**2 - rates["ent_coef"] * entropy
            each = {"policy_loss": policy_loss, "value_loss": error**2, "entropy": entropy, **extra}
            metrics = {name: losses.mean(x, batch.valid) for name, x in each.items()}
            return losses.mean(total, batch.valid), (metrics, error)

        grads, (metrics, errors) = eqx.filter_grad(loss, has_aux=True)(state.model.networks)
        return Gradients(grads, metrics, errors)

    def apply(self, state: State, grads: Networks, rates: Rates) -> State:
        def step(name: str, rate: Array) -> tuple[Branch, Any]:
            branch, moments = getattr(state.model.networks, name), getattr(state.optimiser, name)
            return self._adam.step(branch, getattr(grads, name), moments, rate)

        rate = rates["learning_rate"]
        actor, actor_optimiser = step("actor", rate)
        critic, critic_optimiser = step("critic", rates.get("critic_learning_rate", rate))
        model = state.model._replace(networks=Networks(actor, critic))
        return State(model, Networks(actor_optimiser, critic_optimiser), state.extra)

    def finish(self, state: State, rollout: Rollout) -> State:
        """Observation statistics move between rollouts only, so a rollout has one policy."""
        normaliser = state.model.normaliser.add(*_merge((rollout.observation, rollout.valid)))
        return state._replace(model=state.model._replace(normaliser=normaliser))

    @property
    def _adam(self) -> Adam:
        return Adam(epsilon=1e-5, max_grad_norm=self.max_grad_norm)

    def _measure_returns(self, state: State, rollout: Rollout) -> State:
        if state.model.returns is None:
            return state
        ended = rollout.terminated | rollout.truncated
        carried, sums = returns.discounted_sums(
            state.extra, rollout.reward, ended=ended, gamma=self.gamma
        )
        moments = state.model.returns.add(sums.ravel(), rollout.valid.ravel())
        return state._replace(model=state.model._replace(returns=moments), extra=carried)

    def _first_statistics(self, state: State, rollout: Rollout) -> State:
        """Keep the first update from seeing raw observations, which may be of any size.

        The new policy's actions hardly depended on them, so the rollout is still its own.
        """
        seen = self.finish(state, rollout).model.normaliser

        def choose(old: Moments, new: Moments) -> Moments:
            first = old.samples == 0
            mean, variance = (jnp.where(first, new[i], old[i]) for i in range(2))
            return Moments(mean, variance, old.samples)

        normaliser = jax.tree.map(
            choose, state.model.normaliser, seen, is_leaf=lambda node: isinstance(node, Moments)
        )
        return state._replace(model=state.model._replace(normaliser=normaliser))


def _merge(tree: Any) -> Any:
    """Join the axes of time and environment."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
