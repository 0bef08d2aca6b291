"""Collecting from JAX environments in one compiled call, for a learner that Python calls."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.compute.arrays import Packing
from hotlap.compute.programs import CompiledCall
from hotlap.envs.base import Step
from hotlap.jaxenvs.batch import Batch
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.roles import exploration
from hotlap.roles.actor import ActorStep
from hotlap.roles.cycle import Acting, collect
from hotlap.roles.device_opponents import PoolKeeper
from hotlap.roles.state import Packs


class _Collect(NamedTuple):
    """Its state is the weights' packs, the environments', and then the leaves of any pool."""

    batch: Batch
    packing: Packing
    pool: Any

    def __call__(self, algo: Algorithm, state: Packs, carry: Any, noise: Any, held: Any) -> Any:
        start, batch = len(self.packing.groups), self.batch
        pool = self.pool.unflatten(state[start + len(batch.packing.groups) :])
        acting = Acting(batch.packing.unpack(state[start:]), carry, pool)
        model = self.packing.unpack(state[:start])
        (running, carry, pool), *collected = collect(algo, model, batch, acting, noise, held, True)
        changed = *batch.packing.pack(running, jnp), *jax.tree.leaves(pool)
        return dict(enumerate(changed, start)), (carry, *collected)


class Scanner(PoolKeeper):
    """Collects a whole `rollout` in one call, with the same noise that a `Collector` draws."""

    envs: JaxEnvs
    _pool_structure: Any

    def __init__(self, algo: Algorithm, model: Any, envs: JaxEnvs, length: int, *seed: int) -> None:
        super().__init__(algo, model, envs, *seed)
        spare = np.random.default_rng(0)
        noise = algo.noise(spare, model, algo.final_rates(), length, envs.size)
        example = self.carry, noise, algo.held_noise(spare, model, envs.size)
        pool, self._pool_structure = jax.tree.flatten(self.pool)
        function = _Collect(envs.batch, self._packing, self._pool_structure)
        state = [*self._weights, *envs.packs, *pool]
        placement = envs.batch.placed(self.placement)
        self._calls["collect",] = self._call = CompiledCall(
            function, algo, state, example, placement
        )
        _, self.rollout, _ = self._call.blank()

    def collect(self, length: int, rates: Rates, at_random: bool) -> Iterator[ActorStep]:
        """Yields a single row for the whole rollout, which holds only the finished episodes."""
        held = self._algo.held_noise(self.rng, self._model, self._size)
        noise = self.noise(rates, length, self._size)
        self.carry, rollout, report = self._call(self.carry, noise, held)
        state, structure = self._call.state[len(self._weights) :], self._pool_structure
        self.envs.packs = state[: len(self.envs.packs)]
        self.pool = structure.unflatten(state[len(self.envs.packs) :][: structure.num_leaves])
        for place, array in zip(*map(jax.tree.leaves, (self.rollout, rollout)), strict=True):
            place[...] = array
        self.last_noise = exploration.after(self.rollout, rates, self.last_noise)
        step = Step.blank(self.envs.spec, 0)._replace(episodes=self.envs.episodes(report))
        yield ActorStep(step, self.rollout.action)

    def restore(self, saved: dict[str, Any] | None, step: int) -> np.ndarray:
        restarted = super().restore(saved, step)
        self._call.load([None] * len(self._weights) + self.envs.packs + jax.tree.leaves(self.pool))
        return restarted
