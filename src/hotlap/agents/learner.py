"""An algorithm's state on its device, and the compiled calls that improve it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.agents import arrays, xla
from hotlap.agents.arrays import Arrays, Packing
from hotlap.agents.devices import Place
from hotlap.algos.base import Algorithm, Metrics, State


class Updated(NamedTuple):
    state: State
    gradient_steps: Any
    metrics: Metrics
    errors: Any = ()
    """Those of each sample, if the caller needs them."""


Update = Callable[..., Updated]
"""`update(algo, part, state, rates, *data)`."""


class Part(NamedTuple):
    """The leaves and metrics that one compiled call computes.

    They are those under `prefixes`, or else all the others. The compiler drops the work that
    they do not depend on.
    """

    prefixes: tuple[str, ...] = ()
    inside: bool = False

    def owns(self, path: str) -> bool:
        return self.inside == f"{path}.".startswith(self.prefixes)

    def advance(self, old: State, new: State) -> State:
        """`old`, with this part's leaves taken from `new`."""
        owned = map(self.owns, arrays.names(old))
        return jax.tree.map(lambda before, after: after if next(owned) else before, old, new)

    def metrics(self, metrics: Metrics) -> Metrics:
        return {name: value for name, value in metrics.items() if self.owns(name)}


class _Recipe(NamedTuple):
    """All that decides what a compiled call does."""

    update: Update
    algo: Algorithm
    part: Part
    structure: Any
    packing: Packing
    rate_names: tuple[str, ...]

    @property
    def packs(self) -> list[int]:
        return [i for i, group in enumerate(self.packing.groups) if group == self.part.inside]


class Learner:
    """Where an algorithm has an independent part, a second thread trains it.

    A small network's products are too short to share between threads, but a whole update is not.
    """

    def __init__(self, algo: Algorithm, model: Any, envs: int, place: Place) -> None:
        self._algo, self.device = algo, place.device
        state = _init(algo, jax.device_put(model, place.device), envs)
        prefixes = tuple(f"{path}." for path in algo.independent_part) if place.threads > 1 else ()
        self._parts = [Part(prefixes), Part(prefixes, inside=True)] if prefixes else [Part()]
        self._options = xla.options(
            jax.tree.leaves(model), place.device, place.threads // len(self._parts)
        )
        self._pool = ThreadPoolExecutor(len(self._parts), "hotlap-learner")
        self._structure: Any = jax.tree.structure(state)
        self._model_structure: Any = jax.tree.structure(model)
        self._model_leaves = len(jax.tree.leaves(model))
        groups = [int(not self._parts[0].owns(name)) for name in arrays.names(state)]
        self._packing = Packing.of(jax.tree.leaves(state), groups)
        self._model_vectors = self._packing.vectors(self._model_leaves)
        self._packs = self._pack(state)

    @property
    def weights(self) -> list[Any]:
        """The model's leaves, at little cost. They last until the next `learn`."""
        packs = self._packs.copy()
        for index in self._model_vectors:
            packs[index] = np.array(packs[index])
        return self._packing.unpack(packs, self._model_leaves)

    @property
    def model(self) -> Any:
        """It lasts until the next `learn`."""
        return self._model_structure.unflatten(jax.device_put(self.weights, self.device))

    def compile(self, update: Update, rate_names: Iterable[str], *data: Any) -> None:
        """Compile now, for data of these shapes. Nothing is compiled later."""
        self._rate_names = names = tuple(rate_names)
        recipes = [
            _Recipe(update, self._algo, part, self._structure, self._packing, names)
            for part in self._parts
        ]
        # A lone call may write its results over its arguments. Two both read all of them.
        function = _in_place if len(recipes) == 1 else _side_by_side
        arguments = self._packs, np.zeros(len(names), np.float32), data
        # Each part compiles in the background while the next is traced.
        compiling = [
            self._pool.submit(function.lower(r, *arguments).compile, self._options) for r in recipes
        ]
        self._calls = [(c.result(), r.packs) for c, r in zip(compiling, recipes, strict=True)]

    def learn(
        self, rates: Mapping[str, float], *data: Any
    ) -> tuple[int, dict[str, float], np.ndarray]:
        """The number of gradient steps taken, their metrics, and the samples' errors, flat."""
        before, packs = self._packs, self._packs.copy()
        values = np.array([rates[name] for name in self._rate_names], np.float32)
        metrics: dict[str, float] = {}

        def run(call: Any, positions: list[int]) -> np.ndarray:
            changed, numbers, names = call(before, values, data)
            for position, pack in zip(positions, changed, strict=True):
                packs[position] = pack
            numbers = np.asarray(numbers)
            metrics.update(zip(names, numbers[: len(names)].tolist(), strict=True))
            return numbers[len(names) :]

        others = [self._pool.submit(run, *call) for call in self._calls[1:]]
        errors = run(*self._calls[0])
        for other in others:
            other.result()
        self._packs = packs
        return int(metrics.pop("updates")), dict(sorted(metrics.items())), errors

    def save(self) -> Arrays:
        """All but the model."""
        return arrays.name_arrays(self._state()._replace(model=None))

    def restore(self, saved: Arrays) -> None:
        state = self._state()
        rest = arrays.fill(state._replace(model=None), saved)
        self._packs = self._pack(rest._replace(model=state.model))

    def _state(self) -> State:
        return self._structure.unflatten(self._packing.unpack(list(map(np.array, self._packs))))

    def _pack(self, state: State) -> list[Any]:
        # Copies, because the compiled call will write over them.
        packs = self._packing.pack(list(map(np.array, jax.tree.leaves(state))), np)
        return jax.device_put(packs, self.device)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _init(algo: Algorithm, model: Any, envs: int) -> State:
    return algo.init(model, envs)


def _packed_update(
    recipe: _Recipe, packs: list[Any], rates: Any, data: Any
) -> tuple[list[Any], Any, dict[str, None]]:
    """Every array that crosses into or out of XLA costs microseconds, so few do."""
    update, algo, part, structure, packing, rate_names = recipe
    state = structure.unflatten(packing.unpack(packs))
    result = update(algo, part, state, dict(zip(rate_names, rates, strict=True)), *data)
    metrics = part.metrics({**result.metrics, "updates": result.gradient_steps})
    names = sorted(metrics)
    scalars = jnp.array([metrics[name] for name in names], jnp.float32)
    numbers = jnp.concatenate([scalars, jnp.asarray(result.errors, jnp.float32).ravel()])
    packs = packing.pack(jax.tree.leaves(result.state))
    return [packs[index] for index in recipe.packs], numbers, dict.fromkeys(names)


_in_place = jax.jit(_packed_update, static_argnums=0, donate_argnums=1)
_side_by_side = jax.jit(_packed_update, static_argnums=0)
