"""Deep Q-learning (Mnih et al., 2015), with its usual refinements as settings."""

import dataclasses
import functools
import math
from collections.abc import Set
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.algos import losses
from hotlap.algos.off_policy import Batch, OffPolicy
from hotlap.algos.optimiser import follow
from hotlap.algos.records import Gradients, Rates, Replay, State
from hotlap.core.errors import UsageError
from hotlap.core.settings import FRACTION, IMITATION, redefault, setting
from hotlap.core.values import Rate
from hotlap.nets import greedy, noise, statistics
from hotlap.nets.encoders import Network
from hotlap.nets.greedy import Greedy
from hotlap.nets.heads import QHead
from hotlap.nets.layers import noise_size
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng
from hotlap.spaces.spec import Spec

_LOWEST_LOG_POLICY = -1 / 0.03
"""Vieillard et al. clip the bonus at -1, with a temperature of 0.03."""

_WORTH_A_BRANCH = 200_000
"""The fewest weights for which skipping a no-op target update with a branch saves time."""


def munchausen_bonus(target: Greedy, action: Array, temperature: Any) -> Float[Array, "batch"]:
    """The action's scaled log-probability, added to its reward (Vieillard et al., 2020)."""
    log_policy = target._replace(q=target.log_softmax(temperature)).value(action)
    return temperature * jnp.clip(log_policy, _LOWEST_LOG_POLICY, 0)


