"""Rules for JAX's random numbers, which are those of Threefry-2x32 (Salmon et al., 2011).

A key is one 64-bit element, so the rules that move or select elements work on keys too.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from hotlap.compute.native.elementwise import add, convert
from hotlap.compute.native.ir import KEY, Unsupported, Vector
from hotlap.compute.native.rules import Rules
from hotlap.compute.native.tensors import Expression, Shape, View

_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA


class Keys(Rules):
    def random_seed(self, _: Any, seed: View, *, impl: Any) -> Expression:
        return Expression(lambda x: _key(_word(x).like(0), _word(x)), [seed], seed.shape, KEY)

    def random_wrap(self, _: Any, x: View, *, impl: Any) -> Expression:
        words = [x.row(self._main, half, len(x.shape) - 1) for half in range(2)]
        return Expression(_key, words, x.shape[:-1], KEY)

    def random_unwrap(self, _: Any, x: View) -> View:
        return dataclasses.replace(x, shape=(*x.shape, 2), strides=(*x.strides, 4), dtype="uint32")

    def random_fold_in(self, results: Any, *pair: View) -> Expression:
        operands = [self._lowering.broadcast(x, results[0].shape) for x in pair]
        return Expression(_next_key, operands, results[0].shape, KEY)

    def random_split(self, _: Any, keys: View, *, shape: Shape) -> Expression:
        return Expression(_next_key, self._counted(keys, shape), (*keys.shape, *shape), KEY)

    def random_bits(self, results: Any, keys: View, *, bit_width: int, shape: Shape) -> Expression:
        def bits(key: Vector, count: Vector) -> Vector:
            first, second = _threefry(key, count)
            return convert(first.binary("xor", second), new_dtype=f"uint{bit_width}")

        return Expression(bits, self._counted(keys, shape), results[0].shape, f"uint{bit_width}")

    def _counted(self, keys: View, shape: Shape) -> list[View]:
        """The keys and a counter over `shape`, broadcast against each other."""
        if not jax.config.values.get("jax_threefry_partitionable", True):
            raise Unsupported("random numbers without jax_threefry_partitionable")
        counts = self._memory.constant(np.arange(math.prod(shape)).reshape(shape), "uint32")
        whole, outer, inner = (*keys.shape, *shape), len(keys.shape), len(shape)
        return [
            keys.with_axes([*range(outer), *[None] * inner], whole),
            counts.with_axes([*[None] * outer, *range(inner)], whole),
        ]


def _threefry(key: Vector, count: Vector) -> tuple[Vector, Vector]:
    words = [half.cast("trunc", "uint32") for half in (key, key.binary("lshr", 32))]
    words.append(words[0].binary("xor", words[1]).binary("xor", _PARITY))
    x, y = words[0], add(words[1], _word(count))
    for turn in range(1, 6):
        for distance in _ROTATIONS[(turn - 1) % 2]:
            x = add(x, y)
            y = y.call("fshl", y, distance).binary("xor", x)
        x, y = add(x, words[turn % 3]), add(add(y, words[(turn + 1) % 3]), turn)
    return x, y


def _next_key(key: Vector, count: Vector) -> Vector:
    return _key(*_threefry(key, count))


def _key(first: Vector, second: Vector) -> Vector:
    return second.cast("zext", KEY).binary("shl", 32).binary("or", first.cast("zext", KEY))


def _word(x: Vector) -> Vector:
    return convert(x, new_dtype="uint32")
