"""The parallelised Q-network (Gallici et al., 2025, arXiv:2407.04811).

Layer normalisation keeps Q-learning stable with no replay and no target network. The target is
Peng's Q(lambda): a lambda-return in which a state's value is that of its best legal action.
"""

import dataclasses
import math
from collections.abc import Set
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array

from hotlap.algos.novelty import NoveltyBonus
from hotlap.algos.on_policy import WITHOUT_TRACES, Epochs
from hotlap.algos.optimiser import Adam
from hotlap.algos.records import Gradients, Metrics, Rates, Rollouts, State
from hotlap.algos.samples import Samples, in_order_of_time
from hotlap.core.settings import FRACTION, redefault, setting
from hotlap.core.values import Rate
from hotlap.nets import greedy, noise, statistics
from hotlap.nets.encoders import Network
from hotlap.nets.heads import QHead
from hotlap.nets.layers import Activation
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng
from hotlap.spaces.spec import Spec

_MARGIN = 0.1
"""The margin by which a demonstrated action's Q-value leads. It is also that loss's weight."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PQN(NoveltyBonus):
    """Q-learning from rollouts, for discrete actions. Any setting may also be given as text."""

    name = "pqn"
    run_defaults: ClassVar = {"envs": 16}
    ranges: ClassVar = {
        "learning_rate": "log(1e-4, 1e-2)",
        "gamma": "choice(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)",
        "q_lambda": "choice(0.5, 0.7, 0.8, 0.9, 0.95)",
        "n_steps": "choice(8, 32, 128)",
        "n_epochs": "choice(2, 4, 8)",
    }

    learning_rate: Rate = setting("linear(1e-3, 1e-5)", "The learning rate of Adam.", positive=True)
    n_steps: int = redefault(Epochs, "n_steps", 32)
    n_epochs: int = redefault(Epochs, "n_epochs", 4)
    q_lambda: float = setting(
        0.9, "The lambda of Q(lambda): 0 gives one-step targets.", **FRACTION, unused=WITHOUT_TRACES
    )
    epsilon: Rate = setting(
        "linear(1, 0.05, fraction=0.2)", "The epsilon-greedy exploration rate.", **FRACTION
    )
    max_grad_norm: float | None = setting(10.0, "Clip gradients to this norm.", positive=True)
    activation_fn: Activation = redefault(Epochs, "activation_fn", "relu")

    @property
    def _trace_decay(self) -> float:
        return self.q_lambda

    def data(self) -> Rollouts:
        return super().data()._replace(next_masks=True)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        greedy.require_fit(spec, "PQN")
        return super().fit(spec, envs, given)

    def _networks(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Networks:
        torso = self._recurrent_torso(spec, rng, network, layer_norm=True)
        return Networks(Branch(torso, QHead(rng, torso.hidden.size, spec.actions, gain=0.1)), None)

    def init(self, model: Model, envs: int) -> State:
        return State(model, self._adam.init(model.networks), local=self._first_local(model, envs))

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        count = math.prod(model.networks.actor.head.actions.choices)
        return noise.epsilon_greedy(rng, rates["epsilon"], count, *batch)

    def gradients(self, state: State, batch: Samples, rates: Rates) -> Gradients:
        batch, sequence = in_order_of_time(batch)

        def loss(networks: Networks) -> tuple[Array, tuple[Metrics, Array]]:
            policy = networks(batch.observation, batch.mask, batch.carry, None, sequence).policy
            q = policy.value(batch.action)
            error = batch.value_target - q
            each = {"value_loss": error**2, "q": q * state.model.reward_scale}
            metrics = {name: statistics.mean(x, batch.valid) for name, x in each.items()}
            total = metrics["value_loss"] / 2
            if "imitation" in rates:
                # After cloning, the margin loss keeps the actions that were greedy before this
                # update.
                was_greedy = batch.valid & (batch.log_prob == 0)
                shortfall = statistics.mean(policy.shortfall(batch.action, _MARGIN), was_greedy)
                total += rates["imitation"] * _MARGIN * shortfall
            return total, (metrics, error)

        grads, (metrics, errors) = eqx.filter_grad(loss, has_aux=True)(state.model.networks)
        return Gradients(grads, metrics, errors)

    def apply(self, state: State, grads: Networks, rates: Rates) -> State:
        rate = rates["learning_rate"]
        networks, moments = self._adam.step(state.model.networks, grads, state.optimiser, rate)
        return state._replace(model=state.model._replace(networks=networks), optimiser=moments)

    @property
    def _adam(self) -> Adam:
        return Adam(epsilon=1e-5, max_grad_norm=self.max_grad_norm)
