"""A batch of environments as two pure functions, with its resets, masks, totals and checks."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hotlap.compute import devices
from hotlap.compute.arrays import Packing
from hotlap.compute.traces import is_key
from hotlap.core.errors import RunError, UsageError
from hotlap.envs.base import Options
from hotlap.jaxenvs import words
from hotlap.jaxenvs.interfaces import KEY, Functions, Outcome
from hotlap.spaces import masks
from hotlap.spaces.fields import BadData, NotFinite, follow
from hotlap.spaces.spec import Spec


class EpisodeState(NamedTuple):
    """An episode in progress. `state` and `seen` are the environment's, stored as `words`."""

    state: Any
    seen: Any
    mask: Any
    length: Array
    score: Array
    totals: Any


class Running(NamedTuple):
    """An environment's state. Its random numbers depend only on `key` and `steps`.

    With domain randomisation, it keeps its own physics `model` from one episode to the next.
    """

    episode: EpisodeState
    key: Array
    steps: Array
    model: tuple[Any, ...]


class Report(NamedTuple):
    """The part of a step's result that the host reads.

    `fault` is 0, or an index into `Batch.faults` that counts from 1. It is negative if the fault
    was in the reset that followed the step.
    """

    ended: Any
    length: Any
    score: Any
    totals: Any
    fault: Any

    @classmethod
    def blank(cls, batch: "Batch") -> "Report":
        whole, real = np.zeros(batch.size, np.int32), np.zeros(batch.size, np.float32)
        return cls(np.zeros(batch.size, bool), whole, real, [real] * len(batch.metrics), whole)


class Stepped(NamedTuple):
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Any
    next_mask: Any
    valid: Any
    report: Report


