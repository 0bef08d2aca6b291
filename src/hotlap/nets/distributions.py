"""Distributions over actions. They are sampled with noise that was drawn beforehand."""

import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hotlap.core.errors import UsageError
from hotlap.spaces.actions import Actions

NO_PROBABILITIES = (
    "This policy gives no probabilities. Use act(observation, deterministic=False) to sample."
)

_ILLEGAL = -1e30
"""A logit whose probability is exactly 0. Being finite, it leaves no NaN in an entropy."""


class Categorical(NamedTuple):
    """An independent choice for each component, padded to the longest with illegal choices."""

    logits: Float[Array, "batch component choice"]

    @classmethod
    def of(
        cls,
        logits: Float[Array, "batch entries"],
        choices: tuple[int, ...],
        legal: Bool[Array, "batch entries"] | None = None,
    ) -> "Categorical":
        if legal is not None:
            logits = jnp.where(legal, logits, _ILLEGAL)
        if len(set(choices)) == 1:
            return cls(logits.reshape(len(logits), len(choices), -1))
        exists = _exists(choices)
        entry = np.cumsum(exists).reshape(exists.shape) - 1
        return cls(jnp.where(exists, logits[:, entry], _ILLEGAL))

    def mode(self) -> Int[Array, "batch component"]:
        return jnp.argmax(self.logits, axis=-1).astype(jnp.int32)

    def sample(self, gumbel: Array) -> Int[Array, "batch component"]:
        return Categorical(self.logits + gumbel).mode()

    def log_prob(self, action: Int[Array, "batch component"]) -> Float[Array, "batch"]:
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum((-2, -1))

    def entropy(self) -> Float[Array, "batch"]:
        log_p = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_p) * log_p).sum((-2, -1))

    def probabilities(self, choices: tuple[int, ...]) -> Float[Array, "batch entries"]:
        """In the layout of an action mask."""
        return jax.nn.softmax(self.logits)[:, _exists(choices)]


def _exists(choices: tuple[int, ...]) -> np.ndarray:
    return np.arange(max(choices)) < np.array(choices)[:, None]


class Gaussian(NamedTuple):
    """Independent normal variables."""

    mean: Float[Array, "batch dimension"]
    log_std: Float[Array, "dimension"]

    def mode(self) -> Float[Array, "batch dimension"]:
        return self.mean

    def sample(self, normal: Array) -> Float[Array, "batch dimension"]:
        return self.mean + jnp.exp(self.log_std) * normal

    def log_prob(self, action: Float[Array, "batch dimension"]) -> Float[Array, "batch"]:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(z * z / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Float[Array, "batch"]:
        each = self.log_std + math.log(2 * math.pi * math.e) / 2
        return jnp.broadcast_to(each, self.mean.shape).sum(-1)

    def probabilities(self, choices: tuple[int, ...]) -> NoReturn:
        raise UsageError(NO_PROBABILITIES)


class SquashedGaussian(NamedTuple):
    """Independent normal variables, each put through tanh."""

    mean: Float[Array, "batch dimension"]
    log_std: Float[Array, "batch dimension"]

    @classmethod
    def of(cls, outputs: Float[Array, "batch 2*dimension"]) -> "SquashedGaussian":
        size = outputs.shape[-1] // 2
        return cls(outputs[:, :size], jnp.clip(outputs[:, size:], -20, 2))

    def mode(self) -> Float[Array, "batch dimension"]:
        return jnp.tanh(self.mean)

    def sample(self, normal: Array) -> tuple[Array, Float[Array, "batch"]]:
        """An action and its log-density, both with gradients."""
        x = self.mean + jnp.exp(self.log_std) * normal
        # This is log(1 - tanh(x)**2), in a form that stays finite for large x.
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))
        log_density = -(normal * normal / 2 + self.log_std + math.log(2 * math.pi) / 2)
        return jnp.tanh(x), (log_density - log_slope).sum(-1)


