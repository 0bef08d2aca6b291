"""Behaviour cloning: training on demonstrations alone, and measuring agreement with them."""

from typing import Any

import jax
import numpy as np

from hotlap.algos import imitation
from hotlap.algos.algorithm import Algorithm
from hotlap.compute.devices import Placement
from hotlap.core import schedules, seeds
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.roles import buffers
from hotlap.roles.actor import Actor
from hotlap.roles.learner import Learner
from hotlap.spaces.spec import Spec

_LEARNING_RATE = schedules.parse("linear(1e-3, 1e-4)")
_STEPS_FOR_A_GRADIENT = 4
"""Steps counted for each gradient step, for what depends on steps, such as DQN's target updates."""

_EPISODES_AT_ONCE = 32


def cloned(
    algo: Algorithm,
    spec: Spec,
    model: Any,
    demonstrations: Demonstrations,
    *,
    updates: int,
    envs: int,
    placement: Placement,
    seed: int,
) -> Any:
    """The model after this many gradient steps."""
    algo = imitation.while_cloning(algo)
    batches = buffers.of_dataset(algo, model, spec, demonstrations, envs)
    learner = Learner(algo, model, placement, batches, seeds.generator(seed, "clone"))
    rates = {name: schedules.parse(rate).start for name, rate in algo.rates().items()}
    while learner.updates < updates:
        batches.steps = _STEPS_FOR_A_GRADIENT * learner.updates
        rate = _LEARNING_RATE.at(learner.updates, (0, updates))
        learner.learn(rates | {"imitation": 1, "learning_rate": rate, "critic_learning_rate": rate})
    return jax.device_get(learner.model)


def greedy_actions(algo: Algorithm, model: Any, demonstrations: Demonstrations) -> np.ndarray:
    """The model's greedy action at each step of the demonstrations."""
    size = min(len(demonstrations.starts), _EPISODES_AT_ONCE)
    actor, best = Actor(algo, model, np.random.default_rng(0), size), demonstrations.action * 0
    for first in range(0, len(demonstrations.starts), size):
        group = np.arange(first, first + size) % len(demonstrations.starts)
        starts, lengths = demonstrations.starts[group], demonstrations.lengths[group]
        actor.reset()
        for time in range(lengths.max()):
            step = demonstrations.steps(numbers := starts + np.minimum(time, lengths - 1))
            going = time < lengths
            best[numbers[going]] = actor.act(step.observation, step.mask, None)[going]
    return best


def nearness(spec: Spec, chosen: np.ndarray, taught: np.ndarray) -> dict[str, float]:
    """`agreement` is the share of steps in which every choice is the same.

    `error` is the mean distance of a continuous dimension, in halves of its range.
    """
    count, gaps = len(spec.actions.choices), np.abs(chosen - taught)
    found = {"agreement": float((gaps[:, :count] == 0).all(1).mean())} if count else {}
    return found | ({"error": float(gaps[:, count:].mean())} if spec.actions.dimensions else {})
