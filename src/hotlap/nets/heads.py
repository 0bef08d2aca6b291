"""From a network's features to a policy."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from hotlap.nets.distributions import Categorical, Gaussian, Mixed, Picking
from hotlap.nets.entities import WIDTH, EntityLayer
from hotlap.nets.greedy import Greedy
from hotlap.nets.layers import Linear
from hotlap.spaces.actions import Actions

jax.tree_util.register_static(Actions)


def for_actions(model: Any, actions: Actions) -> Any:
    """The same model for an action space that picks among another number of entities."""

    def is_actions(node: Any) -> bool:
        return isinstance(node, Actions)

    return jax.tree.map(
        lambda node: actions if is_actions(node) else node, model, is_leaf=is_actions
    )


class PolicyHead(eqx.Module):
    """A distribution over actions. At first it hardly depends on the features.

    With a pick, the `pointer` layer comes first, and there are outputs for each entity.
    """

    linear: Linear
    log_std: Any
    pointer: EntityLayer | None
    actions: Actions

    def __init__(
        self, rng: np.random.Generator, inputs: int, actions: Actions, log_std: float, noisy: bool
    ) -> None:
        self.pointer = EntityLayer(rng, WIDTH, inputs) if actions.picks else None
        shape = (WIDTH, 1 + actions.unpicked_width) if self.pointer else (inputs, actions.width)
        self.linear, self.actions = Linear.new(rng, *shape, gain=0.01, noisy=noisy), actions
        self.log_std = None if actions.discrete else np.full(actions.dimensions, log_std, "float32")

    def __call__(
        self, features: Array, legal: Any, noise: Array | None, items: Any
    ) -> Categorical | Gaussian | Mixed | Picking:
        actions = self.actions
        if self.pointer:
            outputs = self.linear(self.pointer(items, features), noise)
            return Picking(actions, outputs, legal, self.log_std)
        outputs = self.linear(features, noise)
        if actions.discrete:
            return Categorical.of(outputs, actions.choices, legal)
        if actions.choices:
            return Mixed.of(outputs, actions.choices, legal, self.log_std)
        return Gaussian(outputs, self.log_std)


def dueling_values(outputs: Float[Array, "batch 1+action ..."]) -> Float[Array, "batch action ..."]:
    """A state's value, plus each action's advantage less their mean (Wang et al., 2016)."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    return value + advantage - advantage.mean(1, keepdims=True)


class QHead(eqx.Module):
    """A Q-value for each combination of choices. With a pick, a set of them for each entity."""

    linear: Linear
    pointer: EntityLayer | None
    actions: Actions
    dueling: bool = eqx.field(static=True)
    quantiles: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        inputs: int,
        actions: Actions,
        gain: float | None,
        dueling: bool = False,
        noisy: bool = False,
        quantiles: int = 1,
    ) -> None:
        self.pointer = EntityLayer(rng, WIDTH, inputs) if actions.picks else None
        shape = (
            WIDTH if self.pointer else inputs,
            (math.prod(actions.unpicked) + dueling) * quantiles,
        )
        self.linear = Linear.new(rng, *shape, gain, noisy)
        self.actions, self.dueling, self.quantiles = actions, dueling, quantiles

    def __call__(self, features: Array, legal: Any, noise: Array | None, items: Any) -> Greedy:
        q = self.linear(self.pointer(items, features) if self.pointer else features, noise)
        returns = q.reshape(len(q), -1, self.quantiles)
        returns = dueling_values(returns) if self.dueling else returns
        q = returns.mean(-1) if self.quantiles > 1 else returns[..., 0]
        return Greedy.of(q, legal, self.actions)._replace(returns=returns)
