"""Networks for the benchmarks."""

import equinox as eqx
import jax.numpy as jnp


def left_to_xla(shape, key):
    """The native compiler has no sine."""
    return eqx.nn.Lambda(jnp.sin)
