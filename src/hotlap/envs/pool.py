"""Environments that envpool steps, on threads of its own.

Left alone, envpool resets on the step after an episode's end, and discards that step's action.
Resetting at once gives the records that Gymnasium's environments give.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, repeat
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core import machine
from hotlap.core.errors import RunError, UsageError
from hotlap.envs import registry
from hotlap.envs.base import Options, Step
from hotlap.envs.rendering import Clip
from hotlap.envs.source import Source
from hotlap.envs.tracker import IN_PLACE, TrackedEnvs
from hotlap.envs.vector import InfoRow
from hotlap.spaces.fields import BadData

_NO_LIMIT = 2**31 - 1


class PoolEnvs(TrackedEnvs):
    """Atari and football subclass it, for their own options and preprocessing."""

    frame_rate: float = 30
    stacks_frames = reads_info = False
    _resets_any_row = True

    def __init__(self, source: Source, size: int, options: Options) -> None:
        assert isinstance(source.maker, registry.Task)
        if options.mask not in ("auto", "none"):
            raise UsageError(f"{source.label} has no action masks on envpool. Use mask=auto.")
        source.check_args()
        super().__init__(source, size, dataclasses.replace(options, mask="none"))
        self._id, self._pool_options = source.maker.id, self._configure(source.args)
        self._pool_options |= {"render_mode": "rgb_array"} if source.renders else {}
        self._limit = source.max_episode_steps

    def native_observations(self) -> list[Any]:
        if self._is_packed:
            return list(map(tuple, np.hstack(self.observation).tolist()))
        return list(self.observation[0].astype(self._space.dtype).reshape(-1, *self._space.shape))

    def render(self) -> Clip:
        try:
            return Clip([np.array(self._pool.render([0])[0])], self.frame_rate)
        except RuntimeError as error:
            raise UsageError(f"envpool could not render {self._id}: {error}") from None

    def close(self) -> None:
        self._pool: Any = None  # Its threads end with its last reference.

    def _configure(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """envpool's own options, from the environment's arguments."""
        return dict(args)

    def _make(self, seeds: Sequence[int], limit: int | None) -> tuple[Any, Any, int]:
        """Make a pool, as envpool takes seeds only then. Returns both spaces and the time limit."""
        options = self._pool_options | {"num_threads": min(len(seeds), machine.cores())}
        options |= {"max_episode_steps": limit} if limit else {}
        try:
            with warnings.catch_warnings():
                # envpool describes float32 spaces with float64 limits.
                warnings.filterwarnings("ignore", ".*precision lowered")
                make = registry.envpool(self._id).make_gymnasium
                self._pool = pool = make(self._id, num_envs=len(seeds), seed=list(seeds), **options)
                return pool.observation_space, pool.action_space, pool.config["max_episode_steps"]
        except (TypeError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(
                f"envpool could not build {self._id} with {self._pool_options}: {cause}"
            ) from None

    def _step_pool(self, actions: np.ndarray, rows: np.ndarray) -> Any:
        return self._pool.step(actions, rows)

    def _reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> None:
        if seeds:
            self.close()
            about = self._make(seeds, self._limit)
            if not hasattr(self, "spec"):
                self._find_spec(*about)
        seen, info = self._pool.reset(np.array(rows))
        for index, row in enumerate(rows):
            self._episodes[row].begin(seen[index], InfoRow(info, index))

    def _send(self, actions: np.ndarray, record: Step) -> Iterator[Any]:
        rows = np.flatnonzero(self._playing)
        seen, *columns, info = self._step_pool(actions[rows], rows)
        seen = tuple(seen.T) if self._is_packed else seen
        try:
            self.spec.observations.write_batch(record.next_observation, rows, seen)
        except BadData as error:
            raise RunError(f"In {self.name}, {error}.") from None
        is_read = self.reads_info or self.options.metrics
        infos: Any = map(InfoRow, repeat(info), count()) if is_read else repeat({})
        return zip(repeat(IN_PLACE), *(column.tolist() for column in columns), infos)

    def _find_spec(self, observations: Any, actions: Any, limit: int) -> None:
        self._space, self.time_limit = observations, limit if limit < _NO_LIMIT else None
        if isinstance(actions, gym.spaces.Box) and actions.dtype == np.float64:
            # Gymnasium's are float32, and a policy has to fit both back ends.
            actions = gym.spaces.Box(np.float32(actions.low), np.float32(actions.high))
        # envpool packs the choices of a Tuple into one vector of integers.
        may_be_packed = observations.dtype == np.int32 and len(observations.shape or ()) == 1
        if may_be_packed and self._id in gym.registry and self.options.reading.shapes > 1:
            with gym.make(self._id) as env:
                if isinstance(env.observation_space, gym.spaces.Tuple):
                    observations = env.observation_space
        self._is_packed = observations is not self._space
        self._read_spaces((observations, actions), stacked=self.stacks_frames)
