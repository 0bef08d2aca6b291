"""What on-policy actor-critics share: the network, normalisation, advantages and the optimiser."""

import abc
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hotlap.algos.algorithm import Gradients, Metrics, Rates, State
from hotlap.algos.on_policy import OnPolicy
from hotlap.algos.optimiser import Adam
from hotlap.algos.sequences import in_order_of_time, into_sequences
from hotlap.compute.arrays import join_axes
from hotlap.core import limits
from hotlap.core.settings import setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout
from hotlap.envs.spec import Spec
from hotlap.nets import statistics
from hotlap.nets.actor_critic import Branch, Networks, Torso, idle_settings, usual_shape
from hotlap.nets.actor_critic_model import Model, Predictions, Statistics
from hotlap.nets.cells import CELLS
from hotlap.nets.distributions import PolicyHead, draw_noise
from hotlap.nets.encoders import Encoder, Network
from hotlap.nets.images import Architecture
from hotlap.nets.layers import Activation, Layers, Linear, factorised_noise
from hotlap.nets.statistics import Moments, Normaliser

Series = Float[Array, "time env"]
Flags = Bool[Array, "time env"]


def generalised_advantage(
    reward: Series,
    *,
    value: Series,
    next_value: Series,
    terminated: Flags,
    truncated: Flags,
    gamma: float,
    gae_lambda: float,
) -> Series:
    """GAE (Schulman et al., 2016). Termination stops the bootstrap; any ending cuts the trace."""
    delta = reward + jnp.where(terminated, 0, gamma * next_value) - value
    decay = jnp.where(terminated | truncated, 0, gamma * gae_lambda).astype(delta.dtype)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def discounted_sums(
    before: Float[Array, "env"], reward: Series, *, ended: Flags, gamma: float
) -> tuple[Float[Array, "env"], Series]:
    """Each episode's rewards so far, the older discounted: the sums to carry on, and all sums.

    They are as large as returns are, and known without waiting for the episode's end.
    """

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = gamma * total + now[0]
        return jnp.where(now[1], 0, total), total

    return jax.lax.scan(step, before, (reward, ended))


