"""Scoring a run's model, on environments that training does not use."""

from typing import Any

from hotlap.agents.episodes import PolicyPlayer, play
from hotlap.agents.policy import Policy
from hotlap.agents.scores import Scores
from hotlap.algos.base import Algorithm
from hotlap.core import seeds
from hotlap.envs.base import Envs
from hotlap.envs.spec import Spec
from hotlap.runs.settings import RunSettings


class Evaluator:
    def __init__(self, algo: Algorithm, spec: Spec, envs: Envs, settings: RunSettings) -> None:
        self._algo, self._spec, self._envs, self._settings = algo, spec, envs, settings

    def for_selection(self, model: Any) -> Scores:
        """On the episodes that choose the best checkpoint: the same ones each time."""
        return self._score(model, self._settings.seed, "select")

    def for_report(self, model: Any) -> Scores:
        """On the episodes that `hotlap eval` plays, which never chose anything."""
        return self._score(model, 0, "test")

    def _score(self, model: Any, seed: int, purpose: seeds.Purpose) -> Scores:
        settings = self._settings
        rng = seeds.generator(seed, "evaluate") if settings.eval_sample else None
        return play(
            PolicyPlayer(Policy(self._algo, self._spec, model), rng),
            self._envs,
            seeds.env_seeds(seed, purpose, settings.eval_episodes),
            settings.episode_metrics,
            settings.eval_max_steps,
        )
