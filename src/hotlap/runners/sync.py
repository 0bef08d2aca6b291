"""The `sync` runner: acting and learning take turns in one process."""

from typing import Any

from hotlap.agents.devices import Place
from hotlap.algos.base import Algorithm, OnPolicy
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.runners.monitor import Monitor
from hotlap.runners.on_policy import OnPolicyTrainer
from hotlap.runners.trainer import Trainer


def make_trainer(algo: Algorithm, model: Any, envs: Envs, seed: int, place: Place) -> Trainer:
    if isinstance(algo, OnPolicy):
        return OnPolicyTrainer(algo, model, envs, seed, place)
    raise UsageError(f"The sync runner cannot train {type(algo).__name__}: subclass OnPolicy.")


def run(trainer: Trainer, monitor: Monitor) -> None:
    while not monitor.finished:
        monitor.record(trainer.advance(monitor.rates()))
