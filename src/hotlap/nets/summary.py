"""A short description of a model's layers, for the start of a run."""

import collections
from typing import Any

import jax

from hotlap.compute import arrays

_STATISTICS = ("normaliser", "returns")


def describe(model: Any) -> dict[str, str]:
    """For each network: its matrices as inputs x outputs, in order, and its number of weights."""
    networks: dict[str, list[Any]] = collections.defaultdict(list)
    for path, leaf in zip(arrays.names(model), jax.tree.leaves(model), strict=True):
        name = path.removeprefix("networks.").partition(".")[0]
        if not set(_STATISTICS) & set(path.split(".")):
            networks[name].append((path, leaf))
    if networks.keys() == {"actor"}:
        networks = {"network": networks["actor"]}
    lines = {}
    for name, leaves in networks.items():
        shapes = [leaf.shape for path, leaf in leaves if leaf.ndim > 1 and "spread" not in path]
        layers = ", ".join("x".join(map(str, shape)) for shape in shapes)
        lines[name] = f"{layers} ({sum(leaf.size for _, leaf in leaves):,} weights)"
    return lines
