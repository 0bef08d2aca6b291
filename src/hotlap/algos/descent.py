"""A gradient step for each minibatch of a rollout, by one learner or by several together."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.records import ALONE, Across, Metrics, Rates, State, Updated

Loop = tuple[State, Any]
"""The state, and whether the rollout's further gradient steps are dropped."""


def descend(
    algo: Any, state: State, samples: Any, minibatches: Array, rates: Rates, across: Across
) -> Updated:
    """The metrics are this learner's own, as means over the steps that ran."""

    def epoch(loop: Loop, minibatches: Array) -> Any:
        (state, stopped), rows = _steps(algo, loop, samples, minibatches, rates, ALONE)
        return (_averaged(state, across), stopped), rows

    if across.by_epoch:
        epochs = minibatches.reshape(algo.n_epochs, -1, len(minibatches[0]))
        loop, (ran, rows) = jax.lax.scan(epoch, (state, np.False_), epochs)
    else:
        loop, (ran, rows) = _steps(algo, (state, np.False_), samples, minibatches, rates, across)
    metrics = {name: row.sum() / ran.sum() for name, row in rows.items()}
    return Updated(loop[0], ran.sum() - loop[1], metrics)


def _steps(
    algo: Any, loop: Loop, samples: Any, minibatches: Array, rates: Rates, across: Across
) -> tuple[Loop, tuple[Array, Metrics]]:
    @jax.jit  # So that one trace serves both the metrics' names and the loop.
    def gradients(state: State, indices: Array) -> tuple[Any, Metrics, Metrics]:
        chosen = across.split(algo.minibatch(state, samples, indices))
        grads, own, _ = algo.gradients(state, chosen, rates)
        grads, metrics = across.mean((grads, own), chosen.valid.sum())
        return grads, metrics, own

    def step(state: State, indices: Array) -> tuple[State, Any, Metrics]:
        grads, metrics, own = gradients(state, indices)
        if (stop := algo.should_stop(metrics)) is None:
            return algo.apply(state, grads, rates), np.False_, own
        return jax.lax.cond(stop, lambda: state, lambda: algo.apply(state, grads, rates)), stop, own

    zeros = jax.tree.map(jnp.zeros_like, gradients.eval_shape(loop[0], minibatches[0])[2])

    def unless_stopped(loop: Loop, indices: Array) -> Any:
        state, stopped = loop
        if algo.should_stop(zeros) is None:
            state, stop, metrics = step(state, indices)
        else:
            state, stop, metrics = jax.lax.cond(
                stopped, lambda: (*loop, zeros), lambda: step(state, indices)
            )
        return (state, stop), (~stopped, metrics)

    return jax.lax.scan(unless_stopped, loop, minibatches)


def _averaged(state: State, across: Across) -> State:
    """With the mean of all the learners' weights and Adam's moments: local SGD (Stich, 2019)."""
    own, counts = eqx.partition((state.model.networks, state.optimiser), eqx.is_inexact_array)
    networks, optimiser = eqx.combine(across.mean(own, jnp.int32(1)), counts)
    return state._replace(model=state.model._replace(networks=networks), optimiser=optimiser)
