"""The gradient loop of the algorithms that learn from rollouts."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.across import Across
from hotlap.algos.algorithm import Algorithm, Metrics, Rates, Rollouts, State, Updated
from hotlap.envs.base import Rollout


def minibatch(samples: Any, indices: Array) -> Any:
    """The samples at `indices`. Those at -1 do not count."""
    batch = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), samples)
    present = (indices >= 0).reshape(-1, *[1] * (batch.valid.ndim - 1))
    return batch._replace(valid=batch.valid & present)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicy(Algorithm):
    """Learns from each rollout once: `measure`, `begin`, `prepare`, gradient steps, `finish`."""

    def data(self) -> Rollouts:
        return Rollouts(self.rollout_length, self.waits_for_episodes)

    def update_noise(self, rng: np.random.Generator, model: Any, size: int) -> np.ndarray:
        return self.minibatches(rng, size)

    def update(
        self, state: State, batch: Rollout, noise: Array, rates: Rates, across: Across
    ) -> Updated:
        state, statistics = self.measure(state, batch)
        state = self.begin(state, statistics := across.pool(statistics))
        samples, rollout_metrics = self.prepare(state, batch)

        @jax.jit  # So that one trace serves both the metrics' names and the loop.
        def gradients(state: State, indices: Array) -> tuple[Any, Metrics]:
            chosen = minibatch(samples, indices)
            return across.mean(self.gradients(state, chosen, rates)[:2], chosen.valid.sum())

        def step(state: State, indices: Array) -> tuple[State, Any, Metrics]:
            grads, metrics = gradients(state, indices)
            if (stop := self.should_stop(metrics)) is None:
                return self.apply(state, grads, rates), np.False_, metrics
            return (
                jax.lax.cond(stop, lambda: state, lambda: self.apply(state, grads, rates)),
                stop,
                metrics,
            )

        zeros = jax.tree.map(jnp.zeros_like, gradients.eval_shape(state, noise[0])[1])

        def unless_stopped(loop: tuple[State, Any], indices: Array) -> Any:
            state, stopped = loop
            if self.should_stop(zeros) is None:
                state, stop, metrics = step(state, indices)
            else:
                state, stop, metrics = jax.lax.cond(
                    stopped, lambda: (*loop, zeros), lambda: step(state, indices)
                )
            return (state, stop), (~stopped, metrics)

        (state, stopped), (ran, rows) = jax.lax.scan(unless_stopped, (state, np.False_), noise)
        metrics = {name: row.sum() / ran.sum() for name, row in rows.items()}
        metrics |= across.mean(rollout_metrics, batch.valid.sum())
        return Updated(self.finish(state, statistics), ran.sum() - stopped, metrics)

    @property
    @abc.abstractmethod
    def rollout_length(self) -> int: ...

    @property
    def waits_for_episodes(self) -> bool:
        """Whether each column of a rollout is one episode, padded with steps that do not count."""
        return False

    @abc.abstractmethod
    def minibatches(self, rng: np.random.Generator, envs: int) -> np.ndarray:
        """For each gradient step, a row of indices into the samples. -1 pads a short row."""

    def measure(self, state: State, rollout: Rollout) -> tuple[State, Any]:
        """The state with its `local` moved on, and a pytree of the rollout's own `Moments`."""
        return state, None

    def begin(self, state: State, statistics: Any) -> State:
        """Take in the statistics, of this rollout or of several workers', before the update."""
        return state

    @abc.abstractmethod
    def prepare(self, state: State, rollout: Rollout) -> tuple[Any, Metrics]:
        """The samples: a NamedTuple of arrays, in which `valid` says which of them count."""

    def should_stop(self, metrics: Metrics) -> Array | None:
        """Whether to drop this gradient step and the rollout's others. None means never."""
        return None

    def finish(self, state: State, statistics: Any) -> State:
        return state
