"""Random numbers for acting and learning, drawn by NumPy on the host and from a key on a device.

An algorithm asks its `rng` for noise by distribution and shape. On the host that is a NumPy
generator, since drawing inside a compiled call would double the cost of a small network's action.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.spaces.actions import Actions

_HUGE, _ZERO = np.float32(1e30), np.float32(0)
_BELOW_ONE = np.nextafter(1, 0)


class KeyedGenerator:
    """The methods of a NumPy generator that compiled code can use. Its numbers have 32 bits."""

    def __init__(self, key: Array) -> None:
        self._key, self._draws = key, 0

    def random(self, size: Any = (), dtype: Any = None) -> Array:
        return self.uniform(size=size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = ()) -> Array:
        return jax.random.uniform(self._next(), _shape(size, low, high), minval=low, maxval=high)

    def standard_normal(self, size: Any = (), dtype: Any = None) -> Array:
        return jax.random.normal(self._next(), _shape(size))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = ()) -> Array:
        return loc + scale * self.standard_normal(_shape(size, loc, scale))

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = ()) -> Array:
        return loc + scale * jax.random.gumbel(self._next(), _shape(size, loc, scale))

    def integers(self, low: Any, high: Any = None, size: Any = ()) -> Array:
        low, high = (0, low) if high is None else (low, high)
        return jax.random.randint(self._next(), _shape(size, low, high), low, high)

    def permutation(self, x: Any, axis: int = 0) -> Array:
        return jax.random.permutation(self._next(), x, axis)

    def permuted(self, x: Any, *, axis: int) -> Array:
        """By the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). JAX's own has to sort."""
        rows = jnp.moveaxis(x, axis, -1)
        count = np.uint32(rows.shape[-1])
        rounds = 2 * int(count).bit_length() + 8, *rows.shape[:-1], 1
        sums = self.integers(int(count), size=rounds).astype(np.uint32)

        def swap(places: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
            partners = jnp.where(places > drawn[0], count, 0) + drawn[0] - places
            return jnp.where(
                _coin(jnp.maximum(places, partners) ^ drawn[1]), partners, places
            ), None

        first = jnp.broadcast_to(jnp.arange(count, dtype=np.uint32), rows.shape)
        order, _ = jax.lax.scan(
            swap, first, (sums, jax.random.bits(self._next(), rounds, np.uint32))
        )
        return jnp.moveaxis(
            jnp.take_along_axis(rows, order, -1, mode="promise_in_bounds"), -1, axis
        )

    def _next(self) -> Array:
        self._draws += 1
        return jax.random.fold_in(self._key, self._draws)


Rng = np.random.Generator | KeyedGenerator


def _coin(bits: Array) -> Array:
    """The top bit of MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    return (bits ^ bits >> 13) * np.uint32(0xC2B2AE35) >> 31 == 1


def _shape(size: Any, *parameters: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(size, *map(np.shape, parameters))


def library_of(rng: Rng) -> Any:
    """The array library of the arrays that `rng` draws."""
    return jnp if type(rng) is KeyedGenerator else np


def for_policy(rng: Rng, actions: Actions, *batch: int) -> Any:
    """The noise that a `PolicyHead`'s distribution needs for `sample`."""
    if actions.discrete and not actions.picks:
        return _gumbel(rng, *batch, actions.size, max(actions.choices))
    normal = rng.standard_normal((*batch, actions.dimensions), np.float32)
    if not actions.choices:
        return normal
    gumbel = _gumbel(rng, *batch, sum(actions.choices))
    return library_of(rng).concatenate([gumbel, normal], axis=-1)


def _gumbel(rng: Rng, *shape: int) -> Any:
    """NumPy's `gumbel` takes its logarithms one at a time, which is four times slower."""
    if isinstance(rng, KeyedGenerator):
        return rng.gumbel(size=shape)
    return (-np.log(-np.log(np.minimum(1 - rng.random(shape), _BELOW_ONE)))).astype(np.float32)


def epsilon_greedy(rng: Rng, epsilon: Any, choices: int, *batch: int) -> Any:
    """Epsilon-greedy as additive noise, large enough to decide the argmax."""
    draws = rng.random((*batch, 1 + choices), np.float32)
    return library_of(rng).where(draws[..., :1] < epsilon, draws[..., 1:] * _HUGE, _ZERO)


def factorised(rng: Rng, *shape: int) -> Any:
    """For noisy layers (Fortunato et al., 2018)."""
    xp, normal = library_of(rng), rng.standard_normal(shape, np.float32)
    return xp.copysign(xp.sqrt(xp.abs(normal)), normal)
