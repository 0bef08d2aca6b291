"""A process that steps its own environments, and works out gradients from them."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.agents import devices
from hotlap.agents.shared_learner import Gradient, Packs, SharedLearner
from hotlap.algos.actor_critic import ActorCritic
from hotlap.core import seeds
from hotlap.envs.base import Options
from hotlap.envs.episodes import Episode
from hotlap.envs.opening import open_envs
from hotlap.runners.job import Job
from hotlap.runners.rollouts import Gathered, open_rollouts


class Collected(NamedTuple):
    """What one rollout adds to the run, apart from gradients."""

    steps: int
    episodes: list[Episode]
    statistics: np.ndarray


class Worker:
    """`life` counts the workers that died in this one's place."""

    def __init__(self, job: Job, index: int, life: int = 0) -> None:
        algo, run, rows = job.algo, job.run, job.rows(index)
        assert isinstance(algo, ActorCritic)
        self._algo, self._size = algo, len(rows)
        with contextlib.ExitStack() as stack:
            options = Options(run.mask, run.episode_metrics)
            self._envs = envs = stack.enter_context(open_envs(job.source, len(rows), options))
            earlier = job.first_step + life * run.envs
            purpose: seeds.Purpose = "restart" if earlier else "train"
            envs.reset(seeds.env_seeds(run.seed, purpose, len(rows), earlier + rows.start))
            job.spec.require(envs.spec, "the run", f"worker {index}")
            model = algo.build(job.spec, seeds.generator(run.seed, "weights"), job.network)
            device = devices.choose("cpu", run.threads, model).device
            self.learner = SharedLearner(algo, model, device)
            branch = index, life, job.first_step
            model = jax.device_put(model, device)
            self._rollouts = open_rollouts(algo, model, envs, run.seed, *branch)
            self._rng = seeds.generator(run.seed, "shuffle", *branch)
            self._local = self.learner.first_local(len(rows))
            self._compile()
            stack.pop_all()

    def close(self) -> None:
        self._envs.close()

    def _compile(self) -> None:
        """Before the clock starts."""

    def _gather(self, packs: Packs, rates: Mapping[str, float]) -> Gathered:
        self._rollouts.collector.use(self.learner.weights(packs))
        return self._rollouts.gather(rates)

    def _blanks(self) -> tuple[Any, ...]:
        packs = self.learner.for_workers(self.learner.first_packs())
        indices = self._algo.minibatches(np.random.default_rng(0), self._size)[0]
        return packs, self._rollouts.blank(), indices, self._algo.final_rates()


class IndependentWorker(Worker):
    """Gives one gradient for each rollout, whatever the other workers do."""

    def contribute(self, packs: Packs, rates: Mapping[str, float]) -> tuple[Collected, Gradient]:
        rollout, steps, episodes = self._gather(packs, rates)
        indices = self._algo.minibatches(self._rng, self._size)[0]
        self._local, statistics, gradient = self.learner.contribute(
            packs, self._local, rollout, indices, rates
        )
        return Collected(steps, episodes, statistics), gradient

    def _compile(self) -> None:
        packs, *rest = self._blanks()
        self.learner.contribute(packs, self._local, *rest)


class LockstepWorker(Worker):
    """Collects when the others do, and then gives its share of each minibatch's gradient."""

    def collect(self, packs: Packs, rates: Mapping[str, float]) -> Collected:
        self._rollout, steps, episodes = self._gather(packs, rates)
        self._minibatches = self._algo.minibatches(self._rng, self._size)
        self._local, statistics = self.learner.measure(packs, self._local, self._rollout)
        return Collected(steps, episodes, statistics)

    def gradient(self, packs: Packs, count: int, rates: Mapping[str, float]) -> Gradient:
        if count == 0:
            self._prepared = self.learner.prepare(packs, self._rollout)
        return self.learner.gradient(packs, self._prepared, self._minibatches[count], rates)

    def _compile(self) -> None:
        packs, rollout, indices, rates = self._blanks()
        self.learner.measure(packs, self._local, rollout)
        self.learner.gradient(packs, self.learner.prepare(packs, rollout), indices, rates)
