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
from hotlap.core import seeds
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode
from hotlap.runners.collector import Collector
from hotlap.runners.trainer import Advance


def update(
    algo: OnPolicy, part: Part, state: State, rates: Rates, rollout: Rollout, minibatches: Array
) -> Updated:
    state, samples, rollout_metrics = algo.prepare(state, rollout)

    @jax.jit  # So that one trace serves both the metrics' names and the loop.
    def gradients(state: State, count: Array) -> Gradients:
        indices = minibatches[count]
        batch = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), samples)
        return algo.gradients(state, batch._replace(valid=batch.valid & (indices >= 0)), rates)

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
    return Updated(algo.finish(state, rollout), count - stopped, means | rollout_metrics)


def collect_rollout(
    collector: Collector, length: int, rates: Mapping[str, float]
) -> tuple[Rollout, list[Episode]]:
    def stack(column: tuple[Any, ...]) -> Any:
        if isinstance(column[0], tuple):
            return tuple(np.array(leaves) for leaves in zip(*column, strict=True))
        return None if column[0] is None else np.array(column)

    carry = collector.carry
    steps, actions = zip(*collector.collect(length, rates), strict=True)
    columns = dict(zip(Step._fields, zip(*steps, strict=True), strict=True))
    stacked = {name: stack(columns[name]) for name in Rollout._fields if name in columns}
    episodes = [episode for step in steps for episode in step.episodes]
    return Rollout(**stacked, action=np.array(actions), carry=carry), episodes


class OnPolicyTrainer:
    """Collects a rollout, and learns from it."""

    def __init__(self, algo: OnPolicy, model: Any, envs: Envs, seed: int, place: Place) -> None:
        self._algo, self._size = algo, envs.size
        self._rng = seeds.generator(seed, "shuffle")
        self._learner = Learner(algo, model, envs.size, place)
        self._collector = Collector(algo, self.model, envs, seed)
        spec, shape = envs.spec, (algo.rollout_length, envs.size)
        observation, flags = spec.observations.zeros(*shape), np.zeros(shape, bool)
        example = Rollout(
            observation=observation,
            mask=spec.all_legal(*shape),
            reward=np.zeros(shape, np.float32),
            terminated=flags,
            truncated=flags,
            next_observation=observation,
            valid=flags,
            action=spec.actions.zeros(*shape),
            carry=self._collector.carry,
        )
        minibatches = algo.minibatches(np.random.default_rng(0), envs.size)
        self._learner.compile(update, algo.rates(), example, minibatches)

    @property
    def model(self) -> Any:
        return self._learner.model

    def advance(self, rates: Mapping[str, float]) -> Advance:
        self._collector.use(self._learner.weights)
        rollout, episodes = collect_rollout(self._collector, self._algo.rollout_length, rates)
        minibatches = self._algo.minibatches(self._rng, self._size)
        updates, metrics, _ = self._learner.learn(rates, rollout, minibatches)
        return Advance(int(np.count_nonzero(rollout.valid)), updates, episodes, metrics)

    def save(self) -> dict[str, Any]:
        return {
            "learner": self._learner.save(),
            "random_state": self._rng.bit_generator.state,
            "collector": self._collector.save(),
        }

    def restore(self, saved: dict[str, Any], step: int) -> int:
        self._learner.restore(saved["learner"])
        self._rng.bit_generator.state = saved["random_state"]
        return int(self._collector.restore(saved["collector"], step).sum())
