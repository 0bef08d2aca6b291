"""Many cycles as one compiled call, with a log of what Python needs to know of them.

Episodes are summed inside the call, so the log has a fixed size however many of them end.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.algos.algorithm import Algorithm
from hotlap.compute.arrays import join_axes
from hotlap.compute.devices import usual_options
from hotlap.jaxenvs.batch import Batch, Report
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.monitor.runner import FIRST_EPISODES, LATEST_EPISODES, Progress, Tally
from hotlap.roles.cycle import Cycle, Hyper, TrainState
from hotlap.spaces.fields import NotFinite

_KEPT = FIRST_EPISODES + LATEST_EPISODES
_BLOW_UP, _FATAL = 1, 2


class EpisodeLog(NamedTuple):
    """The episodes of one call. Each is a row of environment, fault, length, score and metrics.

    `count` episodes ended without a fault. `kept` has the first of them, and then a ring of the
    latest. `worst` has a severity, a cycle, and the first episode with a fault of that highest
    severity. A row of `by_cycle` has the numbers of episodes without and with a fault, the lowest
    and highest score, and then the sums.
    """

    count: Any
    kept: Any
    worst: Any
    by_cycle: Any

    @classmethod
    def blank(cls, batch: Batch, cycles: int) -> "EpisodeLog":
        width = 4 + len(batch.metrics)
        shapes = (_KEPT, width), (2 + width,), (cycles, 2 + width)
        return cls(jnp.int32(0), *map(jnp.zeros, shapes))

    def add(self, batch: Batch, cycle: Array, report: Report) -> "EpisodeLog":
        ended, length, score, totals, fault = join_axes(report)
        envs, clean = jnp.arange(len(ended)) % batch.size, ended & (fault == 0)
        rows = jnp.stack([envs, fault, length, score, *totals], 1, dtype=np.float32)

        ranks = self.count + jnp.cumsum(clean) - 1
        stays = clean & ((ranks < FIRST_EPISODES) | (ranks > ranks[-1] - LATEST_EPISODES))
        kept = self.kept.at[jnp.where(stays, _slots(ranks, jnp), _KEPT)].set(rows, mode="drop")

        survivable = sum(isinstance(kind, NotFinite) for kind in batch.faults)
        harm = jnp.where((fault < 0) | (fault > survivable), _FATAL, _BLOW_UP * (fault > 0))
        worst = jnp.hstack([harm.max(), cycle, rows[harm.argmax()]], dtype=np.float32)
        worst = jnp.where(worst[0] > self.worst[0], worst, self.worst)

        extremes = score.min(where=clean, initial=np.inf), score.max(where=clean, initial=-np.inf)
        counts, sums = (clean.sum(), (fault != 0).sum()), rows[:, 2:].sum(0, where=clean[:, None])
        row = jnp.hstack([*counts, *extremes, sums], dtype=np.float32)
        return EpisodeLog(ranks[-1] + 1, kept, worst, self.by_cycle.at[cycle].set(row))

    def read(self, envs: JaxEnvs, cycles: int, into: Progress) -> None:
        """Report the episodes of the first `cycles`. Any fault but a blow-up raises an error."""
        first = np.arange(min(self.count, FIRST_EPISODES))
        latest = np.arange(max(self.count - LATEST_EPISODES, FIRST_EPISODES), self.count)
        rows = self.kept[_slots(np.append(first, latest), np)]
        if self.worst[0] and self.worst[1] < cycles:
            rows = np.vstack([rows, self.worst[2:]])
        env, fault, length = rows[:, :3].T.astype(int)
        report = Report(np.ones(len(rows), bool), length, rows[:, 3], list(rows[:, 4:].T), fault)
        into.episodes = envs.episodes(report, env)
        clean, faulty, lowest, highest, *sums = self.by_cycle[:cycles].T
        names = "length", "return", *(metric.name for metric in envs.batch.metrics)
        extremes = [float(lowest.min()), float(highest.max())] if clean.any() else []
        counts = clean.astype(int), faulty.astype(int)
        into.tally = Tally(*counts, dict(zip(names, sums, strict=True)), extremes)


def _slots(ranks: Any, xp: Any) -> Any:
    return xp.where(ranks < FIRST_EPISODES, ranks, FIRST_EPISODES + ranks % LATEST_EPISODES)


class CallLog(NamedTuple):
    """Each of the `metrics` has an axis for cycles and one for updates."""

    episodes: EpisodeLog
    metrics: dict[str, Any]


class Loop(NamedTuple):
    """Runs the first `count` cycles of a plan, and returns their log.

    With several `seeds`, the state and the log have a leading axis for them. If the seeds' rates
    differ, the plan's rates have that axis second.
    """

    cycle: Cycle
    structure: Any
    seeds: int

    def __call__(self, algo: Algorithm, leaves: list[Any], plan: Hyper, count: Any) -> Any:
        batch, most = self.cycle.batch, len(plan.updates)
        cycle = jax.jit(usual_options()(lambda state, hyper: self.cycle(algo, state, hyper)))

        def row(number: Any) -> Hyper:
            return jax.tree.map(lambda column: column[number], plan)

        def blank(hyper: Hyper, state: TrainState) -> CallLog:
            _, _, metrics = cycle.eval_shape(state, hyper)
            rows = jax.tree.map(lambda x: jnp.zeros((most, *x.shape)), metrics)
            return CallLog(EpisodeLog.blank(batch, most), rows)

        def logged(number: Any, hyper: Hyper, state: TrainState, log: CallLog) -> Any:
            # A vmap binds each operation again, and would narrow those of the environment.
            with jax.enable_x64(batch.functions.x64):
                state, report, metrics = cycle(state, hyper)
            rows = jax.tree.map(lambda x, y: x.at[number].set(y), log.metrics, metrics)
            return state, CallLog(log.episodes.add(batch, number, report), rows)

        if self.seeds > 1:
            axes = Hyper(None, None, None, rates=0 if plan.rates.ndim > 3 else None)
            blank, logged = jax.vmap(blank, (axes, 0)), jax.vmap(logged, (None, axes, 0, 0))
        state = self.structure.unflatten(leaves)
        first = state, blank(row(0), state)
        state, log = jax.lax.fori_loop(0, count, lambda i, loop: logged(i, row(i), *loop), first)
        return dict(enumerate(jax.tree.leaves(state))), log
