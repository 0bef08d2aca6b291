"""What TD3 and SAC share: an actor for bounded actions, and two critics with clipped targets."""

import dataclasses
from collections.abc import Set
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hotlap.algos import losses
from hotlap.algos.off_policy import Batch, OffPolicy
from hotlap.algos.records import Gradients, Rates, State
from hotlap.core.errors import UsageError
from hotlap.core.settings import FRACTION, IMITATION, setting
from hotlap.core.values import Rate
from hotlap.nets import statistics
from hotlap.nets.architecture import WIDTHS
from hotlap.nets.batch_norm import training
from hotlap.nets.encoders import Network
from hotlap.nets.layers import Linear
from hotlap.nets.model import Model
from hotlap.nets.networks import Branch, Networks
from hotlap.nets.noise import Rng
from hotlap.spaces.spec import Spec

Critics = tuple[Branch, Branch]

CLONE_LOG_STD = -1.5
"""A cloned policy's log standard deviation: low enough to keep its skill, yet able to explore."""


def both(critics: Critics, observation: Any, action: Array) -> Float[Array, "critic batch size"]:
    return jnp.stack([critic(observation, action) for critic in critics])


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwinCritics(OffPolicy):
    _outputs_per_dimension = 1
    ranges: ClassVar = {**OffPolicy.ranges, "tau": "log(0.002, 0.05)"}
    goal_defaults: ClassVar = {
        "gamma": 0.98,
        "learning_rate": "linear(2e-3, 1e-4)",
        "batch_size": 128,
        "tau": 0.02,
        "hidden": (128, 128, 128),
        "activation_fn": "silu",
        # The lower target's bias is a cost at every step, which hides a distant goal's value.
        # With none of it, the values can diverge.
        "clipped_double_q": 0.5,
    }

    critic_learning_rate: Rate | None = setting(
        None, "The critics' learning rate, if it differs.", positive=True
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, "The critics' hidden layers, if they differ.", **WIDTHS
    )
    clipped_double_q: float = setting(
        1.0, "The share of a batch's targets that are the minimum of both critics.", **FRACTION
    )
    batch_norm: bool = setting(
        False,
        "Batch normalisation in the hidden layers, whose units keep weights of length 1.",
        fixed=True,
        unused={"without hidden layers": lambda own, spec: not any(own._both_widths(spec))},
    )
    norm_reward: bool = setting(
        False, "Normalise rewards so that returns are near 1; on with `atoms`.", shapes_policy=True
    )
    atoms: int | None = setting(
        None, "Categorical critics over this many returns.", minimum=3, maximum=1001, fixed=True
    )
    imitation: Rate | None = setting(None, **IMITATION)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        spec.actions.require_bounded(type(self).__name__)
        if self.batch_norm and self.batch_size == 1:
            raise UsageError("batch_norm needs a batch_size of at least 2.")
        if self.atoms and not self.norm_reward and "norm_reward" in given:
            raise UsageError("atoms span a fixed range of returns, so they need norm_reward=true.")
        scales = self.norm_reward or bool(self.atoms)
        return dataclasses.replace(super().fit(spec, envs, given), norm_reward=scales)

    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Model:
        def branch(outputs: int, extra: int = 0) -> Branch:
            torso = self._torso(
                spec, rng, network, critic=extra > 0, extra=extra, batch_norm=self.batch_norm
            )
            return Branch(torso, Linear.new(rng, torso.hidden.size, outputs, self._gain))

        size = spec.actions.size
        actor = branch(size * self._outputs_per_dimension)
        critics = branch(self._form.size, size), branch(self._form.size, size)
        returns = statistics.ReturnSize.of_nothing() if self.norm_reward else None
        return Model(Networks(actor, critics), self._normaliser(spec), returns)

    def noise(self, rng: Rng, model: Model, rates: Rates, *batch: int) -> Any:
        return rng.standard_normal((*batch, self._dimensions(model)), np.float32)

    def critic_values(
        self, model: Model, observation: Any, action: Any
    ) -> Float[Array, "batch critic"]:
        action = self.act(model, observation, None, None, None)[0] if action is None else action
        outputs = both(model.networks.critic, model.normaliser(observation), action)
        return self._form.mean(outputs).T * model.reward_scale

    def q_values(self, model: Model, observation: Any, action: Any) -> Array:
        return self.critic_values(model, observation, action).min(-1)

    def value(self, model: Model, observation: Any, mask: Any, carry: Any) -> Array:
        return self.q_values(model, observation, None)

    def _critic_gradients(
        self, model: Model, targets: Critics, batch: Batch, next_action: Array, bonus: Any = 0
    ) -> Gradients:
        """Both critics learn from one target. A sample's error is the larger of their two."""
        steps, form = batch.transitions, self._form
        pairs = (steps.observation, steps.action), (steps.next_observation, next_action)

        def outputs(critics: Critics, which: int) -> Array:
            if not self.batch_norm:
                return both(critics, *pairs[which])
            # Both halves are normalised by the same statistics (Bhatt et al., 2024).
            joint = jax.tree.map(lambda *halves: jnp.concatenate(halves), *pairs)
            features = (x.torso(joint[0], joint[1:])[0] for x in training(critics))
            halves = (jnp.split(x, 2)[which] for x in features)
            return jnp.stack([x.head(half) for x, half in zip(critics, halves, strict=True)])

        first, second = outputs(targets, 1)
        takes_first, rows = form.mean(first) < form.mean(second), np.arange(len(first))
        is_clipped = rows < self.clipped_double_q * len(rows)
        takes_first = jnp.where(is_clipped, takes_first, rows % 2 == 0)
        later = jnp.where(takes_first[:, None], first, second)

        def loss(critics: Critics) -> tuple[Array, Any]:
            return batch.td_loss(form, outputs(critics, 0), later, bonus)

        found = eqx.filter_value_and_grad(loss, has_aux=True)(model.networks.critic)
        ((value, (q, errors)), grads), scale = found, model.reward_scale
        metrics = {"value_loss": value, "q": q.mean() * scale}
        return Gradients(grads, metrics, jnp.abs(errors).max(0) * scale)

    @property
    def _form(self) -> losses.Atoms | losses.Scalar:
        return losses.Atoms(self.atoms) if self.atoms else losses.Scalar(self.replay == "lap")

    def _with_cloning(self, loss: Array, gaps: Array, batch: Batch, rates: Rates) -> Array:
        """The actor's loss, blended with its `gaps` from the demonstrations, as in TD3+BC."""
        if batch.shown is None:
            return loss
        cloning = statistics.mean((gaps**2).sum(-1), batch.shown)
        share, unit = rates["imitation"], 10 * losses.reward_size(batch.transitions.reward)
        return (1 - share) * loss + share * unit * cloning

    def _step(self, part: str, state: State, grads: Any, rates: Rates) -> tuple[Any, Any]:
        """Adam's step for the actor or the critic: the network, and its moments."""
        rate = rates.get(f"{part}_learning_rate", rates["learning_rate"])
        network, moments = getattr(state.model.networks, part), getattr(state.optimiser, part)
        return self._adam.step(network, getattr(grads, part), moments, rate)

    def _dimensions(self, model: Model) -> int:
        return model.networks.actor.head.bias.size // self._outputs_per_dimension