def soft_returns(target: Greedy, temperature: Any) -> Float[Array, "batch size"]:
    """The next state's returns under the softmax policy, with the entropy bonus."""
    log_policy = target.log_softmax(temperature)[..., None]
    return (jnp.exp(log_policy) * (target.returns - temperature * log_policy)).sum(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """DQN, for discrete actions. Any setting may also be given as text."""

    name, exploration = "dqn", "epsilon"
    # The later actions of an n-step return were chosen for another goal.
    goal_defaults: ClassVar = {"n_steps": 1}
    ranges: ClassVar = {
        **OffPolicy.ranges,
        "target_update_interval": "log(50, 5000)",
        "batch_size": "choice(32, 64, 128)",
        "train_freq": "choice(2, 4, 8)",
    }

    learning_rate: Rate = redefault(OffPolicy, "learning_rate", "linear(1e-3, 1e-5)")
    n_steps: int = redefault(OffPolicy, "n_steps", 3)
    batch_size: int = redefault(OffPolicy, "batch_size", 64)
    train_freq: int = redefault(OffPolicy, "train_freq", 4)
    max_grad_norm: float | None = redefault(OffPolicy, "max_grad_norm", 10.0)
    hidden: tuple[int, ...] = redefault(OffPolicy, "hidden", (128, 128))
    tau: float = setting(
        1.0,
        "The target network's Polyak coefficient: 1 is a hard update.",
        positive=True,
        maximum=1,
    )
    target_update_interval: int = setting(500, "Steps between target network updates.", minimum=1)
    epsilon: Rate = setting(
        "linear(1, 0.05, fraction=0.1)",
        "The exploration rate; 0 by default with `noisy`, 0.01 with `exploring_share`.",
        **FRACTION,
    )
    exploring_share: Rate | None = setting(
        None, "The fraction of environments that explore with a higher epsilon.", **FRACTION
    )
    highest_epsilon: float = setting(
        0.8,
        "With `exploring_share`, the highest epsilon of any environment.",
        **FRACTION,
        unused={"without exploring_share": lambda own, _: own.exploring_share is None},
    )
    double: bool = setting(
        True,
        "Double DQN: the online network picks the target's action.",
        unused={"with munchausen": lambda own, _: own.munchausen is not None},
    )
    dueling: bool = setting(
        False, "Use a dueling network: a state value plus advantages.", shapes_policy=True
    )
    noisy: bool = setting(False, "Explore with NoisyNet layers in place of dense ones.", fixed=True)
    td_loss: Literal["huber", "mse"] = setting(
        "huber",
        "The loss of a TD error: huber, or its square (mse). `replay=lap` needs huber.",
        unused={
            "with replay=lap, which needs Huber's": lambda own, _: own.replay == "lap",
            "with quantiles, which need Huber's": lambda own, _: own.quantiles,
        },
    )
    layer_norm: bool = setting(
        False, "Layer normalisation before each activation, in a CNN too.", shapes_policy=True
    )
    norm_reward: bool = setting(
        False, "Divide rewards by their running root mean square.", shapes_policy=True
    )
    quantiles: int | None = setting(
        None,
        "Learn this many quantiles of each return (QR-DQN).",
        minimum=2,
        maximum=1000,
        fixed=True,
    )
    munchausen: float | None = setting(
        None,
        "Munchausen targets: the weight of the action's log-policy, usually 0.9.",
        **FRACTION,
        fixed=True,
    )
    temperature: float = setting(
        0.03,
        "With `munchausen`, the softmax temperature. The default suits rewards near 1.",
        positive=True,
        unused={"without munchausen": lambda own, _: own.munchausen is None},
    )
    imitation: Rate | None = setting(None, **IMITATION)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        greedy.require_fit(spec, "DQN")
        if self.dueling and spec.actions.picks:
            raise UsageError("dueling has no form for picks. Set dueling=false.")
        fitted, vectorised = super().fit(spec, envs, given), self.exploring_share is not None
        if vectorised and envs == 1 and "epsilon" in given & self.changed():
            raise UsageError(
                "epsilon has no effect on one environment, which has highest_epsilon. Leave it out."
            )
        if "epsilon" in given | self.changed() or not (self.noisy or vectorised):
            return fitted
        return dataclasses.replace(fitted, epsilon=0.0 if self.noisy else 0.01)

    def data(self) -> Replay:
        return super().data()._replace(masks=self.munchausen is not None)

    def for_actors(self, given: Set[str]) -> Self:
        """Asynchronous actors explore as in Xin et al. (2023), unless the user chose otherwise."""
        if self.noisy or {"epsilon", "exploring_share"} & (given | self.changed()):
            return self
        return dataclasses.replace(self, exploring_share="linear(1, 0.032, fraction=0.1)")

    def final_rates(self) -> dict[str, float]:
        # A trained policy explores as the greediest environments did.
        return {k: v for k, v in super().final_rates().items() if k != "exploring_share"}

    def epsilons(self, rates: Rates, envs: int, xp: Any = np) -> Any:
        """One epsilon for all environments, or a column of one for each (Xin et al., 2023)."""
        if "exploring_share" not in rates:
            return rates["epsilon"]
        last = xp.maximum(xp.round(rates["exploring_share"] * envs) - 1, 1)
        nearness = xp.maximum(1 - np.arange(envs)[:, None] / last, 0)
        return rates["epsilon"] + nearness * (self.highest_epsilon - rates["epsilon"])

    def rates_of_actor(self, rates: Rates, rows: range, envs: int) -> Rates:
        if "exploring_share" not in rates:
            return rates
        rest = {name: rate for name, rate in rates.items() if name != "exploring_share"}
        return rest | {"epsilon": self.epsilons(rates, envs)[rows]}

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        torso = self._torso(spec, rng, network, noisy=self.noisy, layer_norm=self.layer_norm)
        head = QHead(
            rng,
            torso.hidden.size,
            spec.actions,
            self._gain,
            self.dueling,
            self.noisy,
            self._form.size,
        )
        rewards = statistics.ReturnSize.of_nothing(discounted=False) if self.norm_reward else None
        return Model(Networks(Branch(torso, head), None), self._normaliser(spec), rewards)

    def init(self, model: Model, envs: int) -> State:
        return State(model, self._adam.init(model.networks), model.networks)

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        """Epsilon-greedy as additive noise on each Q-value, and then the noisy layers' noise."""
        xp, choices = noise.library_of(rng), math.prod(model.networks.actor.head.actions.choices)
        bonus = noise.epsilon_greedy(rng, self.epsilons(rates, batch[-1], xp), choices, *batch)
        if not self.noisy:
            return bonus
        return xp.concatenate([bonus, noise.factorised(rng, *batch, noise_size(model))], -1)

    def act(self, model: Model, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        if noise is None:
            return model(observation, mask, None).policy.mode(), carry
        choices = math.prod(model.networks.actor.head.actions.choices)
        policy = model(observation, mask, None, noise[:, choices:] if self.noisy else None).policy
        return policy.sample(noise[:, :choices]), carry

    def q_values(self, model: Model, observation: Any, action: Any) -> Array:
        policy = model(observation, None, None).policy
        return (policy.q if action is None else policy.value(action)) * model.reward_scale

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        policy, value, _ = model(observation, mask, None)
        if self.munchausen is not None:
            value -= self.munchausen * munchausen_bonus(policy, policy.mode(), self.temperature)
        return value * model.reward_scale

    def probabilities(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        """The probabilities of the greedy policy."""
        return model(observation, mask, None).policy.probabilities()

    def elapsed(self, before: int, now: int) -> dict[str, float]:
        """Target updates that fall due within one update are applied together, before it."""
        moves = now // self.target_update_interval - before // self.target_update_interval
        return {"target_share": 1 - (1 - self.tau) ** max(moves, 0)}

    def prepare(self, state: State, rates: Rates) -> State:
        share, target = rates["target_share"], state.extra
        move = functools.partial(follow, target, state.model.networks, share)
        if sum(x.size for x in jax.tree.leaves(target)) < _WORTH_A_BRANCH:
            return state._replace(extra=move())
        return state._replace(extra=jax.lax.cond(share > 0, move, lambda: target))

    def update_noise(self, rng: Rng, model: Model, steps: int) -> Any:
        # One draw each for the online network, the target network and the choice of action.
        return noise.factorised(rng, steps, 3, 1, noise_size(model)) if self.noisy else None

    def gradients(self, state: State, batch: Batch, rates: Rates) -> Gradients:
        batch, online = batch.seen_by(state.model), state.model.networks
        steps, noise = batch.transitions, (None,) * 3 if batch.noise is None else batch.noise
        later = state.extra(steps.next_observation, steps.next_mask, None, noise[1]).policy
        if self.munchausen is None:
            chooser = online(steps.next_observation, steps.next_mask, None, noise[2]).policy
            returns = later.returns_of((chooser if self.double else later).mode())
        else:
            now = state.extra(steps.observation, steps.mask, None, noise[1]).policy
            bonus = self.munchausen * munchausen_bonus(now, steps.action, self.temperature)
            batch = batch._replace(transitions=steps._replace(reward=steps.reward + bonus))
            returns = soft_returns(later, self.temperature)

        def loss(networks: Networks) -> tuple[Array, Any]:
            policy = networks(steps.observation, None, None, noise[0]).policy
            total, (q, errors) = batch.td_loss(self._form, policy.returns_of(steps.action), returns)
            if batch.shown is not None:
                size = jax.lax.stop_gradient(jnp.abs(q).mean())
                margin = losses.reward_size(steps.reward) + size / 100
                shortfall = statistics.mean(policy.shortfall(steps.action, margin), batch.shown)
                total += rates["imitation"] * jnp.minimum(margin, 1) * shortfall
            return total, (q, errors)

        (value, (q, errors)), grads = eqx.filter_value_and_grad(loss, has_aux=True)(online)
        scale = state.model.reward_scale
        return Gradients(grads, {"value_loss": value, "q": q.mean() * scale}, errors * scale)

    def apply(self, state: State, grads: Networks, rates: Rates) -> State:
        rate = rates["learning_rate"]
        networks, moments = self._adam.step(state.model.networks, grads, state.optimiser, rate)
        return State(state.model._replace(networks=networks), moments, state.extra)

    @property
    def _form(self) -> losses.Quantiles | losses.Scalar:
        if self.quantiles:
            return losses.Quantiles(self.quantiles)
        return losses.Scalar(self.td_loss == "huber" or self.replay == "lap")
