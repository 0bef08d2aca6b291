"""Goal environments, by Gymnasium-Robotics' convention: detecting one, and scoring other goals."""

from typing import Any

import gymnasium as gym

from hotlap.envs.episodes import finite_number
from hotlap.envs.kinds import layers
from hotlap.spaces.spec import Goals, Spec

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

NEEDS = (
    f"a Gymnasium environment, not a vector one, with compute_reward and a Dict observation "
    f"without images, whose {ACHIEVED} and {DESIRED} are arrays of one kind"
)


def place_of_goal(spec: Spec) -> int | None:
    """The desired goal's index among the fields, whether or not hindsight can use it."""
    paths = [field.path[:1] for field in spec.observations.fields]
    return paths.index((DESIRED,)) if (DESIRED,) in paths else None


def find(env: gym.Env, spec: Spec) -> Goals | None:
    """None unless the environment has all that hindsight `NEEDS`."""
    place, fields = place_of_goal(spec), spec.observations.fields
    if place is None or any(field.frames for field in fields):
        return None
    keys: Any = env.observation_space
    achieved, desired = keys.get(ACHIEVED), keys[DESIRED]
    are_boxes = isinstance(achieved, gym.spaces.Box) and isinstance(desired, gym.spaces.Box)
    fits = are_boxes and achieved.shape == desired.shape and fields[place].dtype == "float32"
    if desired.shape is None or not (fits or achieved == desired):
        return None
    rules = GoalFunctions(env)
    return Goals(place, rules.can_terminate) if rules.has_reward else None


class GoalFunctions:
    """An environment's `compute_reward` and `compute_terminated`, with its reward wrappers.

    Each call is for one step, with that step's `info`, as the environment's own calls are.
    """

    def __init__(self, env: gym.Env) -> None:
        self._reward, outside = _method(env, "compute_reward")
        self._terminated, _ = _method(env, "compute_terminated")
        self._wrappers = [x for x in reversed(outside) if isinstance(x, gym.RewardWrapper)]
        self.has_reward, self.can_terminate = bool(self._reward), bool(self._terminated)

    def reward(self, achieved: Any, desired: Any, info: dict[str, Any]) -> float:
        reward: Any = finite_number(self._reward(achieved, desired, info), "its reward")
        for wrapper in self._wrappers:
            reward = wrapper.reward(reward)
        return float(reward)

    def terminated(self, achieved: Any, desired: Any, info: dict[str, Any]) -> bool:
        return self.can_terminate and bool(self._terminated(achieved, desired, info))


def _method(env: gym.Env, name: str) -> tuple[Any, list[Any]]:
    """The outermost method of this name, or None; and the wrappers outside its owner."""
    for depth, layer in enumerate(every := layers(env)):
        method = getattr(layer, name, None)
        # A subclass of GoalEnv need not implement all that it inherits.
        if callable(method) and not getattr(method, "__isabstractmethod__", False):
            return method, every[:depth]
    return None, []
