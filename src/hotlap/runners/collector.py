"""Stepping environments with a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.agents.compiled import Bound
from hotlap.algos.base import Algorithm
from hotlap.core import seeds
from hotlap.envs.base import Envs, Step, goes_on


class Taken(NamedTuple):
    """One step of every environment, and what the algorithm chose and noted."""

    step: Step
    action: np.ndarray
    notes: np.ndarray | None = None


class Collector:
    """`branch` tells one worker's random numbers from another's."""

    def __init__(self, algo: Algorithm, model: Any, envs: Envs, seed: int, *branch: int) -> None:
        self._algo, self._shapes, self._envs, self._seed = algo, model, envs, seed
        self._rng = seeds.generator(seed, "explore", *branch)
        size, spare = algo.carry_size(model), np.random.default_rng(0)
        self.carry = np.zeros((envs.size, size), np.float32) if size else None
        self.held_noise = algo.held_noise(spare, model, envs.size)
        noise = algo.noise(spare, model, algo.final_rates(), envs.size)
        example = envs.observation, envs.mask, self.carry, self._with_held(noise)
        self._act = Bound(algo, "act_and_note", model, *example)
        self.example_notes = self._act(*example)[2]  # Compiles it, before the clock starts.

    def use(self, weights: Sequence[Any]) -> None:
        self._act.use(weights)

    def collect(self, length: int, rates: Mapping[str, float]) -> Iterator[Taken]:
        envs, act, decode = self._envs, self._act, self._envs.spec.actions.decode
        self.held_noise = self._algo.held_noise(self._rng, self._shapes, envs.size)
        for noise in self._algo.noise(self._rng, self._shapes, rates, length, envs.size):
            action, carry, notes = act(
                envs.observation, envs.mask, self.carry, self._with_held(noise)
            )
            step = envs.step(decode(action))
            if carry is not None:
                self.carry = carry * goes_on(step)[:, None]
            yield Taken(step, action, notes)

    def for_replay(
        self, steps: int, rates: Mapping[str, float], at_random: bool
    ) -> tuple[Sequence[Step], Sequence[np.ndarray]]:
        """At least `steps` over all environments; or one in each, with random legal actions."""
        envs, actions = self._envs, self._envs.spec.actions
        if at_random:
            action = actions.random(self._rng, envs.size, envs.mask)
            return [envs.step(actions.decode(action))], [action]
        taken, chosen, _ = zip(*self.collect(-(-steps // envs.size), rates), strict=True)
        return taken, chosen

    def save(self) -> dict[str, Any]:
        return {
            "random_state": self._rng.bit_generator.state,
            "carry": self.carry,
            "envs": self._envs.save(),
        }

    def restore(self, saved: dict[str, Any], step: int) -> np.ndarray:
        """Returns which episodes could not be brought back, and start anew."""
        self._rng.bit_generator.state = saved["random_state"]
        fresh = seeds.env_seeds(self._seed, "restart", self._envs.size, skip=step)
        exact = np.array(self._envs.restore(saved["envs"], fresh))
        self.carry = None if saved["carry"] is None else saved["carry"] * exact[:, None]
        return ~exact

    def start_anew(self, step: int) -> np.ndarray:
        """As `restore` does, with no episode brought back."""
        return self.restore(self.save() | {"envs": [None] * self._envs.size}, step)

    def _with_held(self, noise: np.ndarray) -> Any:
        return noise if self.held_noise is None else (noise, self.held_noise)
