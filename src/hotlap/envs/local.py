"""Gymnasium environments stepped one after another in this process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core.errors import UsageError
from hotlap.core.seeds import global_generators
from hotlap.envs import masks
from hotlap.envs.actions import Actions
from hotlap.envs.base import Envs, Options, Step
from hotlap.envs.episodes import LARGEST, Episode, Tally, finite_number
from hotlap.envs.observations import Observations
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.source import OLD_API, Source, time_limit, wrappers
from hotlap.envs.spec import Spec

_LONGEST_REPLAY = 30_000
"""An episode with more steps than this is not kept for replaying, so memory stays flat."""


class _Slot:
    """One environment, and how its episode came about: a random state and the actions since."""

    def __init__(self, env: gym.Env, tally: Tally) -> None:
        self.env = env
        self.tally = tally
        self.idle = True
        self.observation: Any = None
        self.info: dict[str, Any] = {}
        self.seed = 0
        self.random_state: Any = None
        self.actions: list[Any] = []

    def reset(self, seed: int | None = None) -> None:
        self.tally.clear()
        self.actions.clear()
        if seed is None:
            generator = getattr(self.env.unwrapped.np_random, "bit_generator", None)
            self.random_state = generator.state if generator else None
            result = self.env.reset()
        else:
            self.seed, self.random_state = seed, None
            result = self._seeded_reset(seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(f"reset() did not return (observation, info). {OLD_API}")
        self.observation, self.info = result
        self.idle = False

    def _seeded_reset(self, seed: int) -> Any:
        try:
            return self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" in str(error) and "reset()" in str(error):
                raise UsageError(f"{error}. {OLD_API}") from None
            raise

    def step(self, action: Any, plain_action: Any) -> tuple[float, bool, bool]:
        result = self.env.step(action)
        if len(result) != 5:
            raise UsageError(f"step() returned {len(result)} values, not five. {OLD_API}")
        self.observation, reward, terminated, truncated, self.info = result
        if type(reward) is not float or not -LARGEST < reward < LARGEST:
            reward = finite_number(reward, "the reward")
        if len(self.actions) < _LONGEST_REPLAY:
            self.actions.append(plain_action)
        return reward, terminated, truncated

    def call(self, method: str) -> Any:
        return self.env.get_wrapper_attr(method)()


class LocalEnvs(Envs):
    """`first` is a copy that is already built. `offset` numbers these within a larger batch."""

    def __init__(
        self, source: Source, size: int, options: Options, first: gym.Env, offset: int = 0
    ) -> None:
        self.name, self.size, self._options = source.label, size, options
        self.time_limit = time_limit(first)
        self._seeded = contextlib.ExitStack()
        self._slots = [_Slot(first, Tally(offset, options.metrics))]
        try:
            for index in range(offset + 1, offset + size):
                env = source.build()
                assert isinstance(env, gym.Env)
                if any(env.unwrapped is slot.env.unwrapped for slot in self._slots):
                    raise UsageError(
                        f"{self.name} returns the same environment each time. "
                        "It has to build a new one at every call."
                    )
                self._slots.append(_Slot(env, Tally(index, options.metrics)))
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
        plain_actions = actions.tolist()
        ended = []
        for row, slot in enumerate(self._slots):
            if slot.idle:
                continue
            try:
                action = actions[row] if scalars else actions[row, ...]
                reward, end, cut = slot.step(action, plain_actions[row])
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
        return [
            {
                "seed": slot.seed,
                "random_state": slot.random_state,
                "actions": np.array(slot.actions, self.spec.actions.dtype),
                "observation": [array[row, ...] for array in self.observation],
                "score": slot.tally.score,
            }
            if len(slot.actions) == slot.tally.length
            else None
            for row, slot in enumerate(self._slots)
        ]

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        self._seed_globals(seeds)
        exact = []
        for slot, state, seed in zip(self._slots, saved, seeds, strict=True):
            exact.append(state is not None and self._replay(slot, state))
            if not exact[-1]:
                self._reset(slot, seed)
        self._look()
        return exact

    def close(self) -> None:
        with self._seeded as stack:
            while self._slots:
                stack.callback(self._slots.pop().env.close)

    def _seed_globals(self, seeds: Sequence[int]) -> None:
        # An evaluation's resets would make training draw the same numbers again and again.
        if self._options.autoreset:
            self._seeded.enter_context(global_generators(seeds[0]))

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

    def _reset(self, slot: _Slot, seed: int | None) -> None:
        try:
            slot.reset(seed)
        except Exception as error:
            self._blame(error, slot.tally.env, 0)

    def _read_mask(self, slot: _Slot, row: int, mask: np.ndarray | None) -> None:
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

    def _replay(self, slot: _Slot, state: dict[str, Any]) -> bool:
        """Play a saved episode again, and say whether it led to the same place."""
        self._reset(slot, state["seed"])
        if state["random_state"] is not None:
            slot.env.unwrapped.np_random.bit_generator.state = state["random_state"]
            self._reset(slot, None)
        actions = state["actions"].copy()
        try:
            for row, plain_action in enumerate(actions.tolist()):
                action = actions[row] if self._scalar_actions else actions[row, ...]
                reward, terminated, truncated = slot.step(action, plain_action)
                slot.tally.add(reward, slot.info)
                if terminated or truncated:
                    return False
        except Exception:
            # An episode that went another way may refuse an action that was legal in the first.
            return False
        reached = self.spec.observations.stack([slot.observation])
        pairs = zip(reached, state["observation"], strict=True)
        return slot.tally.score == state["score"] and all(np.array_equal(a[0], b) for a, b in pairs)
