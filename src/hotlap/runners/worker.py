"""Learning in several processes: each worker steps its own environments, on a shared state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hotlap.algos.records import ALONE, Across
from hotlap.compute import devices
from hotlap.compute.devices import Placement
from hotlap.core import seeds
from hotlap.envs.base import Envs
from hotlap.envs.opening import open_envs
from hotlap.monitor.runner import Progress, Runner
from hotlap.roles.batches import Contributions
from hotlap.roles.learner import Learner
from hotlap.roles.state import PackedState, Packs
from hotlap.runners.job import Job, options_for


@contextlib.contextmanager
def setting_up(job: Job, index: int, life: int) -> Iterator[tuple[Envs, Any]]:
    """Build a worker's environments and a new model. The environments are closed on an error.

    `life` counts the workers with this index that have died before.
    """
    algo, run, rows = job.algo, job.run, job.rows(index)
    with contextlib.ExitStack() as stack:
        options = options_for(algo, run, job.spec.reading)
        envs = stack.enter_context(open_envs(job.source, len(rows), options))
        earlier = job.first_step + life * run.envs
        purpose: seeds.Purpose = "restart" if earlier else "train"
        envs.reset(seeds.env_seeds(run.seed, purpose, len(rows), earlier + rows.start))
        job.spec.require(envs.spec, "the run", f"worker {index}", any_room=False)
        with devices.usual_options():
            model = algo.build(job.spec, seeds.generator(run.seed, "weights"), job.network)
        yield envs, model
        stack.pop_all()


class Worker:
    def __init__(self, job: Job, index: int, life: int = 0, across: Across = ALONE) -> None:
        with setting_up(job, index, life) as (envs, self._model):
            run = job.run
            self._placement = devices.choose(run.device, run.threads, self._model, **run.arithmetic)
            self._actor, self._buffer, self._learner = job.roles(
                self._model, envs, self._placement, (index, life, job.first_step), across
            )
        self._schedules = job.schedules

    def train(self, packs: Packs, step: int) -> tuple[Progress, Any]:
        """Collect a rollout with this state and learn once. Returns the progress and the output."""
        self._collect(packs, step)
        return self._learn()

    def _collect(self, packs: Packs, step: int) -> None:
        buffer, self._rates = self._buffer, self._schedules.at(step)
        self._learner.load(packs)
        self._actor.use(self._learner.weights)
        buffer.steps, episodes = step, []
        while not buffer.is_due:
            episodes += buffer.add(self._actor.collect(buffer.turn, self._rates, False))
        self._progress = Progress(buffer.steps - step, 0, episodes)

    def _learn(self) -> tuple[Progress, Any]:
        self._learner.updates = 0
        self._progress.metrics.append(self._learner.learn(self._rates))
        self._progress.updates = self._learner.updates
        return self._progress, self._learner.output

    def close(self) -> None:
        self._actor.envs.close()


def absorbing(job: Job, model: Any, placement: Placement) -> tuple[Contributions, Learner]:
    """The learner that applies workers' gradients, `gradients_per_update` at a time."""
    blank = job.algo.blank_contribution(model)  # type: ignore[attr-defined]
    width = sum(leaf.size for leaf in jax.tree.leaves(blank))
    inbox = Contributions(job.run.gradients_per_update, width)
    return inbox, Learner(job.algo, model, placement, inbox, np.random.default_rng(0), "absorb")


class Parent(Runner):
    """A runner whose workers hold the environments. Their episodes start again on a resume."""

    def __init__(self, job: Job, state: PackedState) -> None:
        self._job, self._state = job, state
        self.step = self._steps = job.first_step

    @property
    def model(self) -> Any:
        return self._state.model

    def save(self) -> dict[str, Any]:
        return {"learner": PackedState.save(self._state)}

    def restore(self, saved: dict[str, Any]) -> int:
        PackedState.restore(self._state, saved["learner"])
        return self._job.run.envs
