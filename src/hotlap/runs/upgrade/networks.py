"""The networks of formats 1 to 3, in which DQN, TD3 and SAC had a family of their own.

Each of its networks was an encoder with its own copy of the normaliser, and a list of layers. The
weights are in the same order as today, so Adam's flat moments need no change.
"""

import re
from typing import Any

import jax

from hotlap.compute import arrays
from hotlap.compute.arrays import Arrays, Packing
from hotlap.nets.model import Model
from hotlap.roles.state import packing_of

_ROOTS = {"": "networks.actor.", "actor.": "networks.actor.", "extra.": "extra.actor."}
_PATH = re.compile(
    r"(|actor\.|critics\.\d\.|extra\.|extra\.target\.(?:actor|critics\.\d|\d)\.)"
    r"(encoder|layers|pointer)\.(.+)"
)


def renamed(old: Arrays) -> Arrays:
    names = {name: _new_name(name, old) for name in old}
    return {new: old[name] for name, new in names.items() if new}


def _new_name(name: str, old: Arrays) -> str | None:
    """An array's new name, or None for a duplicate normaliser. A user's model keeps its names."""
    match = _PATH.fullmatch(name)
    if not match or f"{match[1]}layers.0.mean.weight" not in old:
        if any(other.endswith(".1.layers.0.mean.weight") for other in old):
            name = re.sub(r"^optimiser\.critics", "optimiser.critic", name)
        return re.sub(r"^((networks|extra)\.actor\.head\.linear)\.mean", r"\1", name)
    root, part, rest = match.groups()
    new = _ROOTS.get(root) or re.sub("^critic", "networks.critic", root).replace(
        "critics", "critic"
    )
    if rest.startswith("normaliser."):
        return rest if root in ("", "actor.") else None
    if part == "encoder":
        return f"{new}torso.encoder." + re.sub(
            r"^(network\.images\.\d+)\.(?=spread)", r"\1.dense.", rest
        )
    if part == "pointer":
        return f"{new}head.pointer.{rest}"
    index, leaf = rest.replace("mean.", "").split(".", 1)
    if f"{root}layers.{int(index) + 1}.mean.weight" in old:
        return f"{new}torso.hidden.layers.{index}.{leaf}"
    return f"{new}head.linear.{leaf}" if root in ("", "extra.") else f"{new}head.{leaf}"


def repacked(packs: list[Any], model: Any) -> list[Any]:
    """Repack the weights of an earlier self-play policy of DQN, TD3 or SAC in today's order."""
    if not isinstance(model, Model):
        return packs
    leaves, order = dict(zip(arrays.names(model), jax.tree.leaves(model), strict=True)), []
    for branch in ["actor", *["critic.0", "critic.1"] * bool(model.networks.critic)]:
        own = [name for name in leaves if name.startswith(f"networks.{branch}.")]
        encoder = [name for name in own if ".torso.encoder." in name]
        order += encoder + [name for name in leaves if name.startswith("normaliser.")]
        order += own[len(encoder) :]
    old = Packing.of([leaves[name] for name in order], lambda _: None).unpack(packs)
    return packing_of(model, (), "model").pack(
        arrays.fill(model, dict(zip(order, old, strict=True)))
    )
