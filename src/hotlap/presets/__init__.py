"""Tuned settings: a TOML file for each environment, with a table for each algorithm."""

import functools
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from hotlap.core.errors import UsageError, suggest


class Preset(NamedTuple):
    name: str
    env: str
    algorithms: dict[str, dict[str, Any]]
    """The first is the one that `hotlap train` uses unless it is told another."""

    def settings(self, algorithm: str) -> dict[str, Any]:
        if algorithm not in self.algorithms:
            raise UsageError(
                f"The preset {self.name} has settings for {', '.join(self.algorithms)}, "
                f"not for {algorithm}. Use one of those, or --preset none."
            )
        return dict(self.algorithms[algorithm])

    def is_for(self, env: str) -> bool:
        return _family(env) == _family(self.env)


def _family(env: str) -> str:
    return (env.rpartition("-v")[0] or env).casefold()


@functools.cache
def every() -> tuple[Preset, ...]:
    found = []
    for file in sorted(resources.files(__name__).iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            tables = tomllib.loads(file.read_text(encoding="utf-8"))
            found.append(Preset(file.name.removesuffix(".toml"), tables.pop("env"), tables))
    return tuple(found)


def for_env(env: str) -> Preset | None:
    """The preset of an id, whatever its version."""
    return next((preset for preset in every() if preset.is_for(env)), None)


def named(name: str) -> Preset:
    """The preset with this name, or for this id."""
    by_name = {preset.name: preset for preset in every()}
    preset = by_name.get(name.casefold()) or for_env(name)
    if preset is None:
        raise UsageError(f"There is no preset {name!r}. {suggest(name, by_name)}")
    return preset