class Mixed(NamedTuple):
    """Discrete choices and continuous dimensions, all independent. Either may be None.

    Its noise is flat: a number for each choice, and then for each dimension.
    """

    choices: tuple[int, ...]
    discrete: Categorical | None
    continuous: Gaussian | None

    @classmethod
    def of(cls, outputs: Array, choices: tuple[int, ...], legal: Any, log_std: Any) -> "Mixed":
        entries = sum(choices)
        discrete = Categorical.of(outputs[:, :entries], choices, legal) if choices else None
        continuous = None if log_std is None else Gaussian(outputs[:, entries:], log_std)
        return cls(choices, discrete, continuous)

    def mode(self) -> Array:
        return _joined([part.mode() for part in self[1:] if part])

    def sample(self, noise: Array) -> Array:
        entries, parts = sum(self.choices), []
        if self.discrete:
            gumbel = Categorical.of(noise[:, :entries], self.choices).logits
            parts.append(self.discrete.sample(gumbel))
        if self.continuous:
            parts.append(self.continuous.sample(noise[:, entries:]))
        return _joined(parts)

    def log_prob(self, action: Array) -> Float[Array, "batch"]:
        count = len(self.choices)
        chosen: Any = self.discrete.log_prob(action[:, :count]) if self.discrete else 0
        return chosen + (self.continuous.log_prob(action[:, count:]) if self.continuous else 0)

    def entropy(self) -> Float[Array, "batch"]:
        return functools.reduce(jnp.add, [part.entropy() for part in self[1:] if part])

    def probabilities(self, choices: tuple[int, ...]) -> Float[Array, "batch entries"]:
        assert self.discrete is not None
        return self.discrete.probabilities(choices)


def _joined(parts: list[Array]) -> Array:
    parts = [part for part in parts if part.shape[1]]
    dtype = jnp.result_type(*parts)
    return jnp.concatenate([part.astype(dtype) for part in parts], axis=1)


class Picking(NamedTuple):
    """First an entity is picked by its score. Its outputs then give the rest of the action.

    Column 0 of `outputs` is the score. `legal` and the noise have the layout of an action mask.
    """

    actions: Actions
    outputs: Float[Array, "batch entity 1+rest"]
    legal: Bool[Array, "batch entries"]
    log_std: Any

    def mode(self) -> Array:
        pick = self._pick.mode()
        return self._whole(pick, self._given(pick).mode()) if self._has_rest else pick

    def sample(self, noise: Array) -> Array:
        entries = self.actions.picked_entries
        pick = self._pick.sample(noise[:, None, entries])
        if not self._has_rest:
            return pick
        return self._whole(pick, self._given(pick).sample(_without(noise, entries)))

    def log_prob(self, action: Array) -> Float[Array, "batch"]:
        column = slice(self.actions.picks[0], self.actions.picks[0] + 1)
        pick = action[:, column]
        rest = self._given(pick).log_prob(_without(action, column)) if self._has_rest else 0
        return self._pick.log_prob(pick) + rest

    def entropy(self) -> Float[Array, "batch"]:
        rest = self._expected(self._each.entropy())[:, 0] if self._has_rest else 0
        return self._pick.entropy() + rest

    def probabilities(self, choices: tuple[int, ...]) -> Float[Array, "batch entries"]:
        """The probabilities of the rest of the action are averaged over the picks."""
        own, start = jax.nn.softmax(self._pick.logits[:, 0]), self.actions.picked_entries.start
        if not self.actions.unpicked:
            return own
        rest = self._expected(self._each.probabilities(self.actions.unpicked))
        return _joined([rest[:, :start], own, rest[:, start:]])

    @property
    def _has_rest(self) -> bool:
        return self.actions.size > 1

    @property
    def _pick(self) -> Categorical:
        legal = self.legal[:, self.actions.picked_entries]
        return Categorical.of(self.outputs[..., 0], legal.shape[1:], legal)

    @property
    def _each(self) -> Mixed:
        """The rest of the action's distribution, with a row for each observation's entities."""
        batch, entities, _ = self.outputs.shape
        return self._rest(self.outputs[..., 1:].reshape(batch * entities, -1), entities)

    def _given(self, pick: Array) -> Mixed:
        is_picked = pick == jnp.arange(self.outputs.shape[1])
        return self._rest(jnp.where(is_picked[..., None], self.outputs[..., 1:], 0).sum(1), 1)

    def _rest(self, outputs: Array, repeats: int) -> Mixed:
        choices, legal = self.actions.unpicked, None
        if choices:
            legal = jnp.repeat(_without(self.legal, self.actions.picked_entries), repeats, axis=0)
        return Mixed.of(outputs, choices, legal, self.log_std)

    def _expected(self, each: Array) -> Array:
        chances = jax.nn.softmax(self._pick.logits[:, 0])
        return (chances[..., None] * each.reshape(*chances.shape, -1)).sum(1)

    def _whole(self, pick: Array, rest: Array) -> Array:
        column = self.actions.picks[0]
        return _joined([rest[:, :column], pick, rest[:, column:]])


def _without(x: Array, columns: slice) -> Array:
    return _joined([x[:, : columns.start], x[:, columns.stop :]])
