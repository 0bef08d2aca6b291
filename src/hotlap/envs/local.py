"""Gymnasium environments stepped one after another in this process.

An episode is saved as the random state that it began in, and the actions that it has had since.
"""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from hotlap.core import seeds as generators
from hotlap.core.errors import FAILURES, UsageError
from hotlap.envs import copies, goals
from hotlap.envs.base import Options, Step
from hotlap.envs.kinds import OLD_API, can_save, layers, time_limit, wrong_step
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.source import Source
from hotlap.envs.tracker import TrackedEnvs
from hotlap.spaces import masks

_LONGEST_RECORD = 4 * 2**20
"""Bytes of actions. A longer episode is not kept for replaying, so the use of RAM stays flat."""

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


def generator_places(env: gym.Env) -> dict[str, tuple[Any, str]]:
    """Each random generator but `np_random`, as (object, attribute), since it may be replaced."""
    return {
        f"{depth}.{name}": (layer, name)
        for depth, layer in enumerate(reversed(layers(env)))
        for name, value in getattr(layer, "__dict__", {}).items()
        if isinstance(value, _GENERATORS) and name != "_np_random"
    }


def spaces_of(env: gym.Env, name: str) -> tuple[gym.Space, gym.Space]:
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gym.Space):
            raise UsageError(f"{name} must set self.{space} to a gymnasium.spaces space.")
    return env.observation_space, env.action_space


def stacks_frames(env: gym.Env) -> bool:
    is_wrapped = any(isinstance(x, gym.wrappers.FrameStackObservation) for x in layers(env))
    return is_wrapped or getattr(env.unwrapped, "stacks_frames", False)


class Curriculum(gym.Wrapper):
    """Its episodes depend on how earlier ones went, by a few numbers that a checkpoint holds."""

    progress: list[float]


