"""Actor-Sharer-Learner with actors on Ray, each with its own environments and exploration.

An actor has one `Order` at a time, so no queue can grow. Its steps count when they reach the replay
buffer, so each counts once or not at all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import ray

from hotlap.algos.records import Replay
from hotlap.compute import devices
from hotlap.monitor.runner import Progress
from hotlap.replay.layout import Layout
from hotlap.replay.parcels import Parcel, Sender
from hotlap.roles.buffers import require_room
from hotlap.roles.opponents import collector
from hotlap.roles.replay_buffer import ReplayBuffer, relabelling
from hotlap.runners.asl.actors import Actors
from hotlap.runners.asl.sharer import Sharer, Weights
from hotlap.runners.job import Job
from hotlap.runners.ray.pool import WorkerPool
from hotlap.runners.worker import setting_up


class Order(NamedTuple):
    """Take `length` steps of each environment. `weights` refers to those of `version`."""

    length: int
    at_random: bool
    rates: Mapping[str, Any]
    version: int
    weights: Any


class ReplayActor:
    def __init__(self, job: Job, index: int, life: int) -> None:
        run, data, self._version = job.run, cast(Replay, job.algo.data()), -1
        with setting_up(job, index, life) as (envs, model):
            own = devices.choose("cpu", 1, model, **run.arithmetic)
            placed = jax.device_put(model, own.device)
            branch = index, life, job.first_step
            self._actor = collector(job.algo, placed, envs, run.send_every, run.seed, *branch)
            layout = Layout(job.spec, masks=data.masks)
            self._sender = Sender(layout, data.n_steps, data.gamma, envs.size, run.send_every)
            self._relabelled = relabelling(data, envs)

    def collect(self, order: Order) -> tuple[Progress, Parcel]:
        if order.version != self._version and not order.at_random:
            self._version = order.version
            self._actor.use(ray.get(order.weights))
        progress = Progress()
        for _ in range(order.length if order.at_random else 1):
            for step, action, *_ in self._actor.collect(order.length, order.rates, order.at_random):
                self._sender.add(step, action)
                progress.steps += int(np.count_nonzero(step.valid))
                progress.episodes += step.episodes
        self._sender.extend(self._relabelled())
        return progress, self._sender.take()

    def close(self) -> None:
        self._actor.envs.close()


class RemoteActors(Actors):
    seconds_to_stop = 30  # `act` waits for no environment, and must not outlive the connection.

    def __init__(self, job: Job, buffer: ReplayBuffer) -> None:
        self._job, self._buffer, self._warm_up = job, buffer, job.algo.data().warm_up
        self.turn, self._schedules = job.run.send_every, job.schedules
        self._orders: dict[int, Order] = {}
        self._published: tuple[int, Any] = -1, None
        sizes = {"send_every": self.turn, "envs": job.run.envs}
        require_room(self.turn * job.run.envs // job.workers, job.spec, sizes)
        self._pool = WorkerPool(ReplayActor, job)

    def act(self, sharer: Sharer) -> None:
        pool, job = self._pool, self._job
        pool.move_to_reserved(wait=False)
        for index in pool.idle:
            self._orders[index] = self._order(job.rows(index), sharer.weights)
            pool.send(index, "collect", self._orders[index])
        for index, (own, parcel) in pool.receive().items():
            with sharer.giving(self._orders[index].version) as progress:
                self._buffer.receive(index, parcel, own.steps)
                progress.include(index, own)

    def close(self) -> None:
        self._pool.close()

    def _order(self, rows: range, weights: Weights) -> Order:
        algo, run, step = self._job.algo, self._job.run, self._buffer.steps
        coming = sum(self._orders[i].length * len(self._job.rows(i)) for i in self._pool.busy)
        at_random = step + coming < self._warm_up
        # Pending orders do not count towards the run's end, since one may never be answered.
        left = self._warm_up - step - coming if at_random else run.steps - step
        if weights.version != self._published[0]:
            self._published = weights.version, ray.put(jax.device_get(weights.packs))
        rates = algo.rates_of_actor(self._schedules.at(step), rows, run.envs)
        return Order(min(self.turn, -(-left // len(rows))), at_random, rates, *self._published)
