"""The kinds of runner: what each needs of a run's settings, and how one is made."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from hotlap.algos.algorithm import Algorithm
from hotlap.compute.devices import Placement
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.monitor.runner import Runner
from hotlap.runners.asl.actors import LocalActor
from hotlap.runners.asl.runner import ActorSharerLearner
from hotlap.runners.compiled import CompiledRunner, is_one_loop
from hotlap.runners.hogwild import HogwildRunner
from hotlap.runners.job import Job
from hotlap.runners.lagging import LaggingRunner
from hotlap.runners.sync import SyncRunner


class Kind(NamedTuple):
    """`settings` are the runner-specific settings that this kind uses.

    `make` ignores the environments if each worker builds its own.
    """

    make: Callable[[Job, Any, Placement, Envs], Runner]
    settings: tuple[str, ...] = ()
    workers_learn: bool = False
    workers_may_have_gpus: bool = False
    equal_shares: bool = False
    """Whether every worker needs the same number of environments."""
    has_actors: bool = False
    """Whether actors fill a replay buffer while the learner trains on it."""


def _sync(job: Job, model: Any, placement: Placement, envs: Envs) -> Runner:
    if job.algo.lags:
        return LaggingRunner(job, model, placement, envs)
    kind: Any = CompiledRunner if is_one_loop(envs, job.algo, job.run, model) else SyncRunner
    return kind(job, model, placement, envs)


def _asl(job: Job, model: Any, placement: Placement, envs: Envs) -> Runner:
    actor = functools.partial(LocalActor, job, model, placement, envs)
    return ActorSharerLearner(job, model, placement, actor)


def _ray(job: Job, model: Any, placement: Placement, _: Envs) -> Runner:
    from hotlap.runners.ray import masters, replay_actors  # Ray is an extra.

    job = dataclasses.replace(job, source=job.source.portable(other_machine=True))
    if job.algo.workers_send == "steps":
        actors = functools.partial(replay_actors.RemoteActors, job)
        return ActorSharerLearner(job, model, placement, actors)
    master = {"gradients": masters.AsynchronousMaster, "averages": masters.LockstepMaster}
    return master[job.algo.workers_send](job, model, placement)


_LOCAL = {
    "sync": Kind(_sync),
    "asl": Kind(_asl, ("actor_device", "publish_every"), has_actors=True),
    "hogwild": Kind(HogwildRunner, workers_learn=True),
}
_ON_RAY = {
    "steps": Kind(_ray, ("publish_every", "send_every"), has_actors=True),
    "gradients": Kind(_ray, ("gradients_per_update",), workers_learn=True),
    "averages": Kind(
        _ray, ("exchange_every",), workers_learn=True, workers_may_have_gpus=True, equal_shares=True
    ),
}


def kind_of(runner: str, algo: Algorithm) -> Kind:
    if runner not in algo.runners:
        raise UsageError(
            f"The {runner} runner cannot train {type(algo).__name__}. "
            f"Use --runner {' or '.join(algo.runners)}."
        )
    if algo.lags and runner != "sync":
        raise UsageError(f"policy_lag is for the sync runner, not for {runner}. Leave one out.")
    return _LOCAL.get(runner) or _ON_RAY[algo.workers_send]
