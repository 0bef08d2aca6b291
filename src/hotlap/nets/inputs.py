"""Stored observations as the floats that a network reads."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.nets.layers import one_hot
from hotlap.spaces.entities import Entities
from hotlap.spaces.fields import Categories, Field, Grid, Planes

_EPSILON = 1e-4
"""Added to an image's variance, so that an image of one colour stays finite."""


def as_floats(field: Field, x: Array) -> Array:
    """Numbers as they are, categories one-hot, and planes from 0 to 1 with their channels last."""
    if isinstance(field, Categories):
        return one_hot(x, field.choices)
    if isinstance(field, Entities):
        rows, pairs = x.reshape(-1, x.shape[-1]), zip(field.parts, field.columns, strict=True)
        parts = [as_floats(part, rows[:, columns]) for part, columns in pairs]
        return jnp.concatenate(parts, -1).reshape(*x.shape[:2], -1)
    if not isinstance(field, Planes):
        return x.astype(jnp.float32)
    low, high = field.limits
    values = field.channels_last(x).astype(jnp.float32) - low
    scaled = (
        jnp.sign(values) * jnp.log1p(jnp.abs(values)) if field.unbounded else values / (high - low)
    )
    codes = np.arange(field.codes if isinstance(field, Grid) else 0, dtype=np.float32)
    if not len(codes):
        return scaled
    # The scaled value is kept too: it shows the codes' order, and values beyond the last code.
    hot = jnp.concatenate([values] * len(codes), -1) == np.repeat(codes, values.shape[-1])
    return jnp.concatenate([scaled, hot.astype(jnp.float32)], -1)


def as_vector(field: Field, x: Array) -> Array:
    """`as_floats`, flattened to one row for each observation. A list's entities are summed."""
    if isinstance(field, Entities):
        return jnp.where(x[..., :1] > 0, as_floats(field, x), 0).sum(1)
    return as_floats(field, x).reshape(len(x), -1)


def float_shape(field: Field) -> tuple[int, ...]:
    """The shape that `as_floats` gives for one observation, or for one entity of a list."""
    if isinstance(field, Planes):
        *sides, channels = field.channels_last(np.broadcast_to(0, field.stored_shape)).shape
        return *sides, channels * (1 + (field.codes if isinstance(field, Grid) else 0))
    if isinstance(field, Entities):
        return (sum(math.prod(float_shape(part)) for part in field.parts),)
    return (sum(field.choices),) if isinstance(field, Categories) else field.stored_shape


def standardised(images: Array) -> Array:
    """Standardise each image by its own mean and deviation, over all its pixels and channels."""
    axes = tuple(range(1, images.ndim))
    centred = images - images.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(axes, keepdims=True) + _EPSILON)
