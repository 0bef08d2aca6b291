"""For physics engines: pruning the state, domain randomisation, and cameras."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from hotlap.compute.arrays import names
from hotlap.core.errors import UsageError, described
from hotlap.envs.kinds import layers

Leaves = dict[str, Any]
"""Some of a pytree's arrays, by their paths."""


def leaves_of(tree: Any) -> Leaves:
    return dict(zip(names(tree), jax.tree.leaves(tree), strict=True))


def with_leaves(tree: Any, leaves: Leaves) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), (leaves_of(tree) | leaves).values())


def read_by(step: Callable[[Any], tuple[Any, Any]], state: Any) -> set[str]:
    """The arrays of a state that any later result depends on. `step` gives a state and a result.

    An engine recomputes most of its arrays at every step. If those are not stored, the compiler
    drops much of a step, and most of a reset.
    """
    traced, (after, result) = jax.make_jaxpr(step, return_shape=True)(state)
    read: set[str] = set()
    while True:
        wanted = [name in read for name in names(after)] + [True] * len(jax.tree.leaves(result))
        used = dce_jaxpr(traced.jaxpr, wanted)[1]
        if read == (read := {x for x, is_used in zip(names(state), used, strict=True) if is_used}):
            return read


def without_dead_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` without its dead code, which each `vmap` would otherwise have to trace."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = dce_jaxpr(traced.jaxpr, True, instantiate=True)[0]
    results = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def shared_by_warp(state: Any) -> set[str]:
    """The arrays that Warp shares across the batch. They hold contacts, which each step redoes."""
    fields = getattr(sys.modules.get("mujoco.mjx.warp.types"), "DATA_NON_VMAP", ())
    shared = {k: x for k, x in leaves_of(state).items() if k.partition("_impl.")[2] in fields}
    if any("cdof_tri" in name and array.size for name, array in shared.items()):
        raise UsageError("Hotlap cannot run Warp with sleeping bodies or nvmax. Leave those out.")
    return set(shared)


def worlds_rendered(env: Any) -> int | None:
    """The batch size that the environment's cameras are built for, if it has any."""
    parts = getattr(layers(env)[-1], "__dict__", {}).values()
    return next((x.nworld for x in parts if type(x).__name__ == "RenderContext"), None)


def in_batches_of(worlds: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """Warp's renderer gives the right shapes only directly inside a `vmap` of this size."""

    def padded(size: int, is_batched: Any, *arguments: Any) -> Any:
        if size > worlds:
            raise UsageError(f"The cameras have nworld={worlds}, so they cannot film {size} envs.")

        def pad(x: Any, has_rows: bool) -> Any:
            return (x if has_rows else x[None])[jnp.arange(worlds) % (size if has_rows else 1)]

        results = jax.vmap(function)(*jax.tree.map(pad, list(arguments), is_batched))
        return jax.tree.map(lambda x: x[:size], results), jax.tree.map(lambda _: True, results)

    @jax.custom_batching.custom_vmap
    def one(*arguments: Any) -> Any:
        results, _ = padded(1, jax.tree.map(lambda _: False, list(arguments)), *arguments)
        return jax.tree.map(lambda x: x[0], results)

    one.def_vmap(padded)
    return one


class Randomiser:
    """An environment's `domain_randomize(model, keys)`, which gives models and their `in_axes`."""

    def __init__(self, env: Any) -> None:
        self._function, self._env = env.domain_randomize, layers(env)[-1]
        self._attribute = "_mjx_model" if hasattr(self._env, "_mjx_model") else "sys"
        if not hasattr(self._env, self._attribute):
            raise UsageError("domain_randomize needs a model, in the attribute sys or _mjx_model.")
        self._usual, self._lock = getattr(self._env, self._attribute), threading.RLock()

    def draw(self, keys: Any) -> Leaves:
        """The model's arrays that the randomiser changes, with a row for each key."""
        drawn, usual = self._function(self._usual, keys), leaves_of(self._usual)
        try:
            models, axes = drawn
            if len({*map(jax.tree.structure, (models, self._usual))}) > 1:
                raise ValueError("It changed a part of the model that is not a JAX array.")
            changed = [name for name, x in leaves_of(models).items() if x is not usual[name]]
            pick = partial(_changes, changed, usual)
            return jax.vmap(pick, (axes,), axis_size=len(keys))(models)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"domain_randomize(model, keys) must give a model for each of the {len(keys)} "
                f"keys, and their in_axes. {described(error)}"
            ) from error

    @contextlib.contextmanager
    def using(self, changes: Mapping[str, Any]) -> Iterator[None]:
        """An environment reads its model from an attribute, so that is replaced while tracing."""
        with self._lock:
            setattr(self._env, self._attribute, with_leaves(self._usual, dict(changes)))
            try:
                yield
            finally:
                setattr(self._env, self._attribute, self._usual)


def _changes(changed: list[str], usual: Leaves, model: Any) -> Leaves:
    own = leaves_of(model)
    for name in changed:
        if jnp.shape(own[name]) != jnp.shape(usual[name]):
            raise ValueError(f"{name or 'The model'} has the wrong shape for its in_axes.")
    return {name: own[name] for name in changed}
