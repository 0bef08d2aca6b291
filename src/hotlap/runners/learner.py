"""An algorithm's state on its device, and the compiled calls that improve it."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.agents.devices import Place
from hotlap.algos.base import Algorithm, Metrics, State
from hotlap.runs.checkpoints import Arrays, fill, name_arrays

Update = Callable[..., tuple[State, Any, Metrics]]
"""`update(algo, part, state, rates, *data)` gives the new state, its gradient steps and metrics."""


class Part(NamedTuple):
    """The leaves and metrics that one compiled call computes: those under `prefixes`, or else
    all the others. The compiler drops whatever they do not depend on."""

    prefixes: tuple[str, ...] = ()
    inside: bool = False

    def owns(self, path: str) -> bool:
        return self.inside == f"{path}.".startswith(self.prefixes)

    def advance(self, old: State, new: State) -> State:
        """`old`, with this part's leaves taken from `new`."""
        owned = iter(self.owned(old))
        return jax.tree.map(lambda before, after: after if next(owned) else before, old, new)

    def owned(self, state: State) -> list[bool]:
        paths = (path for path, _ in jax.tree.leaves_with_path(state))
        return [self.owns(jax.tree_util.keystr(p, simple=True, separator=".")) for p in paths]

    def metrics(self, metrics: Metrics) -> Metrics:
        return {name: value for name, value in metrics.items() if self.owns(name)}


class Learner:
    """Where an algorithm has an independent part, a second thread trains it.

    A small network's products are too short to share between threads, but a whole update is not.
    """

    model: Any
    _leaves: list[Any]
    _structure: Any
    _model_structure: Any

    def __init__(self, algo: Algorithm, model: Any, envs: int, place: Place) -> None:
        self._algo, self._device = algo, place.device
        self._rate_names = tuple(algo.rates())
        self._set(_init(algo, jax.device_put(model, place.device), envs))
        names = tuple(f"{name}." for name in algo.independent_part) if place.threads > 1 else ()
        self._parts = [Part(names), Part(names, inside=True)] if names else [Part()]
        self._pool = ThreadPoolExecutor(len(self._parts), "hotlap-learner")

    def compile(self, update: Update, *data: Any) -> None:
        """Compile now, for data of these shapes. Nothing is compiled later."""
        rates = np.zeros(len(self._rate_names), np.float32)
        arguments = self._structure, self._leaves, rates, data
        # Each part compiles in the background while the next is traced.
        compiling = [
            self._pool.submit(_flat_update.lower(update, self._algo, part, *arguments).compile)
            for part in self._parts
        ]
        self._calls = [
            (compiled.result(), np.flatnonzero(part.owned(self._state())).tolist())
            for part, compiled in zip(self._parts, compiling, strict=True)
        ]

    def learn(self, rates: Mapping[str, float], *data: Any) -> tuple[int, dict[str, float]]:
        """The number of gradient steps taken, and their metrics."""
        before, leaves = self._leaves, self._leaves.copy()
        values = np.array([rates[name] for name in self._rate_names], np.float32)

        def run(call: Any, positions: list[int]) -> dict[str, float]:
            changed, scalars, names = call(before, values, data)
            for position, leaf in zip(positions, changed, strict=True):
                leaves[position] = leaf
            return dict(zip(names, np.asarray(scalars).tolist(), strict=True))

        others = [self._pool.submit(run, *call) for call in self._calls[1:]]
        metrics = run(*self._calls[0])
        for other in others:
            metrics |= other.result()
        self._leaves = leaves
        self.model = self._model_structure.unflatten(leaves[: self._model_structure.num_leaves])
        return int(metrics.pop("updates")), metrics

    def save(self) -> Arrays:
        """All but the model."""
        return name_arrays(self._state()._replace(model=None))

    def restore(self, arrays: Arrays) -> None:
        self._set(fill(self._state()._replace(model=None), arrays)._replace(model=self.model))

    def _state(self) -> State:
        return self._structure.unflatten(self._leaves)

    def _set(self, state: State) -> None:
        state = jax.device_put(state, self._device)
        self._leaves, self._structure = jax.tree.flatten(state)
        self.model, self._model_structure = state.model, jax.tree.structure(state.model)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _init(algo: Algorithm, model: Any, envs: int) -> State:
    return algo.init(model, envs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _flat_update(
    update: Update,
    algo: Algorithm,
    part: Part,
    structure: Any,
    leaves: list[Any],
    rates: Any,
    data: Any,
) -> tuple[list[Any], Any, dict[str, None]]:
    """Every array that crosses into or out of XLA costs microseconds, so scalars cross as one."""
    named = dict(zip(algo.rates(), rates, strict=True))
    state, count, metrics = update(algo, part, structure.unflatten(leaves), named, *data)
    metrics = dict(sorted(part.metrics({**metrics, "updates": count}).items()))
    pairs = zip(jax.tree.leaves(state), part.owned(state), strict=True)
    changed = [leaf for leaf, owned in pairs if owned]
    return changed, jnp.array(list(metrics.values()), jnp.float32), dict.fromkeys(metrics)
