"""Networks over lists of entities, which work for any order and length of a list."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hotlap.nets.inputs import as_floats, float_shape
from hotlap.nets.layers import Linear, relu
from hotlap.spaces.entities import Entities

WIDTH = 64
_SUMMARY = 2 * WIDTH + 1

Items = Float[Array, "batch entity features"]
Present = Bool[Array, "batch entity 1"]
Features = Float[Array, "batch features"]


class EntityLayer(eqx.Module):
    """A dense layer on each entity and a shared context, whose product is computed only once."""

    own: Array | np.ndarray
    shared: Linear

    def __init__(self, rng: np.random.Generator, own: int, shared: int) -> None:
        # Initialised apart, so that both start with equal influence whatever their sizes.
        self.own = Linear.new(rng, own, WIDTH, gain=1.0).weight
        self.shared = Linear.new(rng, shared, WIDTH, gain=1.0)

    def __call__(self, items: Items, context: Features) -> Items:
        return relu(items @ self.own + self.shared(context)[:, None])


def _summary(items: Items, present: Present) -> Features:
    """Pool a list: the mean, maximum and log count. `items` are never negative, so 0 is padding."""
    items, count = jnp.where(present, items, 0), present.astype(jnp.float32).sum(1)
    return jnp.concatenate(
        [items.sum(1) / jnp.maximum(count, 1), items.max(1), jnp.log1p(count)], -1
    )


class ListEncoder(eqx.Module):
    """Two layers on each entity, as in Deep Sets (Zaheer et al., 2017).

    The first sees the rest of the observation too, and the second a summary of every list.
    """

    first: tuple[EntityLayer, ...]
    second: tuple[EntityLayer, ...]
    fields: tuple[Entities, ...] = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, fields: Sequence[Entities], rest: int) -> None:
        self.fields, wider = tuple(fields), rest + len(fields) * _SUMMARY
        self.first = tuple(EntityLayer(rng, float_shape(f)[0], rest + len(fields)) for f in fields)
        self.second = tuple(EntityLayer(rng, WIDTH, wider) for _ in fields)

    @property
    def size(self) -> int:
        return len(self.fields) * _SUMMARY

    def __call__(
        self, tables: Sequence[Array], rest: list[Features]
    ) -> tuple[list[Features], Items | None]:
        """Returns a summary of each list, and each entity's features in the list that is picked."""
        present = [table[..., :1] > 0 for table in tables]
        items = [
            jnp.where(here, as_floats(field, table), 0)
            for field, table, here in zip(self.fields, tables, present, strict=True)
        ]
        summaries = [jnp.log1p(here.astype(jnp.float32).sum(1)) for here in present]
        for layers in self.first, self.second:
            context = jnp.concatenate([*rest, *summaries], -1)
            items = [layer(x, context) for layer, x in zip(layers, items, strict=True)]
            summaries = list(map(_summary, items, present))
        picked = (x for x, field in zip(items, self.fields, strict=True) if field.picked)
        return summaries, next(picked, None)
