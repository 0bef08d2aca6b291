"""What a runner asks of an algorithm."""

import abc
import dataclasses
from collections.abc import Mapping, Set
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array

from hotlap import presets
from hotlap.algos.records import Across, Gradients, Rates, Replay, Rollouts, State, Updated
from hotlap.core import schedules
from hotlap.core.errors import UsageError
from hotlap.core.settings import COUNT, Settings, setting
from hotlap.core.values import Rate
from hotlap.nets.distributions import NO_PROBABILITIES
from hotlap.nets.encoders import Network
from hotlap.nets.noise import Rng
from hotlap.spaces.spec import Spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(Settings, abc.ABC):
    """Settings, and pure functions of batches that a runner composes and compiles.

    An observation is a tuple of arrays. A mask is None where there is none. A carry is the
    recurrent state: one float32 row for each episode, zero at its start, or None for none.
    """

    name: ClassVar[str] = "your own algorithm"
    """The algorithm's table in a preset. A variant inherits it, and with it the presets."""
    runners: ClassVar[tuple[str, ...]] = ("sync",)
    workers_send: ClassVar[str] = "averages"
    """What workers send: "averages" of gradients in lockstep, A3C's "gradients", or "steps"."""
    run_defaults: ClassVar[Mapping[str, Any]] = {}
    """Where this algorithm is better served by other defaults of the run's settings."""
    ranges: ClassVar[Mapping[str, str]] = {}  # What `tune` searches, as `--search` has it.

    preset: str | None = dataclasses.field(default=None, compare=False, repr=False)
    """The preset that this came from, which also gives the run's steps and environments."""

    noise_repeat: Rate | None = setting(
        None, "Repeat each draw of the exploration noise for up to this many steps.", **COUNT
    )

    @classmethod
    def from_preset(cls, env: str, **changes: Any) -> Self:
        """The tuned settings for an environment's id or a preset's name."""
        preset, own = presets.named(env, cls.name), cls().as_dict()
        tuned = {key: value for key, value in preset.settings(cls.name).items() if key in own}
        return cls(preset=preset.name, **(tuned | changes))

    def for_spaces(self, spec: Spec, given: Set[str]) -> Self:
        """Return a copy with any defaults that suit these spaces better."""
        return self

    def for_actors(self, given: Set[str]) -> Self:
        """Return a copy with any defaults that suit asynchronous actors better."""
        return self

    def fit(self, spec: Spec, envs: int, given: Set[str]) -> Self:
        """Settle what depends on the environment. Refuse a `given` setting with no effect."""
        self.refuse_unused(given, spec)
        return self

    def final_rates(self) -> dict[str, float]:
        """Where each schedule ends, which is how much a trained policy explores."""
        rates = self.rates().items()
        return {k: schedules.parse(x).end for k, x in rates if not k.endswith("noise_repeat")}

    def rates_of_actor(self, rates: Rates, rows: range, envs: int) -> Rates:
        """The rates for `noise`, in an actor that has only these `rows` of the environments."""
        return rates

    @abc.abstractmethod
    def data(self) -> Rollouts | Replay:
        """What the algorithm learns from, and how often."""

    @abc.abstractmethod
    def build(self, spec: Spec, rng: np.random.Generator, network: Network | None) -> Any:
        """A new model: a pytree of arrays."""

    @abc.abstractmethod
    def init(self, model: Any, envs: int) -> State:
        """The state in which a model starts to train. This is not compiled, so NumPy is quicker."""

    def carry_size(self, model: Any) -> int:
        return 0

    @abc.abstractmethod
    def noise(self, rng: Rng, model: Any, rates: Rates, *batch: int) -> Any:
        """The random numbers that `act` takes. Only the shapes of `model` may be read."""

    def held_noise(self, rng: Rng, model: Any, envs: int) -> Any:
        """Random numbers that last a whole rollout. With these, `act` takes (noise, held noise)."""

    @abc.abstractmethod
    def act(self, model: Any, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        """The actions and the next carry. With None for noise, the best actions."""

    def act_and_note(self, model: Any, observation: Any, mask: Any, carry: Any, noise: Any) -> Any:
        """`act`, and a float32 row for each action that a rollout keeps as `notes`, or None."""
        return *self.act(model, observation, mask, carry, noise), None

    @abc.abstractmethod
    def value(self, model: Any, observation: Any, mask: Any, carry: Any) -> Array:
        """The expected discounted return, in the environment's reward units."""

    def probabilities(self, model: Any, observation: Any, mask: Any, carry: Any) -> Array:
        """The probability of each discrete choice, laid out as a mask is."""
        raise UsageError(NO_PROBABILITIES)

    def update_noise(self, rng: Rng, model: Any, size: int) -> Any:
        """An update's random numbers. `size` is its gradient steps (replay) or environments."""

    def elapsed(self, before: int, now: int) -> dict[str, float]:
        """Further rates for an update, from the step counts at the last update and now."""
        return {}

    @abc.abstractmethod
    def update(self, state: State, batch: Any, noise: Any, rates: Rates, across: Across) -> Updated:
        """All the gradient steps on a batch of its `data`."""

    @abc.abstractmethod
    def gradients(self, state: State, batch: Any, rates: Rates) -> Gradients: ...

    @abc.abstractmethod
    def apply(self, state: State, grads: Any, rates: Rates) -> State: ...

    @property
    def lags(self) -> bool:
        """Whether it learns from one rollout while the next is collected with older weights."""
        return False

    @property
    def independent_part(self) -> tuple[str, ...]:
        """The state's paths, and the metrics, that a second thread can compute on its own."""
        return ()
