"""Acting on images whose frames are on the device, and collecting rollouts there."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.compute.arrays import Packing, copied
from hotlap.compute.devices import usual_options
from hotlap.compute.programs import CompiledCall
from hotlap.envs.base import Envs, Rollout, Step, goes_on
from hotlap.nets.cells import masked_carry
from hotlap.roles import exploration
from hotlap.roles.actor import ActorStep, Collector
from hotlap.roles.mirror import Exchange, Mirror, start
from hotlap.roles.rollout_buffer import RolloutBuffer
from hotlap.roles.state import Packs


class _Act(NamedTuple):
    """Its state is the weights' packs, a ring for each image, and the notes of a turn, if any."""

    packing: Packing
    exchanges: tuple[tuple[int, Exchange], ...]

    def __call__(self, algo: Algorithm, state: Packs, new: Any, seen: Any, *rest: Any) -> Any:
        mask, carry, continues, noise, row = rest
        first, seen, changed = len(self.packing.groups), list(seen), {}
        for index, (place, exchange) in enumerate(self.exchanges):
            written, seen[place] = exchange(None, state[first + index :], new[index], seen[place])
            changed[first + index] = written[0]
        model, carry = self.packing.unpack(state[:first]), masked_carry(carry, continues)
        action, carry, notes = algo.act_and_note(model, tuple(seen), mask, carry, noise)
        if notes is not None:
            changed[len(state) - 1] = state[-1].at[row].set(notes)
        return changed, (action, carry)


class MirroredCollector(Collector):
    """A collector whose steps hold frame numbers in place of images. Only actions leave the device.

    During a rollout the recurrent state stays on the device, and `carry` is its value at the start.
    """

    def __init__(self, algo: Algorithm, model: Any, envs: Envs, *rest: int, mirror: Mirror) -> None:
        self._rings, self._lock = mirror
        self._placement = next(iter(mirror.rings.values())).placement
        self._pixels = Step.blank(envs.spec, envs.size)
        self._led_to: Any = None
        super().__init__(algo, model, envs, *rest)

    def collect(self, length: int, rates: Rates, at_random: bool) -> Iterator[ActorStep]:
        envs, rings = self.envs, list(self._rings.values())
        if at_random:
            row = self._rows[0]
            row.action[...] = envs.spec.random(self.rng, envs.observation, envs.mask)
            with self._lock:
                self._look(row.step)
            yield self._step(row)
            return
        held = self._algo.held_noise(self.rng, self._model, envs.size)
        if held is not None:
            self.rollout.held_noise[...] = held
            held = jax.device_put(held, self._placement.device)
        carry, continues = self.carry, np.ones(envs.size, bool)
        if carry is not None:
            self.rollout.carry[...] = carry
        for index, noise in enumerate(self.noise(rates, length, envs.size)):
            row, began = self._rows[index], time.perf_counter()
            rest = self._arguments(
                carry, continues, noise if held is None else (noise, held), index
            )
            with self._lock:
                seen, new = self._look(row.step), [frames.unsent() for frames in rings]
                action, carry = start(self._act, len(self._weights), rings, new, seen, *rest)
            row.action[...] = np.asarray(action)
            self.seconds_acting += time.perf_counter() - began
            continues = goes_on(self._step(row).step)
            yield row
        self.carry = masked_carry(jax.device_get(carry), continues)
        self.last_noise = exploration.after(self.rollout, rates, self.last_noise)

    def gathered(self) -> Rollout:
        """The last rollout, with its images and notes copied into new arrays on the device."""
        before, after = (
            _with(seen, {i: frames.take(seen[i]) for i, frames in self._rings.items()})
            for seen in (self.rollout.observation, self.rollout.next_observation)
        )
        notes = None if self._notes is None else copied(self._act.state[self._notes])
        return self.rollout._replace(observation=before, next_observation=after, notes=notes)

    @usual_options()
    def _prepare(self, length: int, noise: Any) -> ActorStep:
        algo, envs, rings = self._algo, self.envs, self._rings
        inputs = self._model, envs.observation, envs.mask, self.carry, noise
        action, _, notes = jax.eval_shape(lambda inputs: algo.act_and_note(*inputs), inputs)
        state = [*self._weights, *(frames.ring_shape for frames in rings.values())]
        self._notes = None if notes is None else len(state)
        state += [] if notes is None else [np.zeros((length, *notes.shape), notes.dtype)]
        steps = Step.blank(envs.spec, length, envs.size)
        before, after = (
            _with(seen, {i: np.zeros((length, envs.size, x.depth), int) for i, x in rings.items()})
            for seen in (steps.observation, steps.next_observation)
        )
        function = _Act(self._packing, tuple((i, x.exchange) for i, x in rings.items()))
        new, seen = [x.nothing_new for x in rings.values()], tuple(x[0] for x in before)
        example = new, seen, *self._arguments(self.carry, steps.valid[0], noise, 0)
        self._act = CompiledCall(function, algo, state, example, self._placement)
        self._calls["act",] = self._act
        return ActorStep(steps._replace(observation=before, next_observation=after), action)

    def _arguments(self, carry: Any, continues: Any, noise: Any, row: int) -> tuple[Any, ...]:
        """The call's other arguments. Unused ones are None, so that they are not transferred."""
        continues = None if carry is None else continues
        return (
            self.envs.mask,
            carry,
            continues,
            noise,
            None if self._notes is None else np.int32(row),
        )

    def _look(self, step: Step) -> tuple[np.ndarray, ...]:
        """Number the images to act on. Returns the observation, with slots in their places."""
        seen, numbers = self.envs.observation, step.observation
        for i, frames in self._rings.items():
            numbers[i][...] = frames.latest if seen is self._led_to else frames.put_before(seen[i])
        return _with(seen, {i: frames.slots(numbers[i]) for i, frames in self._rings.items()})

    def _step(self, row: ActorStep) -> ActorStep:
        step, rings, pixels = row.step, self._rings, self._pixels
        before = _with(step.observation, {i: pixels.observation[i] for i in rings})
        after = _with(step.next_observation, {i: pixels.next_observation[i] for i in rings})
        record = step._replace(observation=before, next_observation=after)
        self.envs.step_into(self.envs.spec.actions.decode(row.action), record)
        self._led_to = after
        with self._lock:
            for i, frames in rings.items():
                step.next_observation[i][...] = frames.put_after(before[i], after[i])
        return row


class MirroredRollouts(RolloutBuffer):
    def __init__(self, length: int, actor: MirroredCollector) -> None:
        super().__init__(length, actor.envs.size, actor.gathered())
        self._actor = actor

    def take(self, rng: np.random.Generator, rates: Rates) -> Rollout:
        self._rollout = self._actor.gathered()
        return super().take(rng, rates)


def _with(observation: Sequence[Any], parts: Mapping[int, Any]) -> tuple[Any, ...]:
    return tuple(parts.get(place, x) for place, x in enumerate(observation))
