"""Typed keys and 64-bit numbers as 32-bit words, which any program and any checkpoint can hold."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute.traces import is_key


def split(value: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Cast `value` to the shape and type of `like`, and split it into words."""
    if is_key(like):
        return jax.random.key_data(value)
    value = jnp.broadcast_to(value, like.shape).astype(like.dtype)
    return value[..., None].view(np.uint32) if like.dtype.itemsize > 4 else value


def join(words: Any, like: jax.ShapeDtypeStruct) -> Any:
    """The inverse of `split`, for NumPy or JAX arrays with any leading axes."""
    if is_key(like):
        return jax.random.wrap_key_data(words, dtype=like.dtype)
    return words.view(like.dtype)[..., 0] if like.dtype.itemsize > 4 else words
