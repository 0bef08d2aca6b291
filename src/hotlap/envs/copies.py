"""Building an environment's copies, checking that they are distinct, and closing them."""

import contextlib
import time
import weakref
from collections.abc import Callable
from typing import Any

from hotlap.core import terminal
from hotlap.core.errors import UsageError, no_exit

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_SECONDS_BETWEEN_LINES = 5


class CannotBuild(UsageError):
    """The environment's constructor raised an exception."""


class CannotBuildAnother(CannotBuild):
    """This process has built the environment before, and it may allow one instance only."""


class TooManyCopies(CannotBuild):
    """Some copies could be built and others not, though each had a process of its own."""


class SameObject(UsageError):
    """A factory gave an environment that is in use."""


def build(owner: Any, make: Callable[[], Any], count: int, first: Any = None) -> list[Any]:
    """Build `count` copies, which the `owner` holds until it releases them.

    An object that any owner already holds is refused.
    """
    built, shown_at = list[Any](), time.monotonic()
    try:
        for done in range(count):
            if done and time.monotonic() > shown_at + _SECONDS_BETWEEN_LINES:
                shown_at = time.monotonic()
                terminal.say(f"{done:,} of {count:,} environments are built.")
            env = make() if done or first is None else first
            own = [id(one.unwrapped) for one in (env, *members(env))]
            if len(set(own)) < len(own) or any(key in _owners for key in own):
                raise SameObject(
                    f"{owner.name} returns the same environment each time. "
                    "It has to build a new one at every call."
                )
            _owners.update(dict.fromkeys(own, owner))
            built.append(env)
    except BaseException:
        close(owner, built)
        raise
    return built


def close(owner: Any, built: list[Any]) -> None:
    """Close all the copies, even if closing one fails. The list is left empty."""
    release(owner)
    with no_exit(f"Closing {owner.name}"), contextlib.ExitStack() as stack:
        while built:
            stack.callback(built.pop().close)


def release(owner: Any) -> None:
    for key in [key for key, other in _owners.items() if other is owner]:
        del _owners[key]


def members(env: Any) -> list[Any]:
    """The sub-environments of a vector environment, if they are in this process."""
    inner = env.unwrapped
    listed = getattr(inner, "envs", ()) if hasattr(inner, "num_envs") else ()
    return [one for one in listed if hasattr(one, "unwrapped")] if isinstance(listed, list) else []
