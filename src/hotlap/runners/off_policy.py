"""Collecting into replay and learning from it, by turns."""

from collections.abc import Mapping
from typing import Any

from hotlap.agents.devices import Place
from hotlap.agents.replay_learner import ReplayLearner
from hotlap.algos.off_policy import OffPolicy
from hotlap.envs.base import Envs
from hotlap.runners.collector import Collector
from hotlap.runners.trainer import Advance, Trainer


class OffPolicyTrainer(Trainer):
    def __init__(self, algo: OffPolicy, model: Any, envs: Envs, seed: int, place: Place) -> None:
        self._core = ReplayLearner(algo, envs.spec, model, envs.size, seed, place)
        self._collector = Collector(algo, self.model, envs, seed)
        self._train_freq = algo.train_freq

    @property
    def model(self) -> Any:
        return self._core.learner.model

    def advance(self, rates: Mapping[str, float]) -> Advance:
        core, collector = self._core, self._collector
        before, warming_up = core.steps, core.warming_up
        until_update = self._train_freq - before % self._train_freq
        steps, actions = collector.for_replay(until_update, rates, at_random=warming_up)
        core.observe(steps, actions)
        episodes = [episode for step in steps for episode in step.episodes]
        updates, metrics = core.learn(rates)
        if updates:
            collector.use(core.learner.weights)
        return Advance(core.steps - before, updates, episodes, metrics, warming_up)

    def save(self) -> dict[str, Any]:
        return {"core": self._core.save(), "collector": self._collector.save()}

    def restore(self, saved: dict[str, Any], step: int) -> int:
        self._core.restore(saved["core"])
        self._collector.use(self._core.learner.weights)
        restarted = self._collector.restore(saved["collector"], step)
        self._core.replay.cut(restarted)
        return int(restarted.sum())
