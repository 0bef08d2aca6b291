"""`sync` with environments written in JAX: training is one compiled loop, for one seed or many.

Python computes each cycle's rates and number of updates beforehand, from the step count alone. The
random numbers depend only on the step too, so results do not depend on how many cycles a call runs.
"""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Across
from hotlap.compute import compilers, devices, memory, mesh
from hotlap.compute.devices import Placement
from hotlap.compute.programs import CompiledCall
from hotlap.compute.settings import BUILT_IN
from hotlap.core import machine, seeds
from hotlap.envs.base import Envs
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.monitor.runner import IsDue, Progress, Runner
from hotlap.roles import buffers
from hotlap.roles.cycle import MOST_UPDATES, Acting, Cycle, Hyper, TrainState
from hotlap.roles.device_opponents import PoolKeeper
from hotlap.roles.learner import LearnerState
from hotlap.runners.job import Job
from hotlap.runners.loop import CallLog, Loop
from hotlap.runners.sync import SyncRunner
from hotlap.runs.settings import RunSettings

SECONDS_A_CALL = 1.0
_MOST_CYCLES, _MOST_STEPS, _MOST_GROWTH = 4096, 2**24, 8


def is_one_loop(envs: Envs, algo: Algorithm, run: RunSettings, model: Any = None) -> bool:
    """Whether training is one compiled loop. On a CPU, by default, only for a small `model`."""
    if not (isinstance(envs, JaxEnvs) and buffers.fits_a_device(algo, envs.spec)):
        return False
    if run.compiler == "xla" or run.devices > 1 or devices.find(run.device).platform != "cpu":
        return True
    is_free = run.compiler == "auto" and model is not None
    return is_free and buffers.is_light(algo, model, envs.spec, envs.size)


def vectorise(runners: Sequence[Runner]) -> None:
    """Compile the loops. Runners with equal `program_key`s share one, and must advance in turn."""
    alike = collections.defaultdict(list)
    for runner in runners:
        if isinstance(runner, CompiledRunner) and not runner.population:
            state = runner.state()
            shapes = tuple(map(np.shape, jax.tree.leaves(state)))
            alike[runner.program_key, shapes].append((runner, state))
    for pairs in alike.values():
        _Population(*zip(*pairs, strict=True))


class _Counts(NamedTuple):
    """The counters between two cycles."""

    steps: int
    pending: int
    learned_at: int


