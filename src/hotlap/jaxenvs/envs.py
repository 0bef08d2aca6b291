"""JAX environments as a back end like any other: stepped from Python, or from a scan."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute import arrays, devices
from hotlap.compute.programs import CompiledCall
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings
from hotlap.envs.base import Envs, Options, Step
from hotlap.envs.check import notices
from hotlap.envs.episodes import Episode
from hotlap.envs.kinds import is_pgx
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.source import Source, jax_has_64_bits
from hotlap.jaxenvs import libraries
from hotlap.jaxenvs.batch import Batch, Report, Running, Stepped
from hotlap.jaxenvs.boards import Pgx
from hotlap.jaxenvs.interfaces import Brax, Functions, adapt
from hotlap.spaces.fields import NotFinite

_PRIVILEGED = "privileged_state"
"""Playground's key for what a simulator knows, and a robot does not."""


class _Reset(NamedTuple):
    batch: Batch

    def __call__(self, _: Any, __: Any, seeds: Any) -> Any:
        running, faults = self.batch.reset(jax.vmap(jax.random.PRNGKey)(seeds))
        return {}, (self.batch.packing.pack(running, jnp), self.batch.look(running.episode), faults)


class _Look(NamedTuple):
    batch: Batch

    def __call__(self, _: Any, __: Any, episodes: Any) -> Any:
        return {}, self.batch.look(episodes)


class _Step(NamedTuple):
    batch: Batch
    branching: bool

    def __call__(self, _: Any, packs: Any, actions: Any) -> Any:
        batch = self.batch
        running, stepped = batch.step(batch.packing.unpack(packs), actions, self.branching)
        changed = dict(enumerate(batch.packing.pack(running, jnp)))
        return changed, (stepped, batch.look(running.episode))


