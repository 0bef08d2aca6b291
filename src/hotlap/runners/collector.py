"""Stepping environments with a model."""

from typing import Any

import jax
import numpy as np

from hotlap.agents.compiled import bind
from hotlap.algos.base import Algorithm, Rollout
from hotlap.core import seeds
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode


class Collector:
    def __init__(self, algo: Algorithm, envs: Envs, seed: int) -> None:
        self._algo, self._envs, self._seed = algo, envs, seed
        self._rng = seeds.generator(seed, "explore")
        size = algo.carry_size
        self._carry = np.zeros((envs.size, size), np.float32) if size else None

    def collect(self, model: Any, length: int) -> tuple[Rollout, list[Episode]]:
        """`length` steps of every environment, with one call of the model for each."""
        envs, decode = self._envs, self._envs.spec.actions.decode
        noises = self._algo.noise(self._rng, envs.spec, length, envs.size)
        act = bind(self._algo, "act", model, envs.observation, envs.mask, self._carry, noises[0])
        first_carry, steps, actions = self._carry, [], []
        for noise in noises:
            action, carry = act(envs.observation, envs.mask, self._carry, noise)
            step = envs.step(decode(action))
            if carry is not None:
                goes_on = step.valid & ~(step.terminated | step.truncated)
                self._carry = carry * goes_on[:, None]
            steps.append(step)
            actions.append(action)
        episodes = [episode for step in steps for episode in step.episodes]
        return _stack(steps, actions, first_carry), episodes

    def warm_up(self, model: Any, length: int) -> Rollout:
        """Compile acting without taking a step. Returns the shapes of a rollout."""
        envs = self._envs
        noise = self._algo.noise(np.random.default_rng(0), envs.spec, envs.size)
        inputs = envs.observation, envs.mask, self._carry, noise
        action, _ = bind(self._algo, "act", model, *inputs)(*inputs)
        flag, reward = np.zeros(envs.size, bool), np.zeros(envs.size, np.float32)
        step = Rollout(
            envs.observation, envs.mask, reward, flag, flag, envs.observation, flag, action, None
        )
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), step)
        return shapes._replace(carry=self._carry)

    def save(self) -> dict[str, Any]:
        return {
            "random_state": self._rng.bit_generator.state,
            "carry": self._carry,
            "envs": self._envs.save(),
        }

    def restore(self, saved: dict[str, Any], step: int) -> int:
        """Returns how many episodes could not be brought back, and start anew."""
        self._rng.bit_generator.state = saved["random_state"]
        fresh = seeds.env_seeds(self._seed, "restart", self._envs.size, skip=step)
        exact = np.array(self._envs.restore(saved["envs"], fresh))
        self._carry = None if saved["carry"] is None else saved["carry"] * exact[:, None]
        return int((~exact).sum())


def _stack(steps: list[Step], actions: list[np.ndarray], carry: np.ndarray | None) -> Rollout:
    def stack(column: tuple[Any, ...]) -> Any:
        if isinstance(column[0], tuple):
            return tuple(np.array(leaves) for leaves in zip(*column, strict=True))
        return None if column[0] is None else np.array(column)

    columns = dict(zip(Step._fields, zip(*steps, strict=True), strict=True))
    stacked = {name: stack(columns[name]) for name in Rollout._fields if name in columns}
    return Rollout(**stacked, action=np.array(actions), carry=carry)
