"""The Actor: it chooses a model's actions, and keeps the recurrent state and exploration noise."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.compute.arrays import Packing, join_axes
from hotlap.compute.devices import Placement, placement_of
from hotlap.compute.programs import CompiledCall
from hotlap.core import seeds
from hotlap.envs.base import Envs, Rollout, Step, goes_on
from hotlap.nets.cells import masked_carry
from hotlap.roles import exploration
from hotlap.roles.state import Packs, packing_of


class ActorStep(NamedTuple):
    """One step of every environment, and the rest of its row in a `Rollout`."""

    step: Step
    action: np.ndarray
    held_noise: Any = None
    notes: Any = None
    carry: Any = None


class _Query(NamedTuple):
    method: str
    packing: Packing

    def __call__(self, algo: Algorithm, weights: Packs, *arguments: Any) -> Any:
        return {}, getattr(algo, self.method)(self.packing.unpack(weights), *arguments)


class Actor:
    """Acts in `size` episodes at once. `placement` defaults to that of the model's device."""

    def __init__(
        self,
        algo: Algorithm,
        model: Any,
        rng: np.random.Generator,
        size: int = 1,
        placement: Placement | None = None,
    ) -> None:
        self.placement = placement or placement_of(model)
        self._algo, self._model, self.rng, self._size = algo, model, rng, size
        self._packing = packing_of(model, algo.independent_part, "model")
        self._weights: Packs = self._packing.pack(model)
        self._calls: dict[tuple[Any, ...], CompiledCall] = {}
        self.last_noise = exploration.start(algo, model, size)
        self.reset()

    def reset(self) -> None:
        """Clear the recurrent state of every episode."""
        width = self._algo.carry_size(self._model)
        self.carry: Any = np.zeros((self._size, width), np.float32) if width else None

    def use(self, weights: Packs) -> None:
        self._weights = weights
        for call in self._calls.values():
            call.load(weights)

    def noise(self, rates: Rates, *batch: int) -> np.ndarray:
        drawn = exploration.draw(self._algo, self.rng, self._model, rates, self.last_noise, *batch)
        noise, self.last_noise = drawn
        return noise

    def save_noise(self) -> dict[str, Any]:
        return {"random_state": self.rng.bit_generator.state, "last_noise": self.last_noise}

    def restore_noise(self, saved: dict[str, Any]) -> None:
        self.rng.bit_generator.state = saved["random_state"]
        # A resume may have changed `noise_repeat`, or made room for more entities to pick from.
        last: Any = saved.get("last_noise")
        if np.shape(last) == np.shape(self.last_noise):
            self.last_noise = last

    def choose(self, observation: Any, mask: Any, carry: Any, rates: Rates | None) -> Any:
        """Actions and the next carry. With None for `rates`, the actions are greedy."""
        noise = None if rates is None else self.noise(rates, len(observation[0]))
        return self.ask("act", observation, mask, carry, noise)

    def act(self, observation: Any, mask: Any, rates: Rates | None, playing: Any = None) -> Any:
        """Act with the actor's own carry, which advances only in episodes that are `playing`."""
        action, carry = self.choose(observation, mask, self.carry, rates)
        moves_on = carry is None or playing is None
        self.carry = carry if moves_on else np.where(playing[:, None], carry, self.carry)
        return action

    def forget(self, row: int) -> None:
        if self.carry is not None:
            self.carry[row] = 0

    def observe(self, step: Step) -> None:
        if self.carry is not None:
            self.carry = masked_carry(self.carry, goes_on(step))

    def ask(self, method: str, *arguments: Any) -> Any:
        """`algo.method(model, observation, ...)`, for a batch of any size."""
        return self._compiled(method, *arguments)(*arguments)

    def _compiled(self, method: str, observation: Any, *rest: Any) -> CompiledCall:
        key = method, *[x.shape for x in observation], *[part is None for part in rest]
        if key not in self._calls:
            query, example = _Query(method, self._packing), (observation, *rest)
            call = CompiledCall(query, self._algo, self._weights, example, self.placement)
            self._calls[key] = call
        return self._calls[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": {}, "_packing": None, "placement": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Equinox knows parts of a tree's structure by their identity, which a copy would lose.
        vars(self).update(state, placement=placement_of(state["_model"]))
        self._packing = packing_of(self._model, self._algo.independent_part, "model")


class Explorer(Actor):
    """An actor with training environments. `branch` gives each worker its own noise."""

    def __init__(self, algo: Algorithm, model: Any, envs: Envs, seed: int, *branch: int) -> None:
        super().__init__(algo, model, seeds.generator(seed, "explore", *branch), envs.size)
        self.envs, self._seed = envs, seed
        self.seconds_acting = 0.0

    def save(self) -> dict[str, Any]:
        return self.save_noise() | {"carry": self.carry, "envs": self.envs.save()}

    def restore(self, saved: dict[str, Any] | None, step: int) -> np.ndarray:
        """Returns a mask of the episodes that restart because they could not be restored."""
        saved = saved or self.save() | {"envs": [None] * self._size}
        self.restore_noise(saved)
        fresh = seeds.env_seeds(self._seed, "restart", self._size, skip=step)
        exact = np.array(self.envs.restore(saved["envs"], fresh))
        if self.carry is not None:
            self.carry = masked_carry(saved["carry"].reshape(self.carry.shape), exact)
        return ~exact


class Collector(Explorer):
    """Collects `length` steps at a time into `rollout`, whose arrays it reuses."""

    def __init__(
        self, algo: Algorithm, model: Any, envs: Envs, length: int, seed: int, *branch: int
    ) -> None:
        super().__init__(algo, model, envs, seed, *branch)
        spare = np.random.default_rng(0)
        held = algo.held_noise(spare, model, envs.size)
        noise = algo.noise(spare, model, algo.final_rates(), envs.size)
        steps, action, _, notes, _ = self._prepare(length, noise if held is None else (noise, held))
        chosen = action, held, notes, self.carry
        chosen = jax.tree.map(lambda x: np.zeros((length, *x.shape), x.dtype), chosen)
        self._whole, self._joined = ActorStep(steps, *chosen), dict[int, ActorStep]()
        leaves, structure = jax.tree.flatten(self._whole)
        self._rows = [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]
        shared = {name: getattr(steps, name) for name in Rollout._fields if name in Step._fields}
        if not algo.data().next_masks:
            del shared["next_mask"]
        action, held, notes, _ = chosen
        self.rollout = Rollout(
            **shared, action=action, held_noise=held, carry=self._rows[0].carry, notes=notes
        )

    def _prepare(self, length: int, noise: Any) -> ActorStep:
        """Compile acting. Returns blank steps for a rollout, with one step's action and notes."""
        envs = self.envs
        example = envs.observation, envs.mask, self.carry, noise
        self._act = self._compiled("act_and_note", *example)
        action, _, notes = self._act.blank()
        return ActorStep(Step.blank(envs.spec, length, envs.size), action, notes=notes)

    def collect(self, length: int, rates: Rates, at_random: bool) -> Iterator[ActorStep]:
        """`length` steps of every environment; or one, with random legal actions."""
        envs, act, decode = self.envs, self._act.run, self.envs.spec.actions.decode
        if at_random:
            row = self._rows[0]
            row.action[...] = envs.spec.random(self.rng, envs.observation, envs.mask)
            envs.step_into(decode(row.action), row.step)
            yield row
            return
        held = self._algo.held_noise(self.rng, self._model, envs.size)
        if held is not None:
            self.rollout.held_noise[...] = held
        for index, noise in enumerate(self.noise(rates, length, envs.size)):
            step, action, _, notes, carry = row = self._rows[index]
            began = time.perf_counter()
            results = act((*envs.observation, envs.mask, self.carry, noise, held))
            self.seconds_acting += time.perf_counter() - began
            action[...] = results[0]
            if notes is not None:
                notes[...] = results[-1]
            envs.step_into(decode(action), step)
            if carry is not None:
                carry[...], self.carry = self.carry, results[1]
                self.observe(step)
            yield row
        if self.last_noise is not None:
            self.last_noise = exploration.after(self.rollout, rates, self.last_noise)

    def collect_joined(self, length: int, rates: Rates, at_random: bool) -> list[ActorStep]:
        """`collect`, with time merged into the batch axis, so that a buffer adds it in one call."""
        episodes, count = [], 0
        for row in self.collect(length, rates, at_random):
            episodes += row.step.episodes
            count += 1
        if count not in self._joined:
            self._joined[count] = join_axes(jax.tree.map(lambda x: x[:count], self._whole))
        (joined := self._joined[count]).step.episodes[:] = episodes
        return [joined]
