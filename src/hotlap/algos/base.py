"""What a runner asks of an algorithm. This protocol is provisional."""

import abc
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array

from hotlap import presets
from hotlap.core import schedules
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings
from hotlap.envs.base import goes_on
from hotlap.envs.spec import Spec
from hotlap.nets.encoders import Network

Rates = Mapping[str, Array]
"""The current value of each setting that may follow a schedule."""

Metrics = dict[str, Array]


class State(NamedTuple):
    """All that an algorithm has learned: `model` to act with, and the rest to go on training.

    `local` has a row for each environment, and stays with the worker that steps them.
    """

    model: Any
    optimiser: Any
    extra: Any = None
    local: Any = None


class Gradients(NamedTuple):
    grads: Any
    metrics: Metrics
    errors: Array
    """How far off the value of each sample was."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(Settings, abc.ABC):
    """Settings, and pure functions of batches that a runner composes and compiles.

    An observation is a tuple of arrays. A mask is None where there is none. A carry is the
    policy's memory: one float32 row for each episode, zero at its start, or None for no memory.
    """

    name: ClassVar[str]
    """The algorithm's table in a preset. A variant inherits it, and with it the presets."""

    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Where this algorithm is better served by other defaults of the run's settings."""

    preset: str | None = dataclasses.field(default=None, compare=False, repr=False)
    """The preset that this came from, which also gives the run's steps and environments."""

    @classmethod
    def from_preset(cls, env: str, **changes: Any) -> Self:
        """The tuned settings for an environment's id or a preset's name."""
        preset = presets.named(env, cls.name)
        own = cls().as_dict()
        tuned = {key: value for key, value in preset.settings(cls.name).items() if key in own}
        return cls(preset=preset.name, **(tuned | changes))

    def carry_size(self, model: Any) -> int:
        return 0

    @property
    def independent_part(self) -> tuple[str, ...]:
        """Paths in the state, and metrics, whose gradient steps neither read nor change the rest.

        A runner may train them on a thread of their own.
        """
        return ()

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        """Settle what depends on the environment. Refuse a `given` setting with no effect."""
        return self

    def refuse_unused(self, given: Set[str], name: str, when: str) -> None:
        if name in given and name in self.changed():
            raise UsageError(f"{name} has no effect {when}. Leave it out.")

    def final_rates(self) -> dict[str, float]:
        """Where each schedule ends, which is how much a trained policy explores."""
        return {name: schedules.parse(rate).end for name, rate in self.rates().items()}

    @abc.abstractmethod
    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Any:
        """A new model: a pytree of arrays."""

    @abc.abstractmethod
    def init(self, model: Any, envs: int) -> State:
        """The state in which a model starts to train."""

    @abc.abstractmethod
    def noise(
        self, rng: np.random.Generator, model: Any, rates: Mapping[str, float], *batch: int
    ) -> np.ndarray:
        """The random numbers that `act` takes. Only the shapes of `model` may be read."""

    def held_noise(self, rng: np.random.Generator, model: Any, envs: int) -> np.ndarray | None:
        """Random numbers that last a whole rollout. With these, `act` takes (noise, held noise)."""
        return None

    @abc.abstractmethod
    def act(
        self, model: Any, observation: Any, mask: Any, carry: Any, noise: Any
    ) -> tuple[Array, Any]:
        """The actions and the next carry. With None for noise, the best actions."""

    def act_and_note(
        self, model: Any, observation: Any, mask: Any, carry: Any, noise: Any
    ) -> tuple[Array, Any, Any]:
        """`act`, and a float32 row for each action that a rollout keeps as `notes`, or None."""
        return *self.act(model, observation, mask, carry, noise), None

    @abc.abstractmethod
    def value(self, model: Any, observation: Any, mask: Any, carry: Any) -> Array:
        """The expected discounted return, in the environment's reward units."""

    def probabilities(self, model: Any, observation: Any, mask: Any, carry: Any) -> Array:
        """The probability of each discrete choice, laid out as a mask is."""
        raise UsageError(f"{type(self).__name__} gives no probabilities of actions.")

    @abc.abstractmethod
    def gradients(self, state: State, batch: Any, rates: Rates) -> Gradients: ...

    @abc.abstractmethod
    def apply(self, state: State, grads: Any, rates: Rates) -> State: ...


class Rollout(NamedTuple):
    """Consecutive steps, as (time, environment, ...). `carry` is that of the first step."""

    observation: Any
    mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Any
    valid: Any
    action: Any
    held_noise: Any
    carry: Any
    notes: Any = None

    @property
    def goes_on(self) -> Any:
        return goes_on(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicy(Algorithm):
    """Learns from each rollout once: `measure`, `begin`, `prepare`, gradient steps, `finish`."""

    @property
    @abc.abstractmethod
    def rollout_length(self) -> int: ...

    @property
    def waits_for_episodes(self) -> bool:
        """Whether each column of a rollout is one episode, padded with steps that do not count."""
        return False

    @abc.abstractmethod
    def minibatches(self, rng: np.random.Generator, envs: int) -> np.ndarray:
        """For each gradient step, a row of indices into the samples. -1 pads a short row."""

    def measure(self, state: State, rollout: Rollout) -> tuple[State, Any]:
        """The state with its `local` moved on, and a pytree of the rollout's own `Moments`."""
        return state, None

    def begin(self, state: State, statistics: Any) -> State:
        """Take in the statistics, of this rollout or of several workers', before the update."""
        return state

    @abc.abstractmethod
    def prepare(self, state: State, rollout: Rollout) -> tuple[Any, Metrics]:
        """The samples: a NamedTuple of arrays, in which `valid` says which of them count."""

    def should_stop(self, metrics: Metrics) -> Array | None:
        """Whether to drop this gradient step and the rollout's others. None means never."""
        return None

    def finish(self, state: State, statistics: Any) -> State:
        return state
