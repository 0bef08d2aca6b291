"""Whether the code that a run names may be imported.

It may if this user has trained with that code and those arguments, or has given `--trust`. Either
leaves an empty marker file in the user's state folder. So an archive cannot bring a marker along,
and a run stays trusted when it is moved.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import platformdirs

from hotlap.core import terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.envs import resolving
from hotlap.envs.kinds import kind_of
from hotlap.envs.source import EnvLike, Source
from hotlap.envs.wrappers import GYMNASIUM, Wrappers
from hotlap.runs.config import Config, stored_arguments


def environment(given: EnvLike | Source | None, file: Config, trust: bool) -> Source:
    """The environment that the user names, or else the file's, if that is trusted."""
    if given is not None:
        return resolving.resolve(given)
    if file.env is None:
        raise UsageError("Name an environment, as in: hotlap train CartPole-v1")
    if trust:
        remember(file)
    elif (marker := _marker(file)) and not os.path.isfile(marker):  # noqa: PTH113  (It never raises.)
        raise UsageError(
            f"This run names the code {file.env}, and there is no record that you trained it. "
            "Importing that code runs it. If you trust the run, add --trust (trust=True in "
            f"Python), or name the code yourself, as in {terminal.command('--env', file.env)}."
        )
    return resolving.resolve_recorded(file.env)


def wrappers(recorded: Wrappers, trust: bool) -> Wrappers:
    """Import the recorded wrappers. A function is loaded only if this user has trained with it."""
    if recorded.code:
        return recorded
    again = terminal.command(*(word for name in recorded.names for word in ("--wrapper", name)))
    for name in (name for name in recorded.names if "<" in usercode.split(name)[1]):
        raise UsageError(
            f"The wrapper {name} cannot be imported. Give all the run's wrappers again, with "
            "--wrapper FILE.py:NAME (wrapper= in Python)."
        )
    marker = _marker_of_wrappers(recorded)
    is_known = not marker or os.path.isfile(marker)  # noqa: PTH113
    if not (is_known or trust):
        raise UsageError(
            "This run names wrappers, and there is no record that you trained it. Importing their "
            "code runs it. If you trust the run, add --trust (trust=True in Python), or name the "
            f"code yourself, as in {again}."
        )
    for name in recorded.names:
        try:
            found = usercode.load(name)
        except UsageError as error:
            raise UsageError(f"{error} Name the run's wrappers again with --wrapper.") from error
        if not (is_known or (isinstance(found, type) and kind_of(found) not in ("", "jax"))):
            raise UsageError(
                f"{name} is not a gymnasium.Wrapper subclass, so a file alone cannot have it run. "
                f"Name it again with {again} (wrapper= in Python)."
            )
    _create(marker)
    return dataclasses.replace(Wrappers.of(recorded.names), args=recorded.args)


def remember(file: Config) -> None:
    """Mark the file's code as trusted. Wrappers count only if their code is loaded already."""
    _create(_marker(file))
    if file.wrappers.code:
        _create(_marker_of_wrappers(file.wrappers))


def _create(marker: Path | None) -> None:
    """Create the marker. If that fails, the run needs `--trust` each time."""
    with contextlib.suppress(OSError):
        if marker:
            marker.parent.mkdir(0o700, parents=True, exist_ok=True)
            marker.touch()


def _marker(file: Config) -> Path | None:
    """The environment's marker, or None if it needs no trust.

    The module's location is part of the key, because another module may have the same name.
    """
    place = (file.env or "").rpartition(":")[0]
    if not place or usercode.is_library(place):
        return None
    arguments = stored_arguments(file.env_args), stored_arguments(file.eval_env_args)
    return _file_for([file.env, usercode.locate(place), arguments])


def _marker_of_wrappers(own: Wrappers) -> Path | None:
    if all(map(_is_harmless, own.names)):
        return None
    places = [usercode.locate(usercode.split(name)[0]) for name in own.names]
    return _file_for([own.names, places, stored_arguments(own.args)])


def _is_harmless(wrapper: str) -> bool:
    """Gymnasium's classes are, except those that render: RecordVideo writes to any given path."""
    place, name = usercode.split(wrapper)
    found = vars(gym.wrappers).get(name) if place == GYMNASIUM else None
    is_wrapper = isinstance(found, type) and issubclass(found, gym.Wrapper)
    return is_wrapper and name not in vars(gym.wrappers.rendering)


def _file_for(code: Any) -> Path:
    text = json.dumps(code, sort_keys=True)
    folder = os.environ.get("HOTLAP_TRUSTED") or platformdirs.user_state_path("hotlap") / "trusted"
    return Path(folder, hashlib.sha256(text.encode()).hexdigest())