class Samples(NamedTuple):
    """Observations are normalised, and so are values' units. `carry` is that before the step."""

    observation: Any
    mask: Any
    action: Array
    held_noise: Any
    log_prob: Array
    advantage: Array
    value_target: Array
    valid: Array
    goes_on: Any
    carry: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(OnPolicy):
    trained = "model.networks"

    learning_rate: Rate = setting("linear(1e-3, 1e-4)", "Adam's step size.", positive=True)
    critic_learning_rate: Rate | None = setting(
        None, "The step size for what the critic does not share, if it differs.", positive=True
    )
    n_steps: int = setting(
        128, "Steps of each environment in a rollout.", minimum=1, maximum=limits.COUNT
    )
    gamma: float = setting(0.99, "The discount.", minimum=0, maximum=1)
    gae_lambda: float = setting(0.95, "GAE's trade of bias for variance.", minimum=0, maximum=1)
    ent_coef: Rate = setting(0.0, "The weight of the entropy bonus.", minimum=0)
    vf_coef: float = setting(0.5, "The weight of the critic's squared error.", minimum=0)
    max_grad_norm: float | None = setting(0.5, "The gradient's largest norm.", positive=True)
    normalize_advantage: bool = setting(True, "Standardise advantages in each minibatch.")
    norm_obs: bool = setting(True, "Standardise observations by running statistics.", fixed=True)
    norm_images: bool = setting(
        False, "Standardise each image by its own pixels.", shapes_policy=True
    )
    norm_reward: bool = setting(True, "Scale rewards so that returns are near 1.", fixed=True)
    hidden: Literal["auto"] | tuple[int, ...] = setting(
        "auto",
        "Widths of the hidden layers: [64,64], or none after images.",
        minimum=1,
        maximum=limits.WIDTH,
        fixed=True,
    )
    cnn: Architecture = setting("nature", "The convolutions that read images.", shapes_policy=True)
    activation_fn: Activation = setting(
        "tanh", "The hidden layers' activation.", shapes_policy=True
    )
    shared: Literal["auto"] | bool = setting(
        "auto", "Whether actor and critic share all but their heads: yes for images.", fixed=True
    )
    log_std_init: float = setting(
        -0.5, "The first log standard deviation of continuous actions in [-1, 1].", fixed=True
    )
    recurrent: Literal["none", "lstm", "gru"] = setting(
        "none", "The memory, between the encoder and the hidden layers.", fixed=True
    )
    recurrent_size: int = setting(
        64, "The memory's width.", minimum=1, maximum=limits.WIDTH, fixed=True
    )
    previous_action: bool = setting(False, "Make the previous action an input.", shapes_policy=True)
    noisy: bool = setting(False, "Explore by learned noise in the policy's head.", fixed=True)

    @abc.abstractmethod
    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        """The actor's loss and metrics for each sample, given its action's log-probability now."""

    @property
    def rollout_length(self) -> int:
        return self.n_steps

    @property
    def has_memory(self) -> bool:
        return self.recurrent != "none" or self.previous_action

    @property
    def sample_length(self) -> int:
        """The consecutive steps in a sample: those that a gradient goes back through."""
        return self.rollout_length if self.has_memory else 1

    def sample_count(self, envs: int) -> int:
        return envs * -(-self.rollout_length // self.sample_length)

    def carry_size(self, model: Model) -> int:
        return model.networks.carry_size

    @property
    def independent_part(self) -> tuple[str, ...]:
        return () if self.shared else ("model.networks.critic", "optimiser.critic", "value_loss")

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        for name, why in idle_settings(spec):
            self.refuse_unused(given, name, why)
        if self.recurrent == "none":
            self.refuse_unused(given, "recurrent_size", "without recurrent=lstm or gru")
        if self.gamma == 0 or self.rollout_length == 1:
            self.refuse_unused(given, "gae_lambda", "with gamma=0 or n_steps=1")
        if self.vf_coef == 0:
            self.refuse_unused(given, "critic_learning_rate", "with vf_coef=0")
        hidden, shared = usual_shape(spec)
        hidden = hidden if self.hidden == "auto" else self.hidden
        if not hidden:
            self.refuse_unused(given, "activation_fn", "without hidden layers")
        shared = shared if self.shared == "auto" else self.shared
        return dataclasses.replace(self, hidden=hidden, shared=shared)

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        def torso() -> Torso:
            assert isinstance(self.hidden, tuple), "fit() comes first"
            encoder = Encoder(rng, spec.observations, network, self.cnn, self.norm_images)
            cell, size = None, encoder.size + self.previous_action * spec.actions.width
            if self.recurrent != "none":
                cell = CELLS[self.recurrent](rng, size, self.recurrent_size)
                size = cell.size
            return Torso(encoder, cell, Layers(rng, size, self.hidden, self.activation_fn))

        first = torso()
        size = first.hidden.size
        actor = Branch(first, PolicyHead(rng, size, spec.actions, self.log_std_init, self.noisy))
        critic = Branch(None if self.shared else torso(), Linear.new(rng, size, 1, gain=1.0))
        return Model(
            Networks(actor, critic),
            Normaliser.of(spec.observations, self.norm_obs),
            Moments.of_nothing() if self.norm_reward else None,
        )

    def init(self, model: Model, envs: int) -> State:
        optimiser = Networks(*map(self._adam.init, model.networks))
        return State(model, optimiser, local=jnp.zeros(envs, jnp.float32))

    def noise(
        self, rng: np.random.Generator, model: Model, rates: Mapping[str, float], *batch: int
    ) -> np.ndarray:
        return draw_noise(rng, model.networks.actor.head.actions, *batch)

    def held_noise(self, rng: np.random.Generator, model: Model, envs: int) -> np.ndarray | None:
        size = model.networks.actor.head.linear.noise_size
        return factorised_noise(rng, envs, size) if size else None

    def act(
        self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any
    ) -> tuple[Array, Any]:
        noise, held = noise if isinstance(noise, tuple) else (noise, None)
        outputs = model(observation, mask, carry, held)
        action = outputs.policy.mode() if noise is None else outputs.policy.sample(noise)
        return action, model.networks.next_carry(outputs, action)

    def act_and_note(
        self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any
    ) -> tuple[Array, Any, Any]:
        action, after = self.act(model, observation, mask, carry, noise)
        held = noise[1] if isinstance(noise, tuple) else None
        return action, after, model.note(observation, mask, carry, held, action)

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        return model(observation, mask, carry).value * model.reward_scale

    def probabilities(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        policy = model(observation, mask, carry).policy
        return policy.probabilities(model.networks.actor.head.actions.choices)

    def measure(self, state: State, rollout: Rollout) -> tuple[State, Statistics]:
        ended, valid = rollout.terminated | rollout.truncated, rollout.valid.ravel()
        carried, sums = discounted_sums(state.local, rollout.reward, ended=ended, gamma=self.gamma)
        return state._replace(local=carried), Statistics(
            state.model.normaliser.measure(join_axes(rollout.observation), valid),
            Moments.of(sums.ravel(), valid) if self.norm_reward else None,
        )

    def begin(self, state: State, seen: Statistics) -> State:
        return state._replace(model=state.model.before_update(seen))

    def value_targets(self, state: State, rollout: Rollout, predicted: Predictions) -> Array:
        """The lambda-return of each step."""
        return predicted.value + generalised_advantage(
            rollout.reward / state.model.reward_scale,
            value=predicted.value,
            next_value=predicted.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        )

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        predicted = state.model.predict(rollout)
        target = self.value_targets(state, rollout, predicted)
        steps = Samples(
            observation=state.model.normaliser(rollout.observation),
            mask=rollout.mask,
            action=rollout.action,
            held_noise=rollout.held_noise,
            log_prob=predicted.log_prob,
            advantage=target - predicted.value,
            value_target=target,
            valid=rollout.valid,
            goes_on=rollout.goes_on if self.has_memory else None,
            carry=predicted.carry,
        )
        samples = into_sequences(steps, self.sample_length) if self.has_memory else join_axes(steps)
        explained = statistics.explained_variance(
            predicted.value, target=target, valid=rollout.valid
        )
        return samples, {"explained_variance": explained}

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        batch, sequence = in_order_of_time(batch)
        if self.normalize_advantage:
            batch = batch._replace(advantage=statistics.standardise(batch.advantage, batch.valid))

        def loss(networks: Networks) -> tuple[Array, tuple[Metrics, Array]]:
            inputs = batch.observation, batch.mask, batch.carry, batch.held_noise
            policy, value, _ = networks(*inputs, sequence)
            policy_loss, extra = self.policy_loss(policy.log_prob(batch.action), batch, rates)
            error, entropy = batch.value_target - value, policy.entropy()
            total = policy_loss + self.vf_coef * error**2 - rates["ent_coef"] * entropy
            each = {"policy_loss": policy_loss, "value_loss": error**2, "entropy": entropy, **extra}
            metrics = {name: statistics.mean(x, batch.valid) for name, x in each.items()}
            return statistics.mean(total, batch.valid), (metrics, error)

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
        return state._replace(model=model, optimiser=Networks(actor_optimiser, critic_optimiser))

    def finish(self, state: State, seen: Statistics) -> State:
        return state._replace(model=state.model.after_update(seen))

    @property
    def _adam(self) -> Adam:
        return Adam(epsilon=1e-5, max_grad_norm=self.max_grad_norm)