class JaxEnvs(Envs):
    """The environments are on the CPU until `place` moves them. `packs` holds their state."""

    backend = "jax"
    plays_through = True
    """Whether whole episodes can be one compiled call, with no opponent to ask in between."""

    def __init__(self, functions: Functions, size: int, options: Options) -> None:
        self.name, self.size = functions.name, size
        with devices.usual_options():
            self.batch, self.time_limit = Batch(functions, options, size), functions.time_limit
            self.spec, info = self.batch.spec, self.batch.first.info
        if functions.has_assumed_limit:
            self.facts = {"episode limit": f"{self.time_limit:,} steps, or set max_episode_steps"}
        space = functions.observed(options.reading.revision)
        self.notices = notices.find([functions.env], space, self.spec, options.mask, info)
        seen = [field.path for field in self.spec.observations.fields]
        if seen[1:] and (_PRIVILEGED,) in seen and isinstance(functions, Brax):
            self.defaults = {"critic_only": (_PRIVILEGED,)}
        self._placement = self.batch.placed(devices.choose("cpu", 1, None, role="environments"))
        self._step: CompiledCall | None = None
        self._idle, self.packs = np.zeros(size, bool), list[Any]()

    def place(self, placement: Any) -> None:
        if placement.device.platform == "cpu":
            placement = self._placement._replace(compiler=placement.compiler)
        self.packs, self._step = list(map(np.array, self.packs)), None
        self._placement = self.batch.placed(placement)._replace(precision="float32")

    def refuse_unused(self, chosen: Mapping[str, Any]) -> None:
        super().refuse_unused(chosen)
        if "devices" in chosen and self.batch.functions.is_warp:
            raise UsageError("Warp steps its batch on one device. Use impl=jax, or devices=1.")

    def reset(self, seeds: Sequence[int]) -> None:
        self._idle = np.arange(self.size) >= len(seeds)
        every = np.resize(np.array(seeds, np.int32), self.size)
        start = CompiledCall(_Reset(self.batch), Settings(), [], [every], self._placement)
        packs, (self.observation, self.mask), faults = start(every)
        for env in np.flatnonzero(faults * ~self._idle).tolist():
            self._blame(self.batch.faults[-faults[env] - 1], env, 0)
        self._take(packs)

    def step(self, actions: np.ndarray) -> Step:
        before, playing = (self.observation, self.mask), ~self._idle
        report = (stepped := self._advance(actions)).report
        report = report._replace(ended=report.ended & playing, fault=report.fault * playing)
        if not self.batch.options.autoreset:
            self._idle = self._idle | report.ended
        ends = stepped.terminated & playing, stepped.truncated & playing
        reward, valid = np.where(playing, stepped.reward, 0), stepped.valid & playing
        after = stepped.next_observation, stepped.next_mask
        return Step(*before, reward, *ends, *after, valid, self.episodes(report))

    def episodes(self, report: Report, envs: Any = None) -> list[Episode]:
        """The episodes that ended in a report. Any fault but a blow-up is raised.

        `envs` gives each entry's environment. By default that is its index on the last axis.
        """
        where = report.ended.nonzero()
        episodes, faults = self._listed(report, where, envs), report.fault[where]
        for index in np.flatnonzero(faults).tolist():
            own, fault = episodes[index], self.batch.faults[abs(faults[index]) - 1]
            if faults[index] < 0 or not isinstance(fault, NotFinite):
                self._blame(fault, own.env, own.length if faults[index] > 0 else 0)
            episodes[index] = own._replace(
                blow_up=f"In {self._where(own.env, own.length)}, {fault}."
            )
        return episodes

    def native_observations(self) -> list[Any]:
        _, seen = self.batch.native(self._running().episode)
        return [jax.tree.map(lambda x, row=row: x[row], seen) for row in range(self.size)]

    def unfinished(self) -> list[Episode]:
        return self._listed(self._running().episode, (~self._idle).nonzero())

    def render(self) -> Clip:
        own = self.batch.functions
        first = jax.tree.map(lambda x: x[0, ...], self._running().episode)
        with jax.enable_x64(own.x64):
            state = jax.tree.map(jnp.asarray, self.batch.native(first)[0])
            return clip_of(
                own.env, self.name, lambda: own.draw(state), own.frame_rate, own.cannot_draw
            )

    def save(self) -> list[dict[str, Any] | None]:
        """The first entry holds the whole batch."""
        return [{"arrays": arrays.name_arrays(self._running())}, *[None] * (self.size - 1)]

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        self.reset(seeds)
        try:
            # Earlier formats also stored the parts of a state that no step reads.
            kept, stored = arrays.names(self._running()), (saved[0] or {})["arrays"].items()
            own = {k: x for k, x in stored if k in kept or not k.startswith("episode.state.")}
            running = arrays.fill(self._running(), own)
        except (KeyError, UsageError):  # Its arguments or its metrics have changed.
            return [False] * self.size
        self._take(self.batch.packing.pack(running))
        look = CompiledCall(_Look(self.batch), Settings(), [], [running.episode], self._placement)
        self.observation, self.mask = look(running.episode)
        return [True] * self.size

    def close(self) -> None:
        self._step = None

    def _advance(self, actions: np.ndarray) -> Stepped:
        return self._call(_Step, actions)

    def _call(self, kind: Any, actions: np.ndarray, *more: Any) -> Any:
        given = jax.tree.map(_narrowed, self.spec.actions.batched(actions)), *more
        if self._step is None:
            function = kind(self.batch, self._placement.device.platform == "cpu")
            self._step = CompiledCall(function, Settings(), self.packs, given, self._placement)
        result, (self.observation, self.mask) = self._step(*given)
        self.packs = self._step.state[: len(self.packs)]
        return result

    def _take(self, packs: list[Any]) -> None:
        self.packs = packs
        if self._step:
            self._step.load(packs)

    def _running(self) -> Running:
        return self.batch.packing.unpack(list(map(np.array, self.packs)))

    def _listed(self, each: Any, where: tuple[np.ndarray, ...], envs: Any = None) -> list[Episode]:
        names = [metric.name for metric in self.batch.metrics]
        rows = where[-1] if envs is None else envs[where]
        columns = (x[where].tolist() for x in (each.score, each.length, *each.totals))
        return [
            Episode(env, score, length, dict(zip(names, totals, strict=True)))
            for env, score, length, *totals in zip(rows.tolist(), *columns, strict=True)
        ]


def functions_of(source: Source, size: int, built: Any = None) -> Functions:
    """They hold no state, so all the batches of a source share them, unless they have cameras."""
    source = libraries.for_batch(source, size)
    return source.shared(lambda: _adapted(source, built), lambda x: not x.worlds)


def _adapted(source: Source, built: Any) -> Functions:
    """The environment's module or constructor may also enable 64 bits for the whole process."""
    with jax.enable_x64(True) if source.x64 else contextlib.nullcontext():
        env = built or source.build()
        with devices.usual_options(jax_has_64_bits()):
            return Pgx(env, source) if is_pgx(env) else adapt(env, source)


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype({"int64": "int32", "float64": "float32"}.get(array.dtype.name, array.dtype))
