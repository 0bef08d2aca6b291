"""Learning from rollouts: all the gradient steps on one are a single compiled call."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.base import Metrics, OnPolicy, Rates, Rollout, State
from hotlap.core import seeds
from hotlap.envs.base import Envs
from hotlap.runners.collector import Collector
from hotlap.runners.trainer import Advance
from hotlap.runs.checkpoints import fill, name_arrays


@functools.partial(jax.jit, static_argnums=0)
def update(
    algo: OnPolicy, state: State, rollout: Rollout, minibatches: Array, rates: Rates
) -> tuple[State, Array, Metrics]:
    """The new state, the number of gradient steps taken, and the means of their metrics."""
    state, samples, rollout_metrics = algo.prepare(state, rollout)

    def gradient_step(carry: tuple[State, Array], indices: Array) -> tuple[Any, Any]:
        state, stopped = carry
        batch = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), samples)
        batch = batch._replace(valid=batch.valid & (indices >= 0))
        grads, metrics, _ = algo.gradients(state, batch, rates)
        stop = algo.should_stop(metrics)
        if stop is None:
            state = algo.apply(state, grads, rates)
        else:
            stopped = stop
            state = jax.lax.cond(stop, lambda: state, lambda: algo.apply(state, grads, rates))
        return (state, stopped), metrics

    def go_on(loop: Any) -> Array:
        count, (_, stopped), _ = loop
        return (count < len(minibatches)) & ~stopped

    def body(loop: Any) -> Any:
        count, carry, totals = loop
        carry, metrics = gradient_step(carry, minibatches[count])
        return count + 1, carry, jax.tree.map(jnp.add, totals, metrics)

    start = state, jnp.array(False)
    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradient_step, start, minibatches[0])[1])
    count, (state, stopped), totals = jax.lax.while_loop(go_on, body, (0, start, totals))
    means = {name: total / count for name, total in totals.items()}
    return algo.finish(state, rollout), count - stopped, means | rollout_metrics


class OnPolicyTrainer:
    """Collects a rollout, and learns from it."""

    def __init__(self, algo: OnPolicy, model: Any, envs: Envs, seed: int, device: Any) -> None:
        self._algo, self._size, self._device = algo, envs.size, device
        self._collector = Collector(algo, envs, seed)
        self._rng = seeds.generator(seed, "shuffle")
        init = jax.jit(algo.init, static_argnums=1)
        self._state = jax.device_put(init(jax.device_put(model, device), envs.size), device)
        shapes = self._collector.warm_up(self.model, algo.rollout_length)
        minibatches = algo.minibatches(np.random.default_rng(0), envs.size)
        rates = _as_arrays(dict.fromkeys(algo.rates(), 0.0))
        self._update = update.lower(algo, self._state, shapes, minibatches, rates).compile()

    @property
    def model(self) -> Any:
        return self._state.model

    def advance(self, rates: Mapping[str, float]) -> Advance:
        rollout, episodes = self._collector.collect(self.model, self._algo.rollout_length)
        minibatches = self._algo.minibatches(self._rng, self._size)
        self._state, updates, metrics = self._update(
            self._state, rollout, minibatches, _as_arrays(rates)
        )
        metrics = {name: float(value) for name, value in metrics.items()}
        return Advance(int(rollout.valid.sum()), int(updates), episodes, metrics)

    def save(self) -> dict[str, Any]:
        return {
            "algorithm": name_arrays(self._state._replace(model=None)),
            "random_state": self._rng.bit_generator.state,
            "collector": self._collector.save(),
        }

    def restore(self, saved: dict[str, Any], step: int) -> int:
        rest = fill(self._state._replace(model=None), saved["algorithm"])
        self._state = jax.device_put(rest._replace(model=self.model), self._device)
        self._rng.bit_generator.state = saved["random_state"]
        return self._collector.restore(saved["collector"], step)


def _as_arrays(rates: Mapping[str, float]) -> dict[str, np.float32]:
    return {name: np.float32(value) for name, value in rates.items()}