class CompiledRunner(SyncRunner):
    """Its host-side roles only save and restore, so its checkpoints match a `SyncRunner`'s."""

    population: "_Population | None" = None

    def __init__(self, job: Job, model: Any, placement: Placement, envs: JaxEnvs) -> None:
        algo, seed = job.algo, job.run.seed
        self.algo, self.placement, self._envs = algo, placement.for_environments(), envs
        self._actor = PoolKeeper(algo, model, envs, seed)
        self._buffer, self._on_device = buffers.for_a_device(algo, envs.spec, envs.size)
        rng = seeds.generator(seed, "shuffle")
        with compilers.collecting():  # What makes the first state is not the run's compiler.
            self._learner = LearnerState(algo, model, placement.device, envs.size, rng)
        self._key = seeds.generator(seed, "explore", 0).integers(2**32, size=2, dtype=np.uint32)
        self.step, self._schedules, self._spans = job.first_step, job.schedules, job.spans
        self.rate_names = (*algo.rates(), *algo.elapsed(0, 0))
        self._length = self._buffer.longest_turn
        self.steps_a_cycle = self._length * envs.size
        self._end = job.run.steps + self.steps_a_cycle

    @property
    def program_key(self) -> Any:
        cadence = self._counts, self._buffer.filled_at, self._end, tuple(self._spans.items())
        alone = self._envs.batch.functions.is_warp and id(self)
        # Rates are arguments of the loop. A user's algorithm may read them some other way too.
        rates = dict.fromkeys(self.algo.rates(), float) if type(self.algo) in BUILT_IN else {}
        settings = type(self.algo), *(self.algo.as_dict() | rates).items()
        return settings if rates else self.algo, self.cycle(False), self.placement, cadence, alone

    @property
    def model(self) -> Any:
        if self.population:
            self._learner.replace(self.population.fetch(self, lambda state: state.learner))
        return self._learner.model

    def advance(self, is_due: IsDue) -> Progress:
        assert self.population, "`vectorise` comes first"
        counts, plan, log = self.population.advance(self, is_due)
        progress = Progress(counts[-1].steps - counts[0].steps, warming_up=self._buffer.warming_up)
        ran = np.arange(MOST_UPDATES) < plan.updates[: len(counts) - 1, None]
        columns = {name: column[: len(ran)][ran] for name, column in log.metrics.items()}
        cycles, is_finite = ran.nonzero()[0], np.isfinite([*columns.values()]).all(0)
        # A divergence may be the cause of a later fault in an environment, or follow from one.
        faulty = np.flatnonzero(~is_finite)[:1]
        log.episodes.read(self._envs, min(cycles[faulty] + 1, default=len(ran)), progress)
        for update in faulty:
            row = {name: float(column[update]) for name, column in columns.items()}
            self._learner.counted(row, counts[cycles[update] + 1].steps)
        progress.updates, progress.columns = int(columns.pop("updates").sum(dtype=int)), columns
        self._learner.counted({"updates": progress.updates}, counts[-1].learned_at)
        self._buffer.move_to(*counts[-1][:2])
        self.step = counts[-2].steps
        return progress

    def save(self) -> dict[str, Any]:
        if self.population:
            learner, acting, stored, _, last = self.population.fetch(self, lambda state: state)
            self._learner.replace(learner)
            self._envs.packs = self._envs.batch.packing.pack(acting.envs)
            actor = self._actor
            actor.carry, actor.pool, actor.last_noise = acting.carry, acting.pool, last
            saved = self._on_device.to_host(self.algo.data(), stored, self._buffer.save())
            self._buffer.restore(saved, np.zeros(self._envs.size, bool))
        return super().save()

    def cycle(self, branching: bool) -> Cycle:
        sizes, across = (self._length, self._buffer.size), Across(mesh=self.placement.mesh)
        return Cycle(self._envs.batch, self._on_device, *sizes, self.rate_names, branching, across)

    def state(self) -> TrainState:
        running = self._envs.batch.packing.unpack(self._envs.packs)
        acting = Acting(running, self._actor.carry, self._actor.pool)
        stored = self._on_device.from_host(self.algo.data(), self._buffer.save(), self._end)
        return TrainState(
            self._learner.unpacked(), acting, stored, self._key, self._actor.last_noise
        )

    def write_plan(self, plan: Hyper, most: int, is_due: IsDue) -> list[_Counts]:
        """Plan up to `most` cycles. Returns the counters before the first and after each.

        The plan ends early when the monitor is due, the warm-up ends, or learning begins.
        """
        algo, buffer, counts = self.algo, self._buffer, [self._counts]
        warm_up, numbers, all_updates = algo.data().warm_up, list[float](), []
        for _ in range(most):
            before, pending, learned_at = counts[-1]
            steps, rates = before + self.steps_a_cycle, self._schedules.at(before)
            pending += buffer.earned(before, steps)
            updates = min(pending // buffer.size, MOST_UPDATES) * (steps >= buffer.filled_at)
            for number in range(MOST_UPDATES):
                if number < max(updates, 1):
                    rates |= algo.elapsed(steps if number else learned_at, steps)
                numbers += map(rates.__getitem__, self.rate_names)
            all_updates.append(updates)
            learned_at = steps if updates else learned_at
            counts.append(_Counts(steps, pending - updates * buffer.size, learned_at))
            if is_due(steps) or before < warm_up <= steps or self.begins_to_learn(*counts[-2:]):
                break
        rows = len(all_updates)
        starts = counts[0].steps + self.steps_a_cycle * np.arange(rows)
        plan.step[:rows], plan.at_random[:rows] = (
            np.stack(divmod(starts, 2**32), 1),
            starts < warm_up,
        )
        plan.updates[:rows], plan.rates.flat[: len(numbers)] = all_updates, numbers
        return counts

    def begins_to_learn(self, before: _Counts, after: _Counts) -> bool:
        return before.learned_at < self._buffer.filled_at <= after.learned_at

    @property
    def _counts(self) -> _Counts:
        return _Counts(self._buffer.steps, self._buffer.pending, self._learner.learned_at)


class _Population:
    """Runners that share a program. The first to advance makes the call for all of them."""

    def __init__(self, members: Sequence[CompiledRunner], states: Sequence[TrainState]) -> None:
        first = members[0]
        needed = 3 * sum(x.nbytes for x in jax.tree.leaves(states))
        sizes = {"jobs": len(members)} if members[1:] else {}
        sizes |= {k: x for k, x in first.algo.as_dict().items() if k == "buffer_size"}
        machine.require_memory(needed, "The compiled loop, with its copies for checkpoints,", sizes)
        stacked = jax.tree.map(lambda *own: np.stack(own), *states) if states[1:] else states[0]
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(stacked)
        rows = max(min(_MOST_CYCLES, _MOST_STEPS // first.steps_a_cycle), 1)
        rates = np.zeros((rows, MOST_UPDATES, len(first.rate_names)), np.float32)
        flags, updates = np.zeros(rows, bool), np.zeros(rows, np.int32)
        self._plan = Hyper(np.zeros((rows, 2), np.uint32), flags, updates, rates)
        self._own_plans = []
        if any(member.algo != first.algo for member in members):
            self._own_plans = [(member, jax.tree.map(np.copy, self._plan)) for member in members]
        place = first.placement
        cycle = first.cycle(
            branching=place.device.platform == "cpu" and not (states[1:] or place.mesh)
        )
        if not place.mesh and (shared := mesh.sharing(len(members), place.device)):
            place = place._replace(device=shared[0], compiler="xla", mesh=shared, splits_state=True)
        loop, example = Loop(cycle, self._structure, len(members)), (self._hyper(0), np.int32(0))
        try:
            with memory.advising(first.algo.as_dict() | sizes | {"envs": cycle.batch.size}):
                self._call = CompiledCall(loop, first.algo, leaves, example, place)
        except (jax.errors.JAXTypeError, AttributeError) as error:
            error.add_note(
                "In the compiled loop, an algorithm's rates and what its rng draws are traced. "
                "See Random numbers in docs/extending.md, or on a CPU set compiler=native."
            )
            raise
        self._rows = {id(member): row for row, member in enumerate(members)}
        self._unread: set[int] = set()
        self._cycles = 1
        for member in members:
            member.population, member.compiler = self, self._call.compiler

    def advance(
        self, member: CompiledRunner, is_due: IsDue
    ) -> tuple[list[_Counts], Hyper, CallLog]:
        if id(member) not in self._unread:
            counts = member.write_plan(self._plan, self._cycles, is_due)
            done, began = len(counts) - 1, time.perf_counter()
            self._log = self._call(self._hyper(done), np.int32(done))
            self._counts, self._unread = counts, set(self._rows)
            fitting = int(done * SECONDS_A_CALL / (time.perf_counter() - began))
            most = min(_MOST_GROWTH * self._cycles, len(self._plan.updates))
            # Steps that only fill the buffer say nothing of how long an update will take.
            slows = member.begins_to_learn(counts[0], counts[-1])
            self._cycles = 1 if slows else max(min(fitting, most), 1)
        self._unread.remove(id(member))
        return self._counts, self._plan, self._own(member, self._log)

    def fetch(self, member: CompiledRunner, part: Callable[[TrainState], Any]) -> Any:
        """On a CPU these are views, which last until the next call."""
        state = self._structure.unflatten(self._call.state[: self._structure.num_leaves])
        return self._own(member, jax.device_get(part(state)))

    def _hyper(self, cycles: int) -> Hyper:
        """The plan, with an axis for the members in its rates if theirs differ."""
        for member, own in self._own_plans if cycles else ():
            member.write_plan(own, cycles, lambda _: False)
        rates = [own.rates for _, own in self._own_plans]
        return self._plan._replace(rates=np.stack(rates, 1)) if rates else self._plan

    def _own(self, member: CompiledRunner, tree: Any) -> Any:
        row = self._rows[id(member)]
        return jax.tree.map(lambda x: x[row, ...], tree) if len(self._rows) > 1 else tree
