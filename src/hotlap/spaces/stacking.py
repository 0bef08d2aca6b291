"""`frame_stack`: the last few observations as one, leaf by leaf and oldest first."""

import math
from collections.abc import Container, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.spaces.masks import USUAL_KEYS
from hotlap.spaces.reading import FRAME

_NOT_STACKED = {"achieved_goal", "desired_goal"}.union(*USUAL_KEYS.values())
"""Hindsight needs a single goal, and an action needs a single mask."""


class FrameStack(gym.Wrapper):
    """An episode's first observation fills the stack. The key that `mask` names is not stacked.

    Gymnasium's own wrapper would also stack masks and goals, and turn a MultiDiscrete into numbers.
    """

    newest_frame: Any = None

    def __init__(self, env: gym.Env, size: int, mask: str) -> None:
        super().__init__(env)
        self.observation_space = _stacked(env.observation_space, size, {mask, *_NOT_STACKED})
        if self.observation_space == env.observation_space:
            raise UsageError(
                "frame_stack has no effect on lists, masks and goals, and the observation has "
                "nothing else. Leave it out."
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.newest_frame, info = self.env.reset(seed=seed, options=options)
        self._stack = _pushed(self.observation_space, None, self.newest_frame)
        return self._stack, info

    def step(self, action: Any) -> Any:
        self.newest_frame, *rest = self.env.step(action)
        self._stack = _pushed(self.observation_space, self._stack, self.newest_frame)
        return self._stack, *rest


def _stacked(space: spaces.Space, size: int, kept: Container[str] = ()) -> spaces.Space:
    stack: spaces.Space
    match space:
        case spaces.Dict():
            return spaces.Dict({k: x if k in kept else _stacked(x, size) for k, x in space.items()})
        case spaces.Tuple():
            return spaces.Tuple(_stacked(part, size) for part in space)
        case spaces.Box():
            stack = gym.vector.utils.batch_space(space, size)
        case spaces.MultiBinary():
            stack = spaces.MultiBinary([size, *space.shape])
        case spaces.Discrete() | spaces.MultiDiscrete():
            choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
            stack = spaces.MultiDiscrete(
                np.stack([choices] * size), start=np.stack([space.start] * size)
            )
        case _:
            return space
    setattr(stack, FRAME, space)
    return stack


def _pushed(space: Any, stack: Any, seen: Any) -> Any:
    """A new stack, which ends in `seen`."""
    if hasattr(space, FRAME):
        frame = np.asarray(seen)[None]
        if frame.size == 1 == math.prod(space.shape[1:]):
            frame = frame.reshape(1, *space.shape[1:])  # One number may be nested in any way.
        earlier = [frame] * (space.shape[0] - 1) if stack is None else [stack[1:]]
        return np.concatenate([*earlier, frame])
    if isinstance(space, spaces.Dict) and isinstance(seen, Mapping):
        return {k: _pushed(space.get(k), stack and stack.get(k), x) for k, x in seen.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_pushed, space, stack or [None] * len(space), seen))
    return seen
