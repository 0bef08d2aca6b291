"""The actors' interface, and the actor that runs in this process. Others run on Ray."""

import abc
from typing import Any

import jax

from hotlap.compute import devices
from hotlap.compute.devices import Placement
from hotlap.envs.base import Envs
from hotlap.roles.buffers import filling
from hotlap.roles.replay_buffer import ReplayBuffer
from hotlap.runners.asl.sharer import Sharer
from hotlap.runners.job import Job


class Actors(abc.ABC):
    turn: int
    """The most steps of each environment that are collected at once."""

    seconds_to_stop: float
    """How long to wait for `act` at the end."""

    @abc.abstractmethod
    def act(self, sharer: Sharer) -> None:
        """Collect with the sharer's weights, and add any steps that are ready to the buffer."""

    def start_anew(self) -> None:  # noqa: B027
        """On a resume, start new episodes, so that the run's first ones are not repeated."""

    def close(self) -> None:  # noqa: B027
        """Called after the last `act`."""


class LocalActor(Actors):
    seconds_to_stop = 5  # An environment may hang for ever.

    def __init__(
        self, job: Job, model: Any, placement: Placement, envs: Envs, buffer: ReplayBuffer
    ) -> None:
        run, self._step, self.turn = job.run, job.first_step, buffer.turn
        wanted = run.device if run.actor_device == "auto" else run.actor_device
        # On a shared CPU the actor gets fewer threads, as learning costs several forward passes.
        threads: Any = (
            max(placement.threads // 4, 1) if placement.device.platform == "cpu" else "auto"
        )
        own = devices.choose(wanted, threads, model, role="actor", **run.arithmetic)
        placed = jax.device_put(model, own.device)
        self._actor = filling(buffer, job.algo, placed, envs, run.seed, self._step)
        self._buffer, self._schedules, self._version = buffer, job.schedules, -1

    def act(self, sharer: Sharer) -> None:
        actor, buffer = self._actor, self._buffer
        if (weights := sharer.weights).version != self._version:
            self._version = weights.version
            actor.use(weights.packs)
        rates = self._schedules.at(buffer.steps)
        taken = list(actor.collect(buffer.turn, rates, buffer.warming_up))
        with sharer.giving(weights.version) as progress:
            progress.episodes += buffer.add(taken)

    def start_anew(self) -> None:
        self._actor.restore(None, self._step)
