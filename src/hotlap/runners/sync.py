"""The `sync` runner: acting and learning take turns in one process."""

from typing import Any

from hotlap.agents.devices import Place
from hotlap.algos.base import Algorithm, OnPolicy
from hotlap.algos.off_policy import OffPolicy
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.runners.monitor import Monitor
from hotlap.runners.off_policy import OffPolicyTrainer
from hotlap.runners.on_policy import OnPolicyTrainer
from hotlap.runners.trainer import Trainer


def make_trainer(algo: Algorithm, model: Any, envs: Envs, seed: int, place: Place) -> Trainer:
    if isinstance(algo, OnPolicy):
        return OnPolicyTrainer(algo, model, envs, seed, place)
    if isinstance(algo, OffPolicy):
        return OffPolicyTrainer(algo, model, envs, seed, place)
    raise UsageError(f"To be trained, {type(algo).__name__} must subclass OnPolicy or OffPolicy.")


def run(trainer: Trainer, monitor: Monitor) -> None:
    while not monitor.finished:
        monitor.record(trainer.advance(monitor.rates()))
