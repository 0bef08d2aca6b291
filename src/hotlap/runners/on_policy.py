"""Learning from rollouts: all the gradient steps on one are a single compiled call."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.agents.devices import Place
from hotlap.agents.learner import Learner, Part, Updated
from hotlap.algos.base import Gradients, OnPolicy, Rates, Rollout, State
from hotlap.algos.samples import minibatch
from hotlap.core import seeds
from hotlap.envs.base import Envs
from hotlap.runners.rollouts import open_rollouts
from hotlap.runners.trainer import Advance, Trainer


def update(
    algo: OnPolicy, part: Part, state: State, rates: Rates, rollout: Rollout, minibatches: Array
) -> Updated:
    state, statistics = algo.measure(state, rollout)
    state = algo.begin(state, statistics)
    samples, rollout_metrics = algo.prepare(state, rollout)

    @jax.jit  # So that one trace serves both the metrics' names and the loop.
    def gradients(state: State, count: Array) -> Gradients:
        return algo.gradients(state, minibatch(samples, minibatches[count]), rates)

    def gradient_step(loop: Any) -> Any:
        count, stopped, state, totals = loop
        grads, metrics, _ = gradients(state, count)
        stop = algo.should_stop(metrics)
        if stop is None:
            state = part.advance(state, algo.apply(state, grads, rates))
        else:
            stopped = stop
            state = jax.lax.cond(stop, lambda: state, lambda: algo.apply(state, grads, rates))
        return count + 1, stopped, state, jax.tree.map(jnp.add, totals, part.metrics(metrics))

    first = np.int32(0)
    totals = jax.tree.map(jnp.zeros_like, part.metrics(gradients.eval_shape(state, first).metrics))
    count, stopped, state, totals = jax.lax.while_loop(
        lambda loop: (loop[0] < len(minibatches)) & ~loop[1],
        gradient_step,
        (first, np.False_, state, totals),
    )
    means = {name: total / count for name, total in totals.items()}
    return Updated(algo.finish(state, statistics), count - stopped, means | rollout_metrics)


class OnPolicyTrainer(Trainer):
    """Collects a rollout, and learns from it."""

    def __init__(self, algo: OnPolicy, model: Any, envs: Envs, seed: int, place: Place) -> None:
        self._algo, self._size = algo, envs.size
        self._rng = seeds.generator(seed, "shuffle")
        self._learner = Learner(algo, model, envs.size, place)
        self._rollouts = open_rollouts(algo, self.model, envs, seed)
        minibatches = algo.minibatches(np.random.default_rng(0), envs.size)
        self._learner.compile(update, algo.rates(), self._rollouts.blank(), minibatches)

    @property
    def model(self) -> Any:
        return self._learner.model

    def advance(self, rates: Mapping[str, float]) -> Advance:
        self._rollouts.collector.use(self._learner.weights)
        rollout, steps, episodes = self._rollouts.gather(rates)
        minibatches = self._algo.minibatches(self._rng, self._size)
        updates, metrics, _ = self._learner.learn(rates, rollout, minibatches)
        return Advance(steps, updates, episodes, metrics)

    def save(self) -> dict[str, Any]:
        return {
            "learner": self._learner.save(),
            "random_state": self._rng.bit_generator.state,
            "collector": self._rollouts.save(),
        }

    def restore(self, saved: dict[str, Any], step: int) -> int:
        self._learner.restore(saved["learner"])
        self._rng.bit_generator.state = saved["random_state"]
        return int(self._rollouts.restore(saved["collector"], step).sum())
