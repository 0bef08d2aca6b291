"""The policy of a Q-learner: the legal action with the highest value."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hotlap.core.errors import UsageError
from hotlap.nets.layers import one_hot
from hotlap.spaces.actions import Actions
from hotlap.spaces.spec import Spec

_MIN_LOGIT = -200.0
"""A logit whose exponential is 0 in float32."""


def value_of(q: Float[Array, "batch action"], action: Array) -> Float[Array, "batch"]:
    return jnp.where(action == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def require_fit(spec: Spec, algorithm: str) -> None:
    spec.actions.require_discrete(algorithm)
    if spec.observations.has_critic_only:
        raise UsageError(f"{algorithm} has no critic to read the critic_only keys. Use --algo ppo.")


def _order(actions: Actions) -> list[int]:
    """The components from most to least significant in a combination's index. A pick is first."""
    return sorted(range(actions.size), key=lambda component: (component,) != actions.picks[:1])


def _combinations(actions: Actions) -> Int[np.ndarray, "action component"]:
    order = _order(actions)
    table = np.indices([actions.choices[i] for i in order]).reshape(len(order), -1).T
    return table[:, np.argsort(order)]


class Greedy(NamedTuple):
    """With several action components, `actions` is set and `q` values their combinations."""

    q: Float[Array, "batch action"]
    legal: Bool[Array, "batch action"] | None
    actions: Actions | None = None
    returns: Any = None
    """As (batch, action, size): each return's quantiles, whose mean is `q`, or just `q`."""

    @classmethod
    def of(cls, q: Array, mask: Array | None, actions: Actions | None) -> "Greedy":
        if actions is None or actions.size == 1:
            return cls(q, mask)
        if mask is not None:
            parts = jnp.split(mask, np.cumsum(actions.choices)[:-1], axis=1)
            mask, *others = (parts[component] for component in _order(actions))
            for part in others:
                mask = (mask[:, :, None] & part[:, None]).reshape(len(q), -1)
        return cls(q, mask, actions)

    def mode(self) -> Int[Array, "batch component"]:
        if self.actions is None:
            return self._best()
        # Not as a matrix product, which a quantiser of the exported graph would round.
        table = _combinations(self.actions).T.astype(np.int32)
        return jnp.where(self._one_hot(self._best())[:, None], table, 0).sum(-1)

    def sample(self, bonus: Array) -> Int[Array, "batch component"]:
        return self._replace(q=self.q + bonus).mode()

    def value(self, action: Int[Array, "batch component"]) -> Float[Array, "batch"]:
        return value_of(self.q, self._index(action))

    def returns_of(self, action: Int[Array, "batch component"]) -> Float[Array, "batch size"]:
        return jnp.where(self._one_hot(self._index(action))[..., None], self.returns, 0).sum(1)

    def best_value(self) -> Float[Array, "batch"]:
        """It is finite even where nothing is legal, as after an episode's end."""
        return value_of(self.q, self._best())

    def log_softmax(self, temperature: Any) -> Float[Array, "batch action"]:
        """Log-probabilities of the softmax policy. An illegal action's is finite but very low."""
        logits = (self.q - self.best_value()[:, None]) / temperature
        legal = True if self.legal is None else self.legal
        return jax.nn.log_softmax(jnp.where(legal, jnp.maximum(logits, _MIN_LOGIT), _MIN_LOGIT))

    def shortfall(self, action: Array, margin: Any) -> Float[Array, "batch"]:
        """The large-margin loss (Hester et al., 2018): 0 if `action` leads all by `margin`."""
        raised = self.q + jnp.where(self._one_hot(self._index(action)), 0, margin)
        return self._replace(q=raised).best_value() - self.value(action)

    def probabilities(self, choices: tuple[int, ...] = ()) -> Float[Array, "batch entries"]:
        return one_hot(self.mode(), self.actions.choices if self.actions else self.q.shape[1:])

    def log_prob(self, action: Int[Array, "batch component"]) -> Float[Array, "batch"]:
        return jnp.where(self._best() == self._index(action), 0.0, -jnp.inf)[:, 0]

    def _best(self) -> Int[Array, "batch 1"]:
        q = self.q if self.legal is None else jnp.where(self.legal, self.q, -jnp.inf)
        return jnp.argmax(q, axis=-1)[:, None].astype(jnp.int32)

    def _one_hot(self, index: Array) -> Bool[Array, "batch action"]:
        return index == jnp.arange(self.q.shape[-1])

    def _index(self, action: Array) -> Int[Array, "batch 1"]:
        if self.actions is None:
            return action
        choices, order = self.actions.choices, _order(self.actions)
        later = (order[order.index(component) + 1 :] for component in range(len(choices)))
        strides = [math.prod(choices[i] for i in faster) for faster in later]
        return (action * np.array(strides, np.int32)).sum(-1, keepdims=True)
