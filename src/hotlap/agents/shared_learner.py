"""An actor-critic's update, taken apart so that several processes can each do a share.

What passes between them is a few flat arrays: the packs of the state, a vector of gradients and
a vector of statistics.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from hotlap.agents import arrays, xla
from hotlap.agents.arrays import Arrays, Packing
from hotlap.algos.actor_critic import ActorCritic
from hotlap.algos.actor_critic_model import Statistics
from hotlap.algos.base import Metrics, Rollout, State
from hotlap.algos.samples import minibatch
from hotlap.nets import statistics

Packs = list[np.ndarray]

_WEIGHTS, _OTHER, _OPTIMISER = range(3)


class Gradient(NamedTuple):
    """`samples` is how many it is the mean of."""

    vector: np.ndarray
    samples: float
    metrics: dict[str, float]


def average(gradients: Sequence[Gradient]) -> Gradient:
    """The gradient of all their samples together."""
    if len(gradients) == 1:
        return gradients[0]
    total = sum(gradient.samples for gradient in gradients)
    shares = [(gradient.samples / max(total, 1), gradient) for gradient in gradients]
    metrics = {n: sum(s * g.metrics[n] for s, g in shares) for n in gradients[0].metrics}
    return Gradient(np.sum([s * g.vector for s, g in shares], axis=0), total, metrics)


class SharedLearner:
    """It keeps no state. Each process has one, and passes the packs to its methods."""

    def __init__(self, algo: ActorCritic, model: Any, device: Any) -> None:
        self._algo, self._device, self._rate_names = algo, device, tuple(algo.rates())
        with jax.default_device(device):
            self._first = jax.jit(lambda: algo.init(model, 1)._replace(local=None))()
        self._structure: Any = jax.tree.structure(self._first)
        self._model_structure: Any = jax.tree.structure(model)
        groups = [
            _WEIGHTS if name.startswith("model.networks.") else
            _OPTIMISER if name.startswith("optimiser.") else _OTHER
            for name in arrays.names(self._first)
        ]  # fmt: skip
        self._packing = Packing.of(jax.tree.leaves(self._first), groups)
        self._shapes = self.first_packs()
        self._gradients = _Vector(eqx.filter(model.networks, eqx.is_inexact_array))
        self._statistics = _Vector(Statistics(model.normaliser, model.returns))
        self._options = xla.options(jax.tree.leaves(model), device)
        self._compiled: dict[Callable[..., Any], Any] = {}

    # The state.

    def first_packs(self) -> Packs:
        return self._packing.pack(list(map(np.array, jax.tree.leaves(self._first))), np)

    @property
    def are_weights(self) -> list[bool]:
        """Which packs hold what gradient steps add to."""
        pairs = zip(self._packing.groups, self._shapes, strict=True)
        return [group == _WEIGHTS and pack.dtype.kind == "f" for group, pack in pairs]

    def for_workers(self, packs: Sequence[Any]) -> list[Any]:
        """All that it takes to work out a gradient: None stands for the optimiser's packs."""
        pairs = zip(self._packing.groups, packs, strict=True)
        return [None if group == _OPTIMISER else pack for group, pack in pairs]

    def weights(self, packs: Sequence[Any]) -> list[Any]:
        return self._packing.unpack(packs, self._model_structure.num_leaves)

    def model(self, packs: Sequence[Any]) -> Any:
        return self._model_structure.unflatten(jax.device_put(self.weights(packs), self._device))

    def save(self, packs: Packs) -> Arrays:
        """All but the model."""
        return arrays.name_arrays(self._state(packs)._replace(model=None))

    def restore(self, packs: Packs, saved: Arrays) -> Packs:
        state = self._state(packs)
        rest = arrays.fill(state._replace(model=None), saved)
        return self._packing.pack(jax.tree.leaves(rest._replace(model=state.model)), np)

    # A worker's side.

    def first_local(self, envs: int) -> Any:
        local = jax.eval_shape(lambda: self._algo.init(self._first.model, envs)).local
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), local)

    def measure(self, packs: Packs, local: Any, rollout: Rollout) -> tuple[Any, np.ndarray]:
        local, vector = self._call(self._measure, packs, local, rollout)
        return local, np.asarray(vector)

    def prepare(self, packs: Packs, rollout: Rollout) -> tuple[Any, Metrics]:
        return self._call(self._prepare, packs, rollout)

    def gradient(
        self, packs: Packs, prepared: Any, indices: np.ndarray, rates: Mapping[str, float]
    ) -> Gradient:
        return _read(*self._call(self._gradient, packs, prepared, indices, self._rates(rates)))

    def contribute(
        self,
        packs: Packs,
        local: Any,
        rollout: Rollout,
        indices: np.ndarray,
        rates: Mapping[str, float],
    ) -> tuple[Any, np.ndarray, Gradient]:
        """`measure`, `begin`, `prepare` and `gradient` in one call."""
        arguments = packs, local, rollout, indices, self._rates(rates)
        local, vector, gradient = self._call(self._contribute, *arguments)
        return local, np.asarray(vector), _read(*gradient)

    # The side that changes the state.

    def merge(self, vectors: Sequence[np.ndarray]) -> np.ndarray:
        """The statistics of several rollouts, as one."""
        return np.asarray(functools.reduce(functools.partial(self._call, self._merge), vectors))

    def begin(self, packs: Packs, seen: np.ndarray) -> Packs:
        return self._change(self._begin, packs, seen)

    def apply(self, packs: Packs, gradient: np.ndarray, rates: Mapping[str, float]) -> Packs:
        return self._change(self._apply, packs, gradient, self._rates(rates))

    def finish(self, packs: Packs, seen: np.ndarray) -> Packs:
        return self._change(self._finish, packs, seen)

    def absorb(
        self, packs: Packs, gradient: np.ndarray, seen: np.ndarray, rates: Mapping[str, float]
    ) -> Packs:
        """`begin`, `apply` and `finish` in one call."""
        return self._change(self._absorb, packs, gradient, seen, self._rates(rates))

    def blanks(self) -> tuple[np.ndarray, np.ndarray]:
        """A gradient and statistics of the right shapes."""
        return self._gradients.zeros(), self._statistics.zeros()

    # What is compiled.

    def _measure(self, packs: Packs, local: Any, rollout: Rollout) -> tuple[Any, Any]:
        state, seen = self._algo.measure(self._state(packs)._replace(local=local), rollout)
        return state.local, ravel_pytree(seen)[0]

    def _prepare(self, packs: Packs, rollout: Rollout) -> tuple[Any, Metrics]:
        return self._algo.prepare(self._state(packs), rollout)

    def _gradient(self, packs: Packs, prepared: Any, indices: Any, rates: Any) -> tuple[Any, Any]:
        batch = minibatch(prepared[0], indices)
        grads, metrics, _ = self._algo.gradients(self._state(packs), batch, self._named(rates))
        metrics = dict(sorted((metrics | prepared[1]).items()))
        numbers = jnp.array([batch.valid.sum(), *metrics.values()], jnp.float32)
        return jnp.concatenate([numbers, ravel_pytree(grads)[0]]), dict.fromkeys(metrics)

    def _contribute(self, packs: Packs, local: Any, rollout: Any, indices: Any, rates: Any) -> Any:
        local, seen = self._measure(packs, local, rollout)
        packs = self._begin(packs, seen)
        return local, seen, self._gradient(packs, self._prepare(packs, rollout), indices, rates)

    def _merge(self, first: Any, second: Any) -> Any:
        merged = statistics.merge(self._statistics.tree(first), self._statistics.tree(second))
        return ravel_pytree(merged)[0]

    def _begin(self, packs: Packs, seen: Any) -> Any:
        return self._pack(self._algo.begin(self._state(packs), self._statistics.tree(seen)))

    def _apply(self, packs: Packs, gradient: Any, rates: Any) -> Any:
        grads = self._gradients.tree(gradient)
        return self._pack(self._algo.apply(self._state(packs), grads, self._named(rates)))

    def _finish(self, packs: Packs, seen: Any) -> Any:
        return self._pack(self._algo.finish(self._state(packs), self._statistics.tree(seen)))

    def _absorb(self, packs: Packs, gradient: Any, seen: Any, rates: Any) -> Any:
        return self._finish(self._apply(self._begin(packs, seen), gradient, rates), seen)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function not in self._compiled:
            place = jax.sharding.SingleDeviceSharding(self._device)
            jitted = jax.jit(function, in_shardings=place, out_shardings=place)
            self._compiled[function] = jitted.lower(*arguments).compile(self._options)
        return self._compiled[function](*arguments)

    def _change(self, function: Callable[..., Any], *arguments: Any) -> Packs:
        return list(map(np.asarray, self._call(function, *arguments)))

    def _state(self, packs: Sequence[Any]) -> State:
        pairs = zip(packs, self._shapes, strict=True)
        whole = [jnp.zeros_like(shape) if pack is None else pack for pack, shape in pairs]
        return self._structure.unflatten(self._packing.unpack(whole))

    def _pack(self, state: State) -> list[Any]:
        return self._packing.pack(jax.tree.leaves(state))

    def _rates(self, rates: Mapping[str, float]) -> np.ndarray:
        return np.array([rates[name] for name in self._rate_names], np.float32)

    def _named(self, rates: Any) -> dict[str, Any]:
        return dict(zip(self._rate_names, rates, strict=True))


class _Vector:
    """The float leaves of pytrees that are shaped like `template`, end to end."""

    def __init__(self, template: Any) -> None:
        self._template = template

    def zeros(self) -> np.ndarray:
        return np.zeros(sum(leaf.size for leaf in jax.tree.leaves(self._template)), np.float32)

    def tree(self, vector: Any) -> Any:
        return ravel_pytree(self._template)[1](vector)


def _read(numbers: Any, names: Mapping[str, None]) -> Gradient:
    numbers = np.asarray(numbers)
    samples, *values = numbers[: 1 + len(names)].tolist()
    return Gradient(numbers[1 + len(names) :], samples, dict(zip(names, values, strict=True)))
