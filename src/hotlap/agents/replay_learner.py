"""Learning from replay, for a runner and for `hotlap.Agent` alike."""

import dataclasses
import functools
import math
import threading
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hotlap.agents.devices import Place
from hotlap.agents.learner import Learner, Part, Updated
from hotlap.algos.base import Rates, State
from hotlap.algos.off_policy import Batch, OffPolicy
from hotlap.core import machine, seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.envs.base import Step
from hotlap.envs.spec import Spec
from hotlap.replay.buffer import Replay, Shape
from hotlap.replay.layout import Layout


def shape_of(algo: OffPolicy, spec: Spec, envs: int) -> Shape:
    return Shape(Layout(spec), algo.buffer_size, algo.replay != "uniform", envs, algo.n_steps)


def fit_to_memory(algo: OffPolicy, spec: Spec, envs: int, given: Set[str]) -> OffPolicy:
    """Refuse a replay that would not fit. One whose size the user did not choose shrinks."""
    needed, usable = shape_of(algo, spec, envs).bytes, machine.usable_memory()
    if needed <= usable:
        return algo
    # Saving and resuming need room too.
    fits = int(float(f"{algo.buffer_size * usable / needed / 2.5:.2g}"))
    problem = (
        f"A replay of {algo.buffer_size:,} transitions needs {needed / 1e9:,.2f} GB, "
        f"and {usable / 1e9:,.2f} GB of memory is free."
    )
    if "buffer_size" in given or not fits:
        raise UsageError(
            f"{problem} Use --set buffer_size={fits} or less. One that was saved cannot shrink."
        )
    terminal.say(f"{problem} It will hold {fits:,}.")
    return dataclasses.replace(algo, buffer_size=fits)


@functools.cache
def _updater(layout: Layout) -> Any:
    def update(algo: OffPolicy, part: Part, state: State, rates: Rates, *batches: Any) -> Updated:
        def gradient_step(state: State, row: Any) -> tuple[State, Any]:
            arrays, weight, noise = row
            batch = Batch(layout.unpack(arrays), weight, noise)
            grads, metrics, errors = algo.gradients(state, batch, rates)
            return part.advance(state, algo.apply(state, grads, rates)), (metrics, errors)

        count = len(batches[0][0])
        state, (metrics, errors) = jax.lax.scan(
            gradient_step, algo.prepare(state, rates), batches, unroll=count == 1
        )
        means: dict[str, Array] = {name: values.mean() for name, values in metrics.items()}
        return Updated(state, count, means, () if algo.replay == "uniform" else errors)

    return update


class ReplayLearner:
    """Takes steps in, and takes as many gradient steps as they have earned.

    One thread may `observe` while another learns. `lock` guards the replay and the counts.
    """

    def __init__(
        self, algo: OffPolicy, spec: Spec, model: Any, envs: int, seed: int, place: Place
    ) -> None:
        self._algo, self._shapes, shape = algo, model, shape_of(algo, spec, envs)
        self._rng = seeds.generator(seed, "shuffle")
        self.lock = threading.RLock()
        self.replay = Replay(shape, algo.gamma)
        self.learner = Learner(algo, model, envs, place)
        self.steps = self.updates = self.owed = self._learned_at = 0
        # One compiled call takes the gradient steps that a step of every environment earns.
        self.per_call = count = algo.gradient_steps * max(envs // algo.train_freq, 1)
        self.learner.compile(
            _updater(shape.layout),
            [*algo.rates(), *algo.elapsed(0, 0)],
            shape.layout.zeros(count, algo.batch_size),
            np.zeros((count, algo.batch_size), np.float32) if algo.replay == "per" else None,
            algo.update_noise(np.random.default_rng(0), model, count),
        )

    @property
    def warming_up(self) -> bool:
        return self.steps < self._algo.learning_starts

    @property
    def is_due(self) -> bool:
        return self.owed >= self.per_call and len(self.replay.storage) > 0

    def observe(self, steps: Sequence[Step], actions: Sequence[np.ndarray]) -> None:
        algo = self._algo
        with self.lock:
            self.replay.add(steps, actions)
            before = max(self.steps, algo.learning_starts)
            self.steps += int(np.count_nonzero([step.valid for step in steps]))
            if self.steps > before:
                turns = self.steps // algo.train_freq - before // algo.train_freq
                self.owed += turns * algo.gradient_steps

    def learn(self, rates: Mapping[str, float]) -> tuple[int, dict[str, float]]:
        """The number of gradient steps taken, and the metrics of the last call."""
        before = self.updates
        metrics: dict[str, float] = {}
        while self.is_due and all(map(math.isfinite, metrics.values())):
            metrics = self.learn_once(rates)
        return self.updates - before, metrics

    def learn_once(self, rates: Mapping[str, float]) -> dict[str, float]:
        """One compiled call, which has to be due."""
        algo, count = self._algo, self.per_call
        with self.lock:
            beta, step = rates.get("priority_beta"), self.steps
            sample = self.replay.sample(self._rng, count, algo.batch_size, beta)
        _, metrics, errors = self.learner.learn(
            {**rates, **algo.elapsed(self._learned_at, step)},
            sample.arrays,
            sample.weights,
            algo.update_noise(self._rng, self._shapes, count),
        )
        with self.lock:
            self._learned_at, self.owed, self.updates = (
                step,
                self.owed - count,
                self.updates + count,
            )
            # The caller finds a divergence in the metrics. The priorities stay usable.
            if errors.size and np.isfinite(errors).all():
                self.replay.prioritize(sample, algo.priorities(errors).reshape(count, -1))
        return metrics

    def save(self) -> dict[str, Any]:
        """All but the model."""
        return self.save_progress() | {"replay": self.replay.save()}

    def save_progress(self) -> dict[str, Any]:
        """A copy of all but the model and the replay."""
        return {
            "counts": [self.steps, self.updates, self.owed, self._learned_at],
            "random_state": self._rng.bit_generator.state,
            "learner": self.learner.save(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self.updates, self.owed, self._learned_at = saved["counts"]
        self._rng.bit_generator.state = saved["random_state"]
        self.learner.restore(saved["learner"])
        self.replay.restore(saved["replay"])
