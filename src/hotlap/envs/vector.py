"""A user's own Gymnasium vector environment, in any autoreset mode."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from hotlap.core.errors import RunError, UsageError, no_exit
from hotlap.envs import copies
from hotlap.envs.base import Options, Step
from hotlap.envs.check.notices import Notice
from hotlap.envs.kinds import refuse_wrong_step, wrong_step
from hotlap.envs.rendering import Clip, clip_of
from hotlap.envs.source import Source
from hotlap.envs.tracker import IN_PLACE, TrackedEnvs
from hotlap.spaces import masks
from hotlap.spaces.fields import BadData

_LAST_MASK = "hotlap_last_mask"

_UNSEEDED = Notice(
    "envpool takes its seeds when a pool is made, so this one ignores the run's seed.",
    "Give the environment's id with --backend envpool, and Hotlap seeds every pool.",
)


class InfoRow(Mapping[str, Any]):
    """One environment's part of a batched info, in which `_key` marks the rows that have `key`."""

    def __init__(self, info: Mapping[str, Any], row: int) -> None:
        self._info, self._row = info, row

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        value = self._info[key]
        return InfoRow(value, self._row) if isinstance(value, Mapping) else value[self._row]

    def __contains__(self, key: object) -> bool:
        given = self._info.get(f"_{key}")
        return key in self._info and (given is None or bool(given[self._row]))

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._info if not str(key).startswith("_") and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _row(space: gym.Space, batch: Any, row: int) -> Any:
    """Gymnasium's own `iterate` cannot take a batch of sequences or of texts apart."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _row(part, batch[key], row) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_row(part, own, row) for part, own in zip(space, batch, strict=True))
    return batch[row]


class _CopiesFinalStep(gym.Wrapper):
    """SyncVectorEnv resets before it hands over `final_obs`, and does not copy it first."""

    mask_method: str | None = None

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        observation, reward, terminated, truncated, info = result
        if not (terminated or truncated):
            return result
        info = {k: v.copy() if isinstance(v, np.ndarray | list) else v for k, v in info.items()}
        if self.mask_method and not terminated:
            mask = masks.of_attribute(self.env.get_wrapper_attr(self.mask_method))
            info[_LAST_MASK] = copy.deepcopy(mask)
        return copy.deepcopy(observation), reward, terminated, truncated, info


class VectorEnvs(TrackedEnvs):
    """Every sub-environment steps every time, so idle rows are read too, and need legal actions."""

    _done: np.ndarray

    def __init__(self, source: Source, _: int, options: Options, env: VectorEnv) -> None:
        super().__init__(source, env.num_envs, options)
        self._env, self.time_limit = env, None
        self._owned = [] if source.is_instance else copies.build(self, source.build, 1, env)
        # Vector environments of one class can share their metadata, so the attribute comes first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._is_envpool, self._members = hasattr(env.unwrapped, "all_env_ids"), list[Any]()
        self._resets_any_row = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            self._members = env.unwrapped.envs
            self._members[:] = map(_CopiesFinalStep, self._members)

    def reset(self, seeds: Sequence[int]) -> None:
        super().reset([seeds[0]] * self.size)
        self._idle, self._resetting = np.arange(self.size) >= len(seeds), np.zeros(self.size, bool)
        self._play(~self._idle)

    def native_observations(self) -> list[Any]:
        return [self._observation(row) for row in range(self.size)]

    def render(self) -> Clip:
        return clip_of(
            self._env, self.name, lambda: None if (x := self._env.render()) is None else x[0]
        )

    def close(self) -> None:
        self._members[:] = [wrapper.env for wrapper in self._members]
        self._members = []
        copies.close(self, self._owned)

    def _reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> None:
        how: dict[str, Any] = {"options": {"reset_mask": np.isin(range(self.size), rows)}}
        if seeds:
            how = {"seed": None if self._is_envpool else seeds[0]}
        if seeds or self._mode is AutoresetMode.DISABLED or not self._done[rows[0]]:
            with no_exit(self.name):
                (self._native, self._infos), self._masks = self._env.reset(**how), None
        self._begin(rows)
        if not hasattr(self, "spec"):
            self._find_spec(self._env)

    def _send(self, actions: np.ndarray, record: Step) -> Iterator[Any]:
        try:
            with no_exit(self.name):
                result = self._env.step(self.spec.actions.batched(actions))
        except ValueError as error:
            refuse_wrong_step(error)
            raise
        if len(result) != 5:
            raise wrong_step(len(result))
        (self._native, rewards, *ends, self._infos), self._masks = result, None
        self._done = np.array(ends, bool).any(0) & ~self._resetting
        try:
            if not (layout := self.spec.observations).has_one_of:
                layout.write_batch(record.next_observation, slice(None), self._native)
        except BadData as error:
            raise RunError(f"In the vector environment {self.name}, {error}.") from None
        steps = list(zip(rewards, *np.array(ends, bool).tolist(), strict=True))
        return (self._completed(row, *steps[row]) for row in self._rows)

    def _completed(self, row: int, reward: Any, end: bool, cut: bool) -> Any:
        is_needed = self.spec.mask or self.spec.observations.has_one_of
        seen, info = self._observation(row) if is_needed else IN_PLACE, self._info(row)
        if (end or cut) and self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise UsageError(
                    f"{self.name} resets in the same step, but gives no info['final_obs'], "
                    "so the last observation of an episode is lost."
                )
            seen, info = info["final_obs"], ChainMap(info.get("final_info", {}), {_LAST_MASK: None})
        return seen, reward, end, cut, info

    def _start_again(self, ended: list[int]) -> None:
        self._begin(resting := np.flatnonzero(~(self._playing | self._done)).tolist())
        self._look(resting)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = self._done
        elif done := np.flatnonzero(self._done).tolist():
            self._reset(done, None)
            self._look(done)
        if blown := [row for row in ended if not self._done[row]]:
            self._reset(blown, None)
            self._look(blown)
        self._idle[ended] = not self.options.autoreset
        self._play(~(self._idle | self._resetting))

    def _has_method(self, name: str) -> bool:
        inner: Any = self._env.unwrapped
        can_ask = hasattr(inner, "call")
        return hasattr(inner, name) or (can_ask and all(inner.call("has_wrapper_attr", name)))

    def _call(self, row: int, name: str) -> Any:
        inner: Any = self._env.unwrapped
        if _LAST_MASK not in (info := self._episodes[row].info):
            if self._masks is None:
                own = getattr(inner, name, None)
                self._masks = inner.call(name) if own is None else masks.of_attribute(own)
            return self._masks[row]
        if info[_LAST_MASK] is None and self.options.last_masks:
            raise UsageError(
                f"{self.name} resets before {name}() can give the mask at the end of a "
                "truncated episode, which the target needs. Put the mask in "
                "info['action_mask'], or use autoreset_mode='NextStep'."
            )
        return info[_LAST_MASK] if self.options.last_masks else self.spec.all_legal()

    def _find_spec(self, env: VectorEnv) -> None:
        spaces = env.single_observation_space, env.single_action_space
        self._read_spaces(spaces, [env, *copies.members(env)[:1]])
        self.notices, mask = [*self.notices, *[_UNSEEDED] * self._is_envpool], self.spec.mask
        if mask and mask.place == "method" and not hasattr(env.unwrapped, mask.key):
            for member in self._members:
                member.mask_method = mask.key if self.options.last_masks else None

    def _begin(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._episodes[row].begin(self._observation(row), self._info(row))

    def _observation(self, row: int) -> Any:
        return _row(self._env.single_observation_space, self._native, row)

    def _info(self, row: int) -> Any:
        """`DictInfoToList` gives one for each environment."""
        infos = self._infos
        return infos[row] if isinstance(infos, list) else infos and InfoRow(infos, row)