@dataclasses.dataclass(frozen=True)
class Batch:
    """Equal batches share their compiled code."""

    functions: Functions
    options: Options
    size: int

    @cached_property
    def first(self) -> Outcome:
        """The shapes of a reset's results."""
        with self._own_code():
            return self.functions.traced[0].eval_shape(KEY, *self.functions.model_shapes)

    @cached_property
    def spec(self) -> Spec:
        own, ones = self.functions, jax.tree.map(lambda x: np.ones(x.shape, bool), self.first[1:3])
        spaces = own.observed(self.options.reading.revision), own.action_space
        read = partial(self.options.spec, spaces, has_method=partial(hasattr, own.env))
        spec = read(Outcome(None, *ones))
        if spec.mask and spec.mask.place == "observation" and self.options.mask == "auto":
            spec = read(Outcome(None, ones[0] | self._first_of(spec.mask.key), ones[1]))
        if spec.observations.lists or spec.observations.has_one_of or spec.actions.has_one_of:
            raise UsageError(
                "An array in JAX has one shape, so it cannot be a Sequence or a OneOf. "
                "Use a Dict of padded arrays, with one that says which of them count."
            )
        return spec

    def _first_of(self, key: str) -> dict[str, Any]:
        """This key of a first observation. Its values show whether it can be an action mask."""
        if all(x.dtype == bool for x in jax.tree.leaves(self.first.observation[key])):
            return {}
        with self._own_code():
            pick = jax.jit(lambda seed: self.functions.traced[0](seed).observation[key])
            return {key: jax.device_get(pick(np.zeros(KEY.shape, KEY.dtype)))}

    @cached_property
    def _later(self) -> Outcome:
        """The shapes of a step's results."""
        spec = self.spec
        zeros = spec.actions.nest(np.zeros(x.shape) for x in spec.actions.parts)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.first.state)
        with self._own_code():
            action, length = jax.eval_shape(self._typed, zeros), jax.ShapeDtypeStruct((), np.int32)
            model = self.functions.model_shapes
            later = self.functions.traced[1].eval_shape(KEY, state, action, length, *model)
            masks.refuse_late(
                masks.late_keys(self.options.mask, spec.actions, spec.mask), later.info
            )
        return later

    @cached_property
    def metrics(self) -> list[Any]:
        """The requested metrics that are in the environment's info."""
        return [metric for metric in self.options.metrics if metric.key in self._later.info]

    @cached_property
    def _types(self) -> tuple[Any, Any]:
        """The types of the state and observation. A reset may give an int for a float."""

        def widest(first: Any, later: Any) -> Any:
            dtype = later.dtype if is_key(later) else jnp.result_type(first, later)
            return jax.ShapeDtypeStruct(later.shape, dtype)

        with self._own_code():
            return jax.tree.map(widest, self.first[:2], self._later[:2])

    @cached_property
    def packing(self) -> Packing:
        keys = jax.ShapeDtypeStruct((self.size, *KEY.shape), KEY.dtype)
        return Packing.of(jax.eval_shape(self.reset, keys)[0], lambda _: None)

    @cached_property
    def faults(self) -> list[BadData]:
        """The error for each check, in order. If several checks fail, the first is reported."""
        numbers = ["the reward", *(f"info[{metric.key!r}]" for metric in self.metrics)]
        numbers += [field.name for field in self.spec.observations.fields]
        misfits = [
            f"{x.name} is outside its space"
            if x.counts
            else f"{x.name} holds values that its space's {x.dtype} cannot"
            for x in self.spec.observations.fields
        ]
        misfits.append("the action mask must hold only 0 and 1")
        misfits.append("the action mask allows no action, but the state is not terminal")
        return [*(NotFinite(f"{name} is not finite") for name in numbers), *map(BadData, misfits)]

    def reset(self, keys: Array) -> tuple[Running, Array]:
        """Returns each environment's fault code too."""
        with self._own_code():
            episodes, faults = jax.vmap(self._begin)(keys, models := self.functions.models(keys))
        return Running(episodes, keys, jnp.zeros(self.size, np.uint32), models), faults

    def look(self, episodes: EpisodeState) -> tuple[Any, Any]:
        """The observations and masks, as a policy reads them."""
        with self._own_code():
            return jax.vmap(self._stored)(self.native(episodes)[1]), episodes.mask

    def native(self, episodes: EpisodeState) -> tuple[Any, Any]:
        """The state and the observation, in the environment's own types."""
        return jax.tree.map(words.join, episodes[:2], self._types)

    def step(self, running: Running, actions: Any, branching: bool) -> tuple[Running, Stepped]:
        """`actions` are in the environment's units.

        With `branching`, resets are computed only in steps that end an episode. That saves time on
        a CPU. On a GPU the branch needs a round trip to the host, which pays only if resets are
        slow: Playground's cheetah takes 200 physics steps for one.
        """
        before, keys, count, models = running
        folded = partial(jax.vmap(jax.random.fold_in), keys)
        with self._own_code():
            after, stepped = jax.vmap(self._advance)(folded(2 * count), before, actions, models)
        ended, fault = stepped.report.ended, stepped.report.fault

        def start_again() -> tuple[EpisodeState, Array]:
            with self._own_code():
                begun, faults = jax.vmap(self._begin)(folded(2 * count + 1), models)
            return where_rows(ended, begun, after), jnp.where(ended & (faults < 0), faults, fault)

        if self.options.autoreset and (branching or self.functions.is_engine):
            after, fault = jax.lax.cond(
                any_of(ended), start_again, lambda kept=(after, fault): kept
            )
        elif self.options.autoreset:
            after, fault = start_again()
        report = stepped.report._replace(fault=fault)
        return Running(after, keys, count + 1, models), stepped._replace(report=report)

    def placed(self, wanted: devices.Placement) -> devices.Placement:
        """The placement for a program that only steps the batch. Cameras use any GPU."""
        if self.functions.worlds and (device := devices.find("auto")).platform != "cpu":
            wanted = wanted if wanted.device == device else devices.placement_on(device)
        return wanted.for_environments()._replace(compiles_quickly=self.functions.is_engine)

    def decode(self, actions: Array) -> Any:
        """Convert an algorithm's actions to the environment's structure and units."""
        return self.spec.actions.nest(iter(self.spec.actions.decode_parts(actions)))

    @contextlib.contextmanager
    def _own_code(self) -> Iterator[None]:
        """Trace the environment in its own precision, and name it in any error about its data."""
        try:
            with self.functions.own_options():
                yield
        except BadData as error:
            raise RunError(f"In {self.functions.name}, {error}.") from None

    def _begin(self, key: Array, model: Any) -> tuple[EpisodeState, Array]:
        zeros: Any = np.int32(0), np.float32(0), [np.float32(0)] * len(self.metrics)
        kept, passed = self._kept(self.functions.traced[0](key, *model))
        return EpisodeState(*kept, *zeros), -_first_false([True] * (1 + len(self.metrics)) + passed)

    def _advance(
        self, key: Array, before: EpisodeState, action: Any, model: Any
    ) -> tuple[EpisodeState, Stepped]:
        state, seen = self.native(before)
        length = before.length + self.functions.is_own_turn(state)
        outcome = self.functions.traced[1](key, state, self._typed(action), length, *model)
        reward = _one(outcome.reward, "the reward", np.float32)
        terminated = _one(outcome.terminated, "the flag of an episode's end", bool)
        truncated = _one(outcome.truncated, "the flag of a time-out", bool)
        # An evaluation makes an assumed cut itself, so that it can report it.
        if self.options.autoreset or not self.functions.has_assumed_limit:
            is_late = length >= (self.functions.time_limit or np.iinfo(np.int32).max)
            truncated |= is_late & self.functions.is_own_turn(outcome.state)
        values = [_one(outcome.info[m.key], f"info[{m.key!r}]", np.float32) for m in self.metrics]
        each = zip(self.metrics, before.totals, values, strict=True)
        totals = [metric.fold(total, value, length, jnp) for metric, total, value in each]
        finite = [jnp.isfinite(number) for number in (reward, *values)]
        sums = where_rows(jnp.stack(finite).all(), (before.score + reward, totals), before[-2:])
        kept, passed = self._kept(outcome._replace(terminated=terminated))
        after, fault = EpisodeState._make((*kept, length, *sums)), _first_false(finite + passed)
        valid = fault == 0
        terminated, truncated = terminated & valid, truncated | ~valid
        led_to = where_rows(valid, self._stored(outcome.observation), self._stored(seen))
        mask = None if after.mask is None else after.mask | terminated | ~valid
        report = Report(terminated | truncated, length, after.score, after.totals, fault)
        reward = jnp.where(valid, reward, 0)
        return after, Stepped(reward, terminated, truncated, led_to, mask, valid, report)

    def _typed(self, action: Any) -> Any:
        return self.spec.actions.nest(
            jnp.asarray(follow(path, action, "action"), jax.dtypes.canonicalize_dtype(part.dtype))
            for path, part in self.spec.actions.leaves
        )

    def _kept(self, outcome: Outcome) -> tuple[Any, list[Any]]:
        """The state, observation and mask to store, and the results of the checks on them."""
        kept = jax.tree.map(words.split, outcome[:2], self._types)
        fields = self.spec.observations.fields
        given = [field.to_stored(jnp.asarray(field.pick(outcome.observation))) for field in fields]
        passed = [x.dtype.kind in "iub" or jnp.isfinite(x.astype(np.float32)).all() for x in given]
        passed += [field.fits(x) for field, x in zip(fields, given, strict=True)]
        if (source := self.spec.mask) is None:
            return (*kept, None), passed
        env, actions = self.functions.env, self.spec.actions
        mask = source.fetch(*outcome[1:3], lambda name: getattr(env, name)(outcome.state))
        legal = (mask := masks.flatten(mask, actions, xp=jnp)) != 0
        allows = jnp.stack([legal[own].any() for own in actions.entries]).all()
        passed += [outcome.terminated | holds for holds in ((mask == legal).all(), allows)]
        return (*kept, legal), passed

    def _stored(self, seen: Any) -> tuple[Array, ...]:
        fields = self.spec.observations.fields
        return tuple(x.to_stored(jnp.asarray(x.pick(seen))).astype(x.dtype) for x in fields)


@jax.custom_batching.custom_vmap
def any_of(flags: Array) -> Array:
    """Gives one flag for all seeds under `vmap`, since a batched `cond` runs both branches."""
    return flags.any()


any_of.def_vmap(lambda _, __, flags: (any_of(flags), False))


def _first_false(checks: list[Any]) -> Array:
    """The number of the first check that fails, counted from 1. It is 0 if all pass."""
    first = jnp.int32(0)
    for number, holds in reversed(list(enumerate(checks, 1))):
        first = jnp.where(holds, first, number)
    return first


def _one(value: Any, name: str, dtype: Any) -> Array:
    if isinstance(value, Mapping) or jnp.size(value) != 1:
        raise BadData(f"{name} must be one number, but it is {jax.tree.map(jnp.shape, value)}")
    return jnp.asarray(value).reshape(()).astype(dtype)


def where_rows(rows: Array, chosen: Any, others: Any) -> Any:
    def pick(a: Array, b: Array) -> Array:
        return jnp.where(rows.reshape(rows.shape + (1,) * (a.ndim - rows.ndim)), a, b)

    return jax.tree.map(pick, chosen, others)
