"""A pytree's arrays: by name, to be stored; and packed, to be passed to a compiled call."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.core.errors import UsageError

Arrays = dict[str, np.ndarray]

_SMALL = 10_000
"""An array with fewer entries costs less to copy than to pass on its own."""


def names(tree: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def name_arrays(tree: Any) -> Arrays:
    """The leaves of a pytree, each under its path."""
    pairs = zip(names(tree), jax.tree.leaves(tree), strict=True)
    return {name: np.asarray(leaf, order="C") for name, leaf in pairs}


def fill(template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """`template` with its leaves taken from `arrays`, which must match them one for one."""
    wanted = dict(zip(names(template), jax.tree.leaves(template), strict=True))
    # A user's network that was built while JAX had 64 bits switched on has such weights.
    arrays = {k: x.astype(np.float32) if x.dtype == np.float64 else x for k, x in arrays.items()}
    for name in [*wanted, *arrays]:
        saved, needed = (
            f"{tree[name].dtype}{list(tree[name].shape)}" if name in tree else "absent"
            for tree in (arrays, wanted)
        )
        if saved != needed:
            raise UsageError(
                f"The saved weights do not fit this network: {name} is {saved} in the checkpoint "
                f"and {needed} here. Use the network and the settings that they were trained with."
            )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])


class Packing(NamedTuple):
    """A layout of a pytree in a few arrays ("packs"), which are cheaper to pass than its leaves.

    Small leaves of one group and dtype share a vector, and each large leaf is a pack by itself.
    Packs are in the order of their first leaves, so a prefix of a tree packs as it does in the
    whole.
    """

    structure: Any
    groups: tuple[Any, ...]
    """The group of each pack."""
    spots: tuple[tuple[int, int | None, tuple[int, ...]], ...]
    """For each leaf: its pack, where in the vector it starts, and its shape."""

    @classmethod
    def of(cls, tree: Any, group_of: Callable[[str], Hashable]) -> "Packing":
        """`group_of` is given a leaf's path."""
        leaves, structure = jax.tree.flatten(tree)
        sizes: dict[tuple[Any, Any], int] = {}
        spots = []
        for name, leaf in zip(names(tree), leaves, strict=True):
            small = leaf.size < _SMALL
            key = group_of(name), str(leaf.dtype) if small else name
            start = sizes.setdefault(key, 0)
            sizes[key] += leaf.size
            spots.append((list(sizes).index(key), start if small else None, leaf.shape))
        return cls(structure, tuple(group for group, _ in sizes), tuple(spots))

    def pack(self, tree: Any, xp: Any = np) -> list[Any]:
        members: list[list[Any]] = [[] for _ in self.groups]
        for leaf, (pack, start, _) in zip(jax.tree.leaves(tree), self.spots, strict=True):
            members[pack].append(leaf if start is None else xp.asarray(leaf).ravel())
        return [parts[0] if len(parts) == 1 else xp.concatenate(parts) for parts in members]

    def unpack(self, packs: Sequence[Any]) -> Any:
        return self.structure.unflatten(
            packs[pack]
            if start is None
            else packs[pack][start : start + math.prod(shape)].reshape(shape)
            for pack, start, shape in self.spots
        )


def copied(array: Any) -> Any:
    """A copy, on the same device as the array or on the host."""
    is_placed = isinstance(array, jax.Array)
    return jax.device_put(array, array.sharding, may_alias=False) if is_placed else np.array(array)


def join_axes(tree: Any) -> Any:
    """Merge the first two axes of every leaf."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
