"""Telling what an environment is: its kind, its wrappers, and whether it has Gymnasium's API."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from hotlap.core.errors import UsageError, described

OLD_API = (
    "Hotlap needs the Gymnasium API: subclass gymnasium.Env, return (observation, info) from "
    "reset(seed=None, options=None), and (observation, reward, terminated, truncated, info) "
    "from step(). The shimmy package can wrap an old Gym environment for you."
)

_FIVE_VALUES = (
    "Return (observation, reward, terminated, truncated, info), with anything else in info: "
    "--metric cost:sum logs info['cost']. Safety-Gymnasium has SafetyGymnasium2Gymnasium for that."
)

_JAX_INTERFACES = "step_env", "transition", "action_size"
"""An attribute that identifies each of gymnax, Gymnasium's FuncEnv and Brax."""

HOW_TO_WRAP = {
    "gymnasium": "It is called with the environment, and with each --wrapper-arg as a keyword.",
    "vector": "A vector environment needs its own kind, as in gymnasium.wrappers.vector.",
    "pettingzoo": "A game of several agents needs PettingZoo's kind of wrapper.",
}

IN_WORDS = {
    "jax": "which is written in JAX",
    "envpool": "which envpool steps",
    "vector": "which is a vector environment",
    "pettingzoo": "which is a game of several agents",
}

LIMITED_BY_THEIR_BACK_END = "jax", "pettingzoo"
"""The kinds whose back end applies `max_episode_steps`, with no wrapper."""


def modules_of(cls: type) -> list[str]:
    """The modules of a class and its bases. They identify a library without importing it."""
    return [base.__module__ for base in cls.__mro__]


def kind_of(env: Any) -> str:
    """The back end that steps this environment or class, or "" if none can."""
    env = env[0] if isinstance(env, tuple) and len(env) == 2 else env  # gymnax's, with parameters.
    cls = env if isinstance(env, type) else type(env)
    if "pettingzoo.utils.env" in modules_of(cls):
        return "pettingzoo"
    if issubclass(cls, gym.Env | VectorEnv):
        return "vector" if issubclass(cls, VectorEnv) else "gymnasium"
    return "jax" if is_pgx(env) or any(hasattr(env, part) for part in _JAX_INTERFACES) else ""


def is_pgx(env: Any) -> bool:
    return "pgx.core" in modules_of(env if isinstance(env, type) else type(env))


def layers(env: Any) -> list[Any]:
    """An environment, and all that it wraps, from the outside in."""
    inner = getattr(env, "__dict__", {}).get("env")
    is_bare = inner is None or env is getattr(env, "unwrapped", None)
    return [env] if is_bare else [env, *layers(inner)]


def can_save(env: Any) -> bool:
    is_plain = isinstance(env, gym.Env)
    return is_plain and env.has_wrapper_attr("get_state") and env.has_wrapper_attr("set_state")


def time_limit(env: gym.Env) -> int | None:
    limits = (x._max_episode_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit))
    return min(limits, default=None)


def wrong_step(count: int) -> UsageError:
    remedy = OLD_API if count < 5 else _FIVE_VALUES
    return UsageError(f"step() returned {count} values, not five. {remedy}")


def refuse_wrong_step(error: BaseException) -> None:
    """Explain the error if a wrapper or a vector environment could not unpack a step's result."""
    if isinstance(error, ValueError) and "values to unpack (expected 5" in str(error):
        remedy = _FIVE_VALUES if "too many" in str(error) else OLD_API
        said = f"It seems that step() returned other than five values. {remedy} {described(error)}"
        raise UsageError(said) from error
