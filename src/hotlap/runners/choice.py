"""Which runner goes with which algorithm, and the trainer for each pair."""

import dataclasses
from collections.abc import Set
from typing import Any

from hotlap.agents import devices
from hotlap.agents.devices import Place
from hotlap.agents.shared_learner import SharedLearner
from hotlap.algos.a3c import A3C
from hotlap.algos.actor_critic import ActorCritic
from hotlap.algos.base import Algorithm, OnPolicy
from hotlap.algos.dqn import DQN
from hotlap.algos.off_policy import OffPolicy
from hotlap.algos.ppo import PPO
from hotlap.core import extras, machine
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.runners.asl.trainer import ActorSharerLearner
from hotlap.runners.hogwild import HogwildTrainer
from hotlap.runners.job import Job
from hotlap.runners.off_policy import OffPolicyTrainer
from hotlap.runners.on_policy import OnPolicyTrainer
from hotlap.runners.trainer import Trainer
from hotlap.runs.settings import RunSettings

_TRAINS: dict[str, tuple[type[Algorithm], ...]] = {
    "sync": (OnPolicy, OffPolicy),
    "asl": (OffPolicy,),
    "hogwild": (A3C,),
    "ray": (A3C, PPO),
}
_ENVS_OF_AN_ACTOR = 16


def fit(run: RunSettings, algo: Algorithm, given: Set[str], slow_envs: bool) -> RunSettings:
    """With a number of workers and of environments. Refuses what the runner cannot do."""
    name = type(algo).__name__
    if not isinstance(algo, _TRAINS[run.runner]):
        able = " or ".join(runner for runner, kinds in _TRAINS.items() if isinstance(algo, kinds))
        remedy = f"Use --runner {able}." if able else "Subclass OnPolicy or OffPolicy."
        raise UsageError(f"The {run.runner} runner cannot train {name}. {remedy}")
    if run.runner == "ray":
        extras.require("ray", "The ray runner")
    if run.runner != "asl" and (idle := {"actor_device", "publish_every"} & given & run.changed()):
        raise UsageError(f"{min(idle)} is for the asl runner. Leave it out, or use --runner asl.")
    if run.runner == "asl" and run.envs == 1 and "envs" not in given:
        run = dataclasses.replace(run, envs=_ENVS_OF_AN_ACTOR)
    if run.is_distributed and run.workers == 0:
        raise UsageError(f"The {run.runner} runner needs a worker. Or use --runner sync.")
    if run.is_distributed and run.device == "gpu":
        raise UsageError(f"The {run.runner} runner works on CPUs. For a GPU use --runner sync.")
    if slow_envs and run.workers == "auto" and run.runner == "sync":
        count = min(machine.cores(), run.envs)
        run = dataclasses.replace(run, workers=count if count > 1 else 0)
    run = _count_workers(run, run.runner == "ray" and isinstance(algo, PPO), "envs" in given)
    if run.gradients_per_update > 1 and not (run.runner == "ray" and isinstance(algo, A3C)):
        raise UsageError("gradients_per_update is for A3C on the ray runner. Leave it out.")
    if run.gradients_per_update > max(int(run.workers), 1):
        raise UsageError(
            f"gradients_per_update={run.gradients_per_update} would wait for ever, because there "
            f"are {run.workers} workers. Lower it, or raise --workers."
        )
    return run


def fit_algorithm(run: RunSettings, algo: Algorithm, given: Set[str]) -> Algorithm:
    """On `asl`, DQN explores as the paper does, unless it has been told how to."""
    told = {"epsilon", "exploring_share"} & (given | algo.changed())
    if run.runner == "asl" and isinstance(algo, DQN) and not (told or algo.noisy):
        return dataclasses.replace(algo, exploring_share="linear(1, 0.032, fraction=0.1)")
    return algo


def _count_workers(run: RunSettings, equal_shares: bool, envs_given: bool) -> RunSettings:
    envs, workers = run.envs, run.workers
    if workers == "auto":
        counts = range(1, min(machine.cores(), envs) + 1) if run.is_distributed else [0]
        workers = max(count for count in counts if not (equal_shares and envs % count))
    needed = -(-envs // workers) * workers if equal_shares else max(envs, workers)
    if needed != envs and envs_given:
        raise UsageError(
            f"{workers} workers cannot share {envs} environments{' equally' * equal_shares}. "
            f"Raise --envs, which counts over all workers, to {needed}, or change --workers."
        )
    return dataclasses.replace(run, envs=needed, workers=workers)


def place_for(run: RunSettings, algo: Algorithm, model: Any) -> Place:
    if run.is_distributed:
        return devices.choose("cpu", 1 if run.threads == "auto" else run.threads, model)
    return devices.choose(run.device, run.threads, model, 2 if algo.independent_part else 1)


def make_trainer(
    job: Job, model: Any, place: Place, envs: Envs | None, address: str | None
) -> Trainer:
    """There are no `envs` where each worker builds its own."""
    algo, run = job.algo, job.run
    if envs is not None:
        if run.runner == "asl":
            return ActorSharerLearner(job, model, envs, place)
        if isinstance(algo, OffPolicy):
            return OffPolicyTrainer(algo, model, envs, run.seed, place)
        assert isinstance(algo, OnPolicy)
        return OnPolicyTrainer(algo, model, envs, run.seed, place)
    assert isinstance(algo, ActorCritic)
    job = dataclasses.replace(job, source=job.source.portable(other_machine=run.runner == "ray"))
    learner = SharedLearner(algo, model, place.device)
    if run.runner == "hogwild":
        return HogwildTrainer(job, learner)
    from hotlap.runners.cluster import trainers  # Ray is an extra.

    master = trainers.LockstepMaster if isinstance(algo, PPO) else trainers.AsynchronousMaster
    return master(job, learner, address)
