"""What the runners whose workers own their environments have in common."""

from typing import Any

from hotlap.agents.shared_learner import SharedLearner
from hotlap.runners.job import Job
from hotlap.runners.trainer import Trainer


class SharedTrainer(Trainer):
    """`_packs` is the state as of the last advance, so a checkpoint holds what was evaluated."""

    def __init__(self, job: Job, learner: SharedLearner) -> None:
        self._job, self._learner, self._packs = job, learner, learner.first_packs()

    @property
    def model(self) -> Any:
        return self._learner.model(self._packs)

    def save(self) -> dict[str, Any]:
        return {"learner": self._learner.save(self._packs)}

    def restore(self, saved: dict[str, Any], step: int) -> int:
        self._packs = self._learner.restore(self._packs, saved["learner"])
        return self._job.run.envs