class _Copy:
    """One environment, with the starting state and the actions of its current episode."""

    def __init__(self, env: Any) -> None:
        self.env, self.actions, self.origin = env, bytearray(), dict[str, Any]()
        self._curriculum = env if isinstance(env, Curriculum) else None

    def reset(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        self.actions.clear()
        if seed is None:
            self.origin["random_state"], self.origin["other_states"] = self.random_states()
            if self._curriculum:
                self.origin["progress"] = list(self._curriculum.progress)
            result = self.env.reset()
        else:
            self.origin = {"seed": seed, "random_state": None, "other_states": {}}
            result = self._seeded_reset(seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(f"reset() did not return (observation, info). {OLD_API}")
        return result

    def reset_as(self, saved: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        first, others = self.reset(saved["seed"]), saved.get("other_states", {})
        if saved["random_state"] is None:
            return first
        generators.set_state(self.env.unwrapped.np_random, saved["random_state"])
        for key in others.keys() & self._others.keys():
            generators.set_state(getattr(*self._others[key]), others[key])
        if self._curriculum:
            self._curriculum.progress = list(saved["progress"])
        return self.reset(None)

    def random_states(self) -> tuple[Any, dict[str, Any]]:
        """Of `np_random`, and of any other generators of the environment and its wrappers."""
        others = {key: generators.state_of(getattr(*place)) for key, place in self._others.items()}
        return generators.state_of(self.env.unwrapped.np_random), others

    def _seeded_reset(self, seed: int) -> Any:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" in str(error) and "reset()" in str(error):
                raise UsageError(f"{error}. {OLD_API}") from None
            raise
        self._others = generator_places(self.env)
        return result


class LocalEnvs(TrackedEnvs):
    """`first` is an environment that is already built, and becomes the first row."""

    _resets_any_row = True

    def __init__(
        self, source: Source, size: int, options: Options, first: gym.Env, offset: int = 0
    ) -> None:
        super().__init__(source, size, options, offset)
        self.time_limit, self._seeded = time_limit(first), contextlib.ExitStack()
        self.can_save_state = can_save(first) and not source.is_instance
        self._envs = copies.build(self, source.build, size, first)
        self._copies = list(map(_Copy, self._envs))

    def render(self) -> Clip:
        return clip_of(self._envs[0], self.name)

    def native_observations(self) -> list[Any]:
        if self.options.reading.frame_stack > 1:
            return [env.get_wrapper_attr("newest_frame") for env in self._envs]
        return super().native_observations()

    def record(self, recorder: Callable[..., Any]) -> None:
        for copy, env, episode in zip(self._copies, self._envs, self._episodes, strict=True):
            copy.env = recorder(env, self.spec, episode)

    def recorded(self) -> list[Any]:
        return [item for copy in self._copies for item in copy.env.take()]

    def save(self) -> list[dict[str, Any] | None]:
        saved, space = list[Any](), self.spec.actions
        for row, copy in enumerate(self._copies):
            actions = np.frombuffer(bytes(copy.actions), space.dtype).reshape(-1, *space.shape)
            now = self._moment(row, [array[row, ...] for array in self.observation])
            state = copy.origin | {"actions": actions} | now
            saved.append(state if len(actions) == self._episodes[row].length else None)
        if saved[0]:
            saved[0]["globals"] = generators.save_global_generators()
        return saved

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        self._seed_globals(seeds)
        self._play(np.ones(self.size, bool))
        exact = []
        for row, (state, seed) in enumerate(zip(saved, seeds, strict=True)):
            exact.append(state is not None and self._replay(row, state))
            if not exact[-1]:
                self._reset([row], [seed])
        # Restore the global generators even if no episode has used them yet.
        if saved[0] and "globals" in saved[0]:
            generators.restore_global_generators(saved[0]["globals"])
        self._look_afresh()
        return exact

    def reset(self, seeds: Sequence[int]) -> None:
        self._seed_globals(seeds)
        super().reset(seeds)

    def close(self) -> None:
        with self._seeded:
            copies.close(self, self._envs)

    def _reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> None:
        for index, row in enumerate(rows):
            try:
                self._episodes[row].begin(*self._copies[row].reset(seeds[index] if seeds else None))
            except FAILURES as error:
                self._blame(error, self._episodes[row].env, 0)
        if not hasattr(self, "spec"):
            self._find_spec(self._envs[0])

    def _send(self, actions: np.ndarray, record: Step | None) -> Iterator[Any]:
        # The environment may write to the action it is given, so its bytes are kept first.
        self._actions, self._bytes = actions, actions.tobytes()
        return map(self._step_one, self._rows)

    def _step_one(self, row: int) -> Any:
        copy, width = self._copies[row], self._action_bytes
        if len(copy.actions) < _LONGEST_RECORD:
            copy.actions += self._bytes[row * width : (row + 1) * width]
        action = self._actions[row] if self._is_scalar else self._actions[row, ...]
        result = copy.env.step(self.spec.actions.first(action[None]) if self._is_nested else action)
        if len(result) != 5:
            raise wrong_step(len(result))
        return result

    def _has_method(self, name: str) -> bool:
        return self._envs[0].has_wrapper_attr(name)

    def _call(self, row: int, name: str) -> Any:
        return masks.of_attribute(self._envs[row].get_wrapper_attr(name))

    def _find_spec(self, env: gym.Env) -> None:
        self._read_spaces(spaces_of(env, self.name), [env], stacks_frames(env))
        self.spec = dataclasses.replace(self.spec, goals=goals.find(env, self.spec))
        self._action_bytes = self.spec.actions.size * np.dtype(self.spec.actions.dtype).itemsize
        self._is_scalar = isinstance(env.action_space, gym.spaces.Discrete)
        self._is_nested = self.spec.actions.is_nested

    def _seed_globals(self, seeds: Sequence[int]) -> None:
        # An evaluation's resets would make training draw the same numbers again and again.
        if self.options.autoreset:
            self._seeded.enter_context(generators.global_generators(seeds[0]))

    def _moment(self, row: int, seen: list[np.ndarray]) -> dict[str, Any]:
        """The values that must match after a saved episode is replayed."""
        own, others = self._copies[row].random_states()
        states = {"random_state_now": own, "other_states_now": others}
        return {"observation": seen, "score": self._episodes[row].score} | states

    def _replay(self, row: int, saved: dict[str, Any]) -> bool:
        """Replay a saved episode's actions, and return whether it reached the same state."""
        episode = self._episodes[row]
        # An episode that went another way may refuse an action that was legal in the first.
        with contextlib.suppress(*FAILURES):
            episode.begin(*self._copies[row].reset_as(saved))
            for action in saved["actions"]:
                self._send(np.repeat(action[None], self.size, axis=0), None)
                seen, reward, *ends, info = self._step_one(row)
                episode.add(seen, reward, info)
                if any(ends):
                    return False
            reached = self.spec.observations.stack([episode.observation])
            now = self._moment(row, [array[0, ...] for array in reached])
            saved = saved | {"observation": list(self.spec.refit(saved["observation"]))}
            return data_equivalence(now, {key: saved.get(key, now[key]) for key in now}, True)
        return False
