"""Gymnasium environments stepped one after another in this process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core import seeds as generators
from hotlap.core.errors import UsageError
from hotlap.envs import masks
from hotlap.envs.actions import Actions
from hotlap.envs.base import Envs, Options, Step
from hotlap.envs.episodes import Episode, Tally
from hotlap.envs.observations import Observations
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.slot import Slot
from hotlap.envs.source import Source, time_limit, wrappers
from hotlap.envs.spec import Spec


class LocalEnvs(Envs):
    """`first` is a copy that is already built. `offset` numbers these within a larger batch."""

    def __init__(
        self, source: Source, size: int, options: Options, first: gym.Env, offset: int = 0
    ) -> None:
        self.name, self.size, self._options = source.label, size, options
        self.time_limit = time_limit(first)
        self._seeded = contextlib.ExitStack()
        self._slots = [Slot(first, Tally(offset, options.metrics))]
        try:
            for index in range(offset + 1, offset + size):
                env = source.build()
                assert isinstance(env, gym.Env)
                if any(env.unwrapped is slot.env.unwrapped for slot in self._slots):
                    raise UsageError(
                        f"{self.name} returns the same environment each time. "
                        "It has to build a new one at every call."
                    )
                self._slots.append(Slot(env, Tally(index, options.metrics)))
        except BaseException:
            self.close()
            raise
        self._tallies = [slot.tally for slot in self._slots]

    def reset(self, seeds: Sequence[int]) -> None:
        self._seed_globals(seeds)
        for slot in self._slots:
            slot.idle = True
        for slot, seed in zip(self._slots, seeds, strict=False):
            self._reset(slot, seed)
        if not hasattr(self, "spec"):
            self._find_spec()
        self._look()

    def step(self, actions: np.ndarray) -> Step:
        size, spec = self.size, self.spec
        rewards = [0.0] * size
        terminated, truncated, valid = np.zeros(size, bool), np.zeros(size, bool), self._playing
        after, after_mask = spec.observations.zeros(size), spec.all_legal(size)
        write, scalars = spec.observations.write, self._scalar_actions
        # The environment may write to the action it is given, so the record is taken first.
        record = actions.astype(spec.actions.dtype, copy=False).tobytes()
        width = len(record) // size
        ended = []
        for row, slot in enumerate(self._slots):
            if slot.idle:
                continue
            try:
                action = actions[row] if scalars else actions[row, ...]
                reward, end, cut = slot.step(action, record[row * width : (row + 1) * width])
                write(after, row, slot.observation)
                if not end and (slot.info or after_mask is not None):
                    self._read_mask(slot, row, after_mask)
                slot.tally.add(reward, slot.info)
            except Exception as error:
                self._blame(error, slot.tally.env, slot.tally.length + 1)
            rewards[row] = reward
            if end or cut:
                terminated[row], truncated[row] = end, cut
                ended.append(row)
        self._check_finite(after, self._tallies)
        step = Step(
            self.observation, self.mask, np.array(rewards, np.float32), terminated, truncated,
            after, after_mask, valid, [self._slots[row].tally.episode() for row in ended],
        )  # fmt: skip
        self.observation, self.mask = after, after_mask
        if ended:
            self._start_again(ended)
        return step

    def native_observations(self) -> list[Any]:
        return [slot.observation for slot in self._slots]

    def unfinished(self) -> list[Episode]:
        return [slot.tally.episode() for slot in self._slots if not slot.idle]

    def render(self) -> Clip:
        return clip_of(self._slots[0].env, self.name)

    def save(self) -> list[dict[str, Any] | None]:
        saved = [
            slot.save(self.spec, [array[row, ...] for array in self.observation])
            for row, slot in enumerate(self._slots)
        ]
        if saved[0]:
            saved[0]["globals"] = generators.save_global_generators()
        return saved

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        self._seed_globals(seeds)
        exact = []
        for slot, state, seed in zip(self._slots, saved, seeds, strict=True):
            exact.append(state is not None and slot.replay(self.spec, state))
            if not exact[-1]:
                self._reset(slot, seed)
        # An episode that has drawn nothing from them so far may do so later.
        if saved[0] and "globals" in saved[0]:
            generators.restore_global_generators(saved[0]["globals"])
        self._look()
        return exact

    def close(self) -> None:
        with self._seeded as stack:
            while self._slots:
                stack.callback(self._slots.pop().env.close)

    def _seed_globals(self, seeds: Sequence[int]) -> None:
        # An evaluation's resets would make training draw the same numbers again and again.
        if self._options.autoreset:
            self._seeded.enter_context(generators.global_generators(seeds[0]))

    def _find_spec(self) -> None:
        slot = self._slots[0]
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(slot.env, space, None), gym.Space):
                raise UsageError(f"{self.name} must set self.{space} to a gymnasium.spaces space.")
        actions = Actions.of(slot.env.action_space)
        mask = masks.find_mask(
            self._options.mask, actions, slot.observation, slot.info, slot.env.has_wrapper_attr
        )
        stacked = bool(wrappers(slot.env, gym.wrappers.FrameStackObservation))
        stacked |= getattr(slot.env.unwrapped, "stacks_frames", False)
        self.spec = Spec(Observations.of(slot.env.observation_space, stacked), actions, mask)
        self._scalar_actions = isinstance(slot.env.action_space, gym.spaces.Discrete)
        self._late_mask_keys = masks.late_keys(self._options.mask, actions, mask)

    def _reset(self, slot: Slot, seed: int | None) -> None:
        try:
            slot.reset(seed)
        except Exception as error:
            self._blame(error, slot.tally.env, 0)

    def _read_mask(self, slot: Slot, row: int, mask: np.ndarray | None) -> None:
        spec = self.spec
        if mask is not None and spec.mask is not None:
            given = spec.mask.fetch(slot.observation, slot.info, slot.call)
            mask[row] = masks.read_mask(given, spec.actions)
        masks.refuse_late(self._late_mask_keys, slot.info)

    def _look(self, rows: Sequence[int] | None = None) -> None:
        """Read the observations to act on: those of `rows`, or all of them afresh."""
        if rows is None:
            self._note_who_plays()
            rows = np.flatnonzero(self._playing).tolist()
            self.observation = self.spec.observations.zeros(self.size)
            self.mask = self.spec.all_legal(self.size)
        else:
            self.observation = tuple([array.copy() for array in self.observation])
            self.mask = None if self.mask is None else self.mask.copy()
        for row in rows:
            slot = self._slots[row]
            try:
                self.spec.observations.write(self.observation, row, slot.observation)
                self._read_mask(slot, row, self.mask)
            except Exception as error:
                self._blame(error, slot.tally.env, slot.tally.length)
        self._check_finite(self.observation, self._tallies)

    def _start_again(self, rows: Sequence[int]) -> None:
        if not self._options.autoreset:
            for row in rows:
                self._slots[row].idle = True
            self._note_who_plays()
            return
        for row in rows:
            self._reset(self._slots[row], None)
        self._look(rows)

    def _note_who_plays(self) -> None:
        self._playing = np.array([not slot.idle for slot in self._slots])
