"""The settings and the gradient loop of the algorithms that learn from replay."""

import abc
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.optimiser import Adam
from hotlap.algos.records import Across, Rates, Replay, State, Updated
from hotlap.core.errors import UsageError
from hotlap.core.settings import COUNT, FRACTION, redefault, setting
from hotlap.core.values import Rate
from hotlap.envs import goals
from hotlap.nets.architecture import WIDTHS, Architecture
from hotlap.nets.layers import Activation
from hotlap.nets.model import Model
from hotlap.replay.layout import Arrays, Layout, Transitions
from hotlap.spaces.spec import Spec

jax.tree_util.register_static(Layout)


class Sampled(NamedTuple):
    """A batch for each gradient step of an update, packed as replay keeps them."""

    layout: Layout
    arrays: Arrays
    weight: Any
    is_demonstration: Any = None


class Batch(NamedTuple):
    """Transitions, their importance weights if they have any, and this step's `update_noise`.

    In a run that imitates, `shown` marks the demonstrations.
    """

    transitions: Transitions
    weight: Any
    noise: Any
    shown: Any = None

    def seen_by(self, model: Model) -> "Batch":
        """With its observations normalised, and its rewards scaled."""
        steps = self.transitions
        before, after = map(model.normaliser, (steps.observation, steps.next_observation))
        steps = steps._replace(observation=before, next_observation=after)
        return self._replace(transitions=steps._replace(reward=steps.reward / model.reward_scale))

    def td_loss(self, form: Any, outputs: Array, later: Array, bonus: Any = 0) -> tuple[Array, Any]:
        """The loss, and the values with their TD errors. `form` is a class of `losses.py`.

        `later` are the next state's outputs, to whose value the `bonus` is added. Each sample is
        weighted before the mean. Several critics' losses are added up.
        """
        steps = self.transitions

        def backup(returns: Array) -> Array:
            return steps.reward[:, None] + steps.discount[:, None] * (returns + bonus)

        each, q = form.loss(outputs, later, backup), form.mean(outputs)
        loss = (each if self.weight is None else self.weight * each).mean(-1).sum()
        return loss, (q, backup(form.mean(later)[:, None])[:, 0] - q)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicy(Architecture, Algorithm):
    """Learns from replay. Each update is `prepare`, then some gradient steps."""

    runners, workers_send = ("sync", "asl", "ray"), "steps"
    _gain = None
    run_defaults: ClassVar = {"envs": 1}
    ranges: ClassVar = {
        "learning_rate": "log(1e-4, 5e-3)",
        "gamma": "choice(0.9, 0.95, 0.98, 0.99, 0.995, 0.999)",
        "n_steps": "choice(1, 3, 5)",
    }
    exploration: ClassVar[str | None] = None
    """The rate that says how much it explores, if one does."""
    goal_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that differ with hindsight replay."""

    learning_rate: Rate = setting(3e-4, "The learning rate of Adam.", positive=True)
    gamma: float = setting(0.99, "The discount factor.", **FRACTION, fixed=True)
    n_steps: int = setting(
        1,
        "The n of n-step returns.",
        **COUNT,
        fixed=True,
        unused={"with gamma=0": lambda own, _: own.gamma == 0},
    )
    buffer_size: int = setting(
        1_000_000, "The replay buffer's size, in transitions.", minimum=1, fixed=True
    )
    learning_starts: int = setting(1000, "Random steps before the first update.", minimum=0)
    batch_size: int = setting(256, "The minibatch size.", **COUNT)
    train_freq: int = setting(1, "Steps between updates.", minimum=1)
    gradient_steps: int = setting(1, "Gradient steps for each `train_freq` steps.", **COUNT)
    tau: float = setting(
        0.005, "The target networks' Polyak coefficient.", positive=True, maximum=1
    )
    replay: Literal["uniform", "per", "lap"] = setting(
        "uniform", "Sampling: uniform, prioritized (per) or loss-adjusted (lap).", fixed=True
    )
    priority_alpha: Literal["auto"] | float = setting(
        "auto",
        "The priority exponent: 0.6 for per, 0.4 for lap.",
        **FRACTION,
        fixed=True,
        unused={"with replay=uniform": lambda own, _: own.replay == "uniform"},
    )
    priority_beta: Rate = setting(
        "linear(0.4, 1)",
        "The importance-sampling exponent, for per.",
        **FRACTION,
        unused={
            "without replay=per": lambda own, _: own.replay != "per",
            "with priority_alpha=0": lambda own, _: own.priority_alpha == 0,
        },
    )
    her: Literal["auto"] | bool = setting(
        "auto", "Hindsight experience replay: on for a goal environment.", fixed=True
    )
    max_grad_norm: float | None = setting(None, "Clip gradients to this norm.", positive=True)
    adam_epsilon: float = setting(1e-8, "Adam's epsilon.", positive=True)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", **WIDTHS)
    activation_fn: Activation = redefault(Architecture, "activation_fn", "relu")

    @abc.abstractmethod
    def q_values(self, model: Any, observation: Any, action: Any) -> Array:
        """The value of each given action. With None, of every discrete one, or of the policy's."""

    def data(self) -> Replay:
        return Replay(
            buffer_size=self.buffer_size,
            n_steps=self.n_steps,
            gamma=self.gamma,
            batch_size=self.batch_size,
            learning_starts=self.learning_starts,
            train_freq=self.train_freq,
            gradient_steps=self.gradient_steps,
            priorities=None if self.replay == "uniform" else self.priorities,
            weighted=self.replay == "per",
            demonstrations=getattr(self, "imitation", None) is not None,
            her=self.her,
        )

    def update(
        self, state: State, batch: Sampled, noise: Any, rates: Rates, across: Across
    ) -> Updated:
        def step(state: State, row: tuple[Sampled, Any]) -> tuple[State, Any]:
            (layout, arrays, weight, is_demonstration), noise = row
            chosen = Batch(layout.unpack(across.split(arrays)), weight, noise, is_demonstration)
            grads, metrics, errors = self.gradients(state, chosen, rates)
            grads, metrics = across.mean((grads, metrics), jnp.int32(self.batch_size))
            return self.apply(state, grads, rates), (metrics, errors)

        count, state = len(batch.arrays[0]), self.prepare(state, rates)
        if isinstance(state.model, Model):
            seen = batch.layout.unpack([array[0] for array in batch.arrays])
            state = state._replace(model=self.having_seen(state.model, seen))
        state, (rows, errors) = jax.lax.scan(step, state, (batch, noise), unroll=count == 1)
        metrics = {name: row.mean() for name, row in rows.items()}
        return Updated(state, count, metrics, () if self.replay == "uniform" else errors)

    def prepare(self, state: State, rates: Rates) -> State:
        return state

    def having_seen(self, model: Model, steps: Transitions) -> Model:
        return model.having_seen(steps.observation, steps.reward, steps.discount)

    def for_spaces(self, spec: Spec, given: Set[str]) -> Self:
        better = self.goal_defaults if self.her and spec.goals else {}
        chosen = {name: better[name] for name in better.keys() - given - self.changed()}
        return dataclasses.replace(self, **chosen)

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        if self.her is True and not spec.goals:
            raise UsageError(f"her=true needs {goals.NEEDS}.")
        if self.buffer_size < envs:
            raise UsageError(f"buffer_size must be at least the number of environments, {envs}.")
        return super().fit(spec, envs, given)._settled(spec, given)

    def rates(self) -> dict[str, float | str]:
        used = super().rates().items()
        return {k: rate for k, rate in used if k != "priority_beta" or self.replay == "per"}

    def priorities(self, errors: Any) -> Any:
        """Schaul et al. (2016) for per, and Fujimoto, Meger and Precup (2020) for lap."""
        lap, size = self.replay == "lap", abs(errors)
        alpha = (0.4 if lap else 0.6) if self.priority_alpha == "auto" else self.priority_alpha
        return (size.clip(min=1) if lap else size + 1e-6) ** alpha

    @property
    def _adam(self) -> Adam:
        return Adam(self.adam_epsilon, self.max_grad_norm)
