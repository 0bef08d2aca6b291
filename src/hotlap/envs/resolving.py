"""Turning the user's id, class or factory into a `Source`."""

import functools
import re
import sys
from typing import Any

import gymnasium as gym

from hotlap.core import extras, terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.envs import registry
from hotlap.envs.kinds import kind_of
from hotlap.envs.source import GAME_FACTORIES, EnvLike, Source

_GAME_FAMILIES = "pettingzoo/", "atari/", "butterfly/", "classic/", "mpe/", "sisl/"
_say_once = functools.cache(terminal.say)


def resolve(env: EnvLike | Source) -> Source:
    """The source of an id, a reference to code, a class, a factory or a vector environment."""
    if isinstance(env, Source):
        return env
    if isinstance(env, str):
        return _from_text(env.strip())
    if (kind := kind_of(env)) in ("gymnasium", "pettingzoo") and not isinstance(env, type):
        raise UsageError(
            "Hotlap builds several copies of an environment, so it needs the id, the class or "
            "a function that builds it, not an instance. Try `lambda: gymnasium.make(...)`."
        )
    if not callable(env) and kind != "vector":
        raise UsageError(f"{env!r} is not an id, a class, a factory or a vector environment.")
    return Source(usercode.name_of(env), env, in_jax=kind == "jax")


def resolve_recorded(name: str) -> Source:
    """The source that a stored run or config names. A file may name a class, but no function."""
    again = "Name it again with --env FILE.py:NAME (env= in Python)."
    if ":" not in name:
        return _from_text(name)
    place, target = usercode.split(name)
    if "<" in target or place.endswith(".__main__"):
        raise UsageError(f"The environment {name} cannot be imported. {again}")
    _say_once(f"Importing {place} for the environment {target}.")
    try:
        source = _from_text(name)
    except UsageError as error:
        raise UsageError(f"{error} {again}") from error.__cause__
    if isinstance(source.maker, str):
        found = usercode.load(source.maker)
        is_env = isinstance(found, type) and kind_of(found) not in ("", "vector")
        is_known = place.startswith(("pettingzoo.", "mpe2.")) and target in GAME_FACTORIES
        if not (is_env or is_known):
            raise UsageError(
                f"{name} is not a gymnasium.Env subclass, so Hotlap runs it only if you name it. "
                f"Name it again with {terminal.command('--env', name)} (env= in Python)."
            )
    return source


def _from_text(text: str) -> Source:
    if ":" not in text:
        if text.endswith(".py"):
            raise UsageError(f"Name the class or the factory in the file too: {text}:MyEnv.")
        if find := registry.family_of(text):
            return find(text)
        return Source(*_registered(text))
    place, target = usercode.split(text)
    if place.startswith("pettingzoo."):
        extras.require("pettingzoo", text)
        # Its modules with a version in their name are deprecated, so the registry comes first.
        spec = _games(text).get(_as_game_id(place.replace(".", "/")))
        if spec and target in GAME_FACTORIES and isinstance(spec.entry_point, str):
            usercode.load(maker := f"{usercode.split(spec.entry_point)[0]}:{target}")
            return Source(text, maker)
    module = usercode.import_place(place)
    name = usercode.name_of(text)
    is_code = all(part.isidentifier() for part in target.split("."))
    if is_code and (hasattr(module, target.split(".")[0]) or target not in gym.registry):
        return Source(name, name, in_jax=kind_of(usercode.load(text)) == "jax")
    found, maker = _registered(target)
    return Source(f"{usercode.split(name)[0]}:{found}", maker)


def _registered(text: str) -> tuple[str, Any]:
    """An id of Gymnasium's or else of PettingZoo's, and its maker."""
    try:
        spec: Any = registry.find(text)
    except UsageError:
        if text.casefold().startswith(_GAME_FAMILIES):
            extras.require("pettingzoo", text)
        elif "pettingzoo" not in sys.modules:
            raise
        games, name = _games(text), _as_game_id(text)
        found = registry.choose_id(name, games | gym.registry, "environment", registry.OTHER_FORMS)
        if (spec := games.get(found)) is None:
            raise
        limit = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
        entry = spec.entry_point
        maker = usercode.load(entry) if isinstance(entry, str) else entry
        return spec.id, functools.partial(maker, **limit | spec.kwargs)
    return spec.id, spec


def _games(text: str) -> dict[str, Any]:
    """PettingZoo's registries, which its older versions lack. mpe2 adds its games on import."""
    if "mpe/" in text.casefold():
        usercode.import_place("mpe2")
    names = vars(usercode.import_place("pettingzoo"))
    return names.get("parallel_registry", {}) | names.get("aec_registry", {})


def _as_game_id(text: str) -> str:
    return re.sub(r"_v(?=\d+$)", "-v", text.removeprefix("pettingzoo/"))
