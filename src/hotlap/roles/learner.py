"""The Learner: it keeps an algorithm's state, and runs its update on a buffer's batches."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import ALONE, Across
from hotlap.compute.arrays import Packing
from hotlap.compute.devices import Placement
from hotlap.compute.native import threads
from hotlap.compute.programs import CompiledCall
from hotlap.core.errors import RunError
from hotlap.roles.batches import Batches
from hotlap.roles.state import PackedState, Packs, is_under


class _Update(NamedTuple):
    """`algo.method`, on packs. The compiler drops the work that a part's results do not need.

    `part` is (True,) for the algorithm's independent part, (False,) for the rest, or both.
    """

    method: str
    across: Across
    packing: Packing
    rate_names: tuple[str, ...]
    part: tuple[bool, ...]

    def __call__(self, algo: Algorithm, packs: Packs, rates: Any, batch: Any, noise: Any) -> Any:
        method, across, packing, rate_names, part = self
        old, named = packing.unpack(packs), dict(zip(rate_names, rates, strict=True))
        new, count, metrics, output = getattr(algo, method)(old, batch, noise, named, across)
        leaves = zip(packing.spots, jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        moved = {spot[0] for spot, before, after in leaves if before is not after}
        packs = packing.pack(new, jnp)
        changed = {i: packs[i] for i in moved if packing.groups[i].independent in part}
        metrics = {**metrics, "updates": count}
        names = sorted(name for name in metrics if is_under(name, algo.independent_part) in part)
        numbers = jnp.array([metrics[name] for name in names], jnp.float32)
        flat = jnp.ravel(output).astype(jnp.float32) if np.size(output) and False in part else None
        return changed, (dict.fromkeys(names), numbers, flat)


class LearnerState(PackedState):
    """The state, its count of updates, and the random generator for their noise."""

    def __init__(
        self, algo: Algorithm, model: Any, device: Any, envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(algo, model, device, envs)
        self._rng, self.updates, self.learned_at = rng, 0, 0

    def counted(self, metrics: dict[str, float], step: int) -> dict[str, float]:
        """Count an update at this step, and stop the run if its metrics are not finite."""
        self.updates, self.learned_at = self.updates + int(metrics.pop("updates")), step
        if not math.isfinite(sum(metrics.values())):
            name = next(name for name in metrics if not math.isfinite(metrics[name]))
            raise RunError.diverged(f"{name} is {metrics[name]}", step)
        return metrics

    def save(self) -> dict[str, Any]:
        counts = {"updates": self.updates, "learned_at": self.learned_at}
        return super().save() | counts | {"random_state": self._rng.bit_generator.state}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.updates, self.learned_at = saved["updates"], saved["learned_at"]
        self._rng.bit_generator.state = saved["random_state"]


class Learner(LearnerState):
    """Runs updates. If the algorithm has an `independent_part`, a second thread trains that.

    A small network's products are too short to share between threads, but a whole update is not.
    """

    def __init__(
        self,
        algo: Algorithm,
        model: Any,
        placement: Placement,
        buffer: Batches,
        rng: np.random.Generator,
        method: str = "update",
        across: Across = ALONE,
    ) -> None:
        super().__init__(algo, model, placement.device, buffer.envs, rng)
        self._shapes, self._buffer = model, buffer
        self._placement, self._method, self._across = placement, method, across
        self.compile(algo)

    def compile(self, algo: Algorithm) -> None:
        """From here on, update by these settings, on batches shaped as the buffer's are now."""
        placement, buffer, across = self._placement, self._buffer, self._across
        self._rate_names = names = (*algo.rates(), *algo.elapsed(0, 0))
        splits = algo.independent_part and placement.threads > 1 and across == ALONE
        parts = [(False,), (True,)] if splits else [(False, True)]
        own = placement.threads // len(parts)
        placement = placement._replace(threads=own, borrowed=placement.threads - own)
        noise = algo.update_noise(np.random.default_rng(0), self._shapes, buffer.size)
        example = np.zeros(len(names), np.float32), buffer.example(), noise
        updates = (_Update(self._method, across, self._packing, names, part) for part in parts)
        self._calls = [CompiledCall(x, algo, self.packs, example, placement) for x in updates]
        self._algo = algo
        if len(parts) == 1:
            self.packs = self._calls[0].state[: len(self.packs)]  # There is no need for two copies.

    def load(self, packs: Packs) -> None:
        super().load(packs)
        for call in self._calls:
            call.load(packs)

    def learn(self, rates: dict[str, float]) -> dict[str, float]:
        """One update, which has to be due. Returns its metrics."""
        algo, buffer, step = self._algo, self._buffer, self._buffer.steps
        batch = buffer.take(self._rng, rates)
        noise = algo.update_noise(self._rng, self._shapes, buffer.size)
        rates = rates | algo.elapsed(self.learned_at, step)
        arguments = np.array([*map(rates.__getitem__, self._rate_names)], np.float32), batch, noise
        first, *others = self._calls
        beside = others and threads.beside(others[0], *arguments)
        names, numbers, self.output = first(*arguments)
        metrics = dict(zip(names, numbers.tolist(), strict=True))
        if beside:
            names, numbers, _ = beside.result()
            metrics = dict(sorted([*metrics.items(), *zip(names, numbers.tolist(), strict=True)]))
        for call in self._calls:
            for position in call.updated:
                if position < len(self.packs):
                    self.packs[position] = call.state[position]
        if beside:
            self.load(list(map(np.array, self.packs)))
        buffer.learned(self.output)
        return self.counted(metrics, step)
