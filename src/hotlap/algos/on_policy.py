"""The algorithms that learn from rollouts: their update, their targets, and the actor-critic."""

import abc
import dataclasses
import math
from collections.abc import Set
from typing import Any, Literal, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array

from hotlap.algos import descent, losses, samples
from hotlap.algos.algorithm import Algorithm
from hotlap.algos.optimiser import Adam
from hotlap.algos.records import Across, Gradients, Metrics, Rates, Rollouts, State, Updated
from hotlap.algos.samples import Samples
from hotlap.compute.arrays import join_axes
from hotlap.core.settings import COUNT, FRACTION, IMITATION, setting
from hotlap.core.values import Rate
from hotlap.envs.base import Rollout
from hotlap.nets import architecture, noise, statistics
from hotlap.nets.encoders import Network
from hotlap.nets.model import CachingModel, Model, Predictions, Statistics
from hotlap.nets.networks import Networks
from hotlap.nets.noise import Rng
from hotlap.nets.statistics import Moments
from hotlap.spaces.spec import Spec

WITHOUT_TRACES = {
    "with gamma=0 or n_steps=1": lambda own, _: own.gamma == 0 or own.rollout_length == 1
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicy(Algorithm):
    """Learns from each rollout once: `measure`, `begin`, `prepare`, gradient steps, `finish`."""

    def data(self) -> Rollouts:
        return Rollouts(self.rollout_length, whole_episodes=False)

    def update_noise(self, rng: Rng, model: Any, size: int) -> Any:
        return self.minibatches(rng, size)

    def update(self, state: State, batch: Any, noise: Any, rates: Rates, across: Across) -> Updated:
        state, seen = self.measure(state, batch)
        state = self.begin(state, seen := across.pool(seen))
        prepared, of_rollout = self.prepare(state, batch)
        state, steps, metrics, _ = descent.descend(self, state, prepared, noise, rates, across)
        return Updated(self.finish(state, seen), steps, metrics | of_rollout)

    @property
    @abc.abstractmethod
    def rollout_length(self) -> int: ...

    @abc.abstractmethod
    def minibatches(self, rng: Rng, envs: int) -> Any:
        """For each gradient step, a row of indices into the samples. -1 pads a short row."""

    def measure(self, state: State, rollout: Rollout) -> tuple[State, Any]:
        """The state with its `local` advanced, and a pytree of the rollout's own `Moments`."""
        return state, None

    def begin(self, state: State, statistics: Any) -> State:
        """Take in the statistics, of this rollout or of several workers', before the update."""
        return state

    @abc.abstractmethod
    def prepare(self, state: State, rollout: Rollout) -> tuple[Any, Metrics]:
        """The samples: a NamedTuple of arrays, in which `valid` says which of them count."""

    def minibatch(self, state: State, prepared: Any, indices: Array) -> Any:
        return samples.minibatch(prepared, indices)

    def should_stop(self, metrics: Metrics) -> Array | None:
        """Whether to drop this gradient step and the rollout's others. None means never."""

    def finish(self, state: State, statistics: Any) -> State:
        return state


@dataclasses.dataclass(frozen=True, kw_only=True)
class LambdaReturns(architecture.RolloutArchitecture, OnPolicy):
    """A model with running statistics, perhaps recurrent, whose values learn lambda-returns."""

    n_steps: int = setting(128, "The rollout length, for each environment.", **COUNT)
    gamma: float = setting(0.99, "The discount factor.", **FRACTION)
    norm_reward: bool = setting(
        True, "Normalise rewards so that returns are near 1.", shapes_policy=True
    )
    sparse_rewards: bool = setting(
        True,
        "`norm_reward` ignores the steps before an episode's first reward.",
        unused={"with norm_reward=false": lambda own, _: not own.norm_reward},
    )
    imitation: Rate | None = setting(None, **IMITATION)

    @property
    @abc.abstractmethod
    def _trace_decay(self) -> float:
        """Lambda: 0 for one-step targets, and 1 for the rewards of the rest of the rollout."""

    @abc.abstractmethod
    def _networks(self, spec: Spec, rng: np.random.Generator, network: Any) -> Networks: ...

    @property
    def rollout_length(self) -> int:
        return self.n_steps

    @property
    def sample_length(self) -> int:
        """The consecutive steps in a sample, which is the length of backpropagation in time."""
        return self.rollout_length if self.has_memory else 1

    def sample_count(self, envs: int) -> int:
        return envs * math.ceil(self.rollout_length / self.sample_length)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        return super().fit(spec, envs, given)._settled(spec, given)

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        normaliser = self._normaliser(spec, self.subtract_background)
        returns = Moments.of_nothing() if self.norm_reward else None
        return Model(self._networks(spec, rng, network), normaliser, returns)

    def _first_local(self, model: Model, envs: int) -> Any:
        return np.zeros(envs, np.float32)

    def carry_size(self, model: Model) -> int:
        return model.networks.carry_size

    def act(self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        noise, held = noise if isinstance(noise, tuple) else (noise, None)
        outputs = model(observation, mask, carry, held)
        action = outputs.policy.mode() if noise is None else outputs.policy.sample(noise)
        return action, model.networks.next_carry(outputs, action)

    def act_and_note(self, model: Any, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        action, after = self.act(model := CachingModel(*model), observation, mask, carry, noise)
        held = noise[1] if isinstance(noise, tuple) else None
        return action, after, self._note(model, (observation, mask, carry, held), action)

    def _note(self, model: Model, inputs: tuple[Any, ...], action: Array) -> Any:
        return model.note(*inputs, action=action)

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        return model(observation, mask, carry).value * model.reward_scale

    def probabilities(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        policy = model(observation, mask, carry).policy
        return policy.probabilities(model.networks.actor.head.actions.choices)

    def measure(self, state: State, rollout: Rollout) -> tuple[State, Statistics]:
        ended, valid = rollout.terminated | rollout.truncated, rollout.valid.ravel()
        local, sums = losses.discounted_sums(state.local, rollout.reward, ended, self.gamma)
        # A rare reward would otherwise be scaled into the hundreds, and swamp a shared torso.
        counted = valid & (sums.ravel() != 0) if self.sparse_rewards else valid
        return state._replace(local=local), Statistics(
            state.model.normaliser.measure(join_axes(rollout.observation), valid),
            Moments.of(sums.ravel(), counted) if self.norm_reward else None,
        )

    def begin(self, state: State, seen: Statistics) -> State:
        return state._replace(model=state.model.before_update(seen))

    def value_targets(self, state: State, rollout: Rollout, predicted: Predictions) -> Array:
        """The lambda-return of each step."""
        return predicted.value + losses.generalised_advantage(
            rollout.reward / state.model.reward_scale,
            value=predicted.value,
            next_value=predicted.next_value,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            gamma=self.gamma,
            gae_lambda=self._trace_decay,
        )

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        predicted = state.model.predict(rollout)
        target = self.value_targets(state, rollout, predicted)
        rollout = rollout._replace(observation=state.model.normaliser(rollout.observation))
        fit = statistics.explained_variance(predicted.value, target=target, valid=rollout.valid)
        prepared = Samples.of(rollout, predicted, target, self.sample_length)
        return prepared, {"explained_variance": fit}

    def minibatch(self, state: State, prepared: Samples, indices: Array) -> Samples:
        batch = samples.minibatch(prepared, indices)
        return batch._replace(observation=state.model.normaliser.foreground(batch.observation))

    def finish(self, state: State, seen: Statistics) -> State:
        return state._replace(model=state.model.after_update(seen))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Epochs(LambdaReturns):
    """Several passes over a rollout, in shuffled minibatches."""

    runners = "sync", "ray"

    batch_size: int = setting(128, "The minibatch size.", minimum=1)
    n_epochs: int = setting(10, "Epochs over each rollout.", **COUNT)
    sequence_length: Literal["auto"] | int = setting(
        "auto",
        "Steps of truncated backpropagation through time: up to 32.",
        minimum=1,
        unused={"without a memory": lambda own, _: not own.has_memory},
    )
    policy_lag: int = setting(
        0, "With 1, learn from a rollout while the next is collected.", **FRACTION, fixed=True
    )

    @property
    def lags(self) -> bool:
        return self.policy_lag > 0

    @property
    def sample_length(self) -> int:
        length = self.sequence_length if self.has_memory else 1
        return samples.even_length(self.n_steps, self.batch_size) if length == "auto" else length

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        samples.require_fit(self, envs, "batch_size" in given)
        size = min(self.batch_size, envs * self.n_steps)
        return dataclasses.replace(super().fit(spec, envs, given), batch_size=size)

    def minibatches(self, rng: Rng, envs: int) -> Any:
        size = math.ceil(self.batch_size / self.sample_length)
        return samples.shuffled(rng, self.sample_count(envs), size, self.n_epochs)

    def _note(self, model: Model, inputs: tuple[Any, ...], action: Array) -> Any:
        """With a lag, keep only the log-probability, which newer weights cannot recompute."""
        if self.lags:
            return model(*inputs).policy.log_prob(action)[:, None]
        return super()._note(model, inputs, action)

    def prepare(self, state: State, rollout: Rollout) -> tuple[Samples, Metrics]:
        return super().prepare(state, rollout._replace(notes=None) if self.lags else rollout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(architecture.ActorAndCritic, LambdaReturns):
    learning_rate: Rate = setting("linear(1e-3, 1e-4)", "The learning rate of Adam.", positive=True)
    critic_learning_rate: Rate | None = setting(
        None,
        "The learning rate of the critic's own layers, if it differs.",
        positive=True,
        unused={"with vf_coef=0": lambda own, _: own.vf_coef == 0},
    )
    gae_lambda: float = setting(
        0.95, "GAE's lambda: 1 gives n-step returns.", **FRACTION, unused=WITHOUT_TRACES
    )
    ent_coef: Rate = setting(0.0, "The entropy coefficient. Discrete PPO uses 0.02.", minimum=0)
    vf_coef: float = setting(0.5, "The value loss's coefficient.", minimum=0)
    max_grad_norm: float | None = setting(0.5, "Clip gradients to this norm.", positive=True)
    normalize_advantage: bool = setting(True, "Normalise advantages in each minibatch.")

    @abc.abstractmethod
    def policy_loss(self, log_prob: Array, batch: Samples, rates: Rates) -> tuple[Array, Metrics]:
        """The actor's loss and metrics for each sample, given its action's log-probability now."""

    @property
    def _trace_decay(self) -> float:
        return self.gae_lambda

    def init(self, model: Model, envs: int) -> State:
        optimiser = Networks(*map(self._adam.init, model.networks))
        return State(model, optimiser, local=self._first_local(model, envs))

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        return noise.for_policy(rng, model.networks.actor.head.actions, *batch)

    def held_noise(self, rng: Rng, model: Model, envs: int) -> Any:
        size = model.networks.actor.head.linear.noise_size
        return noise.factorised(rng, envs, size) if size else None

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        batch, sequence = samples.in_order_of_time(batch)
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
        rate, networks = rates["learning_rate"], state.model.networks
        # After cloning, the actor's rate is lower until the critic has trained on-policy.
        each = rate * (1 - rates.get("imitation", 0)), rates.get("critic_learning_rate", rate)
        moved, moments = zip(
            *map(self._adam.step, networks, grads, state.optimiser, each), strict=True
        )
        model = state.model._replace(networks=Networks(*moved))
        return state._replace(model=model, optimiser=Networks(*moments))

    @property
    def _adam(self) -> Adam:
        return Adam(epsilon=1e-5, max_grad_norm=self.max_grad_norm)
