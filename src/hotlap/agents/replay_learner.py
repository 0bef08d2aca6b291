"""Learning from replay, for a runner and for `hotlap.Agent` alike."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hotlap.agents.devices import Place
from hotlap.agents.learner import Learner, Part, Updated
from hotlap.algos.base import Rates, State
from hotlap.algos.off_policy import Batch, OffPolicy
from hotlap.core import seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.envs.base import Step
from hotlap.envs.spec import Spec
from hotlap.replay import buffer
from hotlap.replay.buffer import Replay
from hotlap.replay.storage import Layout
from hotlap.replay.windows import Windows


def fit_to_memory(algo: OffPolicy, spec: Spec, given: Set[str]) -> OffPolicy:
    """Refuse a replay that would not fit. One whose size the user did not choose shrinks."""
    layout, prioritized = Layout(spec), algo.replay != "uniform"
    needed, usable = Replay.bytes_for(layout, algo.buffer_size, prioritized), buffer.usable_memory()
    if needed <= usable:
        return algo
    # Saving and resuming need room too.
    fits = int(float(f"{usable / 2.5 / (layout.bytes_each + 16 * prioritized):.2g}"))
    problem = (
        f"A replay of {algo.buffer_size:,} transitions needs {needed / 1e9:,.2f} GB, "
        f"and {usable / 1e9:,.2f} GB of memory is free."
    )
    if "buffer_size" in given or not fits:
        raise UsageError(f"{problem} Use --set buffer_size={fits} or less.")
    terminal.say(f"{problem} It will hold {fits:,}.")
    return dataclasses.replace(algo, buffer_size=fits)


@functools.cache
def _updater(layout: Layout) -> Any:
    def update(algo: OffPolicy, part: Part, state: State, rates: Rates, *batches: Any) -> Updated:
        def gradient_step(state: State, row: Any) -> tuple[State, Any]:
            tables, weight, noise = row
            batch = Batch(layout.unpack(tables), weight, noise)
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
    """Takes steps in, and takes as many gradient steps as they have earned."""

    def __init__(
        self, algo: OffPolicy, spec: Spec, model: Any, envs: int, seed: int, place: Place
    ) -> None:
        self._algo, self._shapes, layout = algo, model, Layout(spec)
        self._rng = seeds.generator(seed, "shuffle")
        self.replay = Replay(layout, algo.buffer_size, algo.replay != "uniform")
        self.windows = Windows(algo.n_steps, algo.gamma)
        self.learner = Learner(algo, model, envs, place)
        self.steps = self._learned_at = self._owed = 0
        # One compiled call takes the gradient steps that a step of every environment earns.
        self._per_call = count = algo.gradient_steps * max(envs // algo.train_freq, 1)
        self.learner.compile(
            _updater(layout),
            [*algo.rates(), *algo.elapsed(0, 0)],
            layout.zeros(count, algo.batch_size),
            np.zeros((count, algo.batch_size), np.float32) if algo.replay == "per" else None,
            algo.update_noise(np.random.default_rng(0), model, count),
        )

    @property
    def warming_up(self) -> bool:
        return self.steps < self._algo.learning_starts

    def observe(self, steps: Sequence[Step], actions: Sequence[np.ndarray]) -> None:
        for transitions in self.windows.push(steps, actions):
            self.replay.add(transitions)
        algo = self._algo
        before = max(self.steps, algo.learning_starts)
        self.steps += int(np.count_nonzero([step.valid for step in steps]))
        if self.steps > before:
            self._owed += (
                self.steps // algo.train_freq - before // algo.train_freq
            ) * algo.gradient_steps

    def learn(self, rates: Mapping[str, float]) -> tuple[int, dict[str, float]]:
        """The number of gradient steps taken, and the metrics of the last call."""
        algo, count = self._algo, self._per_call
        taken = 0
        metrics: dict[str, float] = {}
        while self._owed >= count and len(self.replay.storage):
            sample = self.replay.sample(
                self._rng, count, algo.batch_size, rates.get("priority_beta")
            )
            _, metrics, errors = self.learner.learn(
                {**rates, **algo.elapsed(self._learned_at, self.steps)},
                sample.tables,
                sample.weights,
                algo.update_noise(self._rng, self._shapes, count),
            )
            self._learned_at, self._owed, taken = self.steps, self._owed - count, taken + count
            if errors.size:
                if not np.isfinite(errors).all():
                    break  # The caller finds it in the metrics. The priorities stay usable.
                self.replay.prioritize(sample, algo.priorities(errors).reshape(count, -1))
        return taken, metrics

    def save(self) -> dict[str, Any]:
        """All but the model."""
        return {
            "counts": [self.steps, self._learned_at, self._owed],
            "random_state": self._rng.bit_generator.state,
            "learner": self.learner.save(),
            "replay": self.replay.save(),
            "windows": self.windows.save(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self._learned_at, self._owed = saved["counts"]
        self._rng.bit_generator.state = saved["random_state"]
        self.learner.restore(saved["learner"])
        self.replay.restore(saved["replay"])
        self.windows.restore(saved["windows"])
