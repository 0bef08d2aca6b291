"""Tuned settings: a TOML file for each environment, with a table for each algorithm."""

import fnmatch
import functools
import tomllib
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

from hotlap.core.errors import UsageError, suggest

_NO_SETTINGS = _ARGS, _GPU, _IMITATE = "env_args", "gpu", "imitate"

SAMPLE_EFFICIENT = "sample-efficient"
COSTLY_STEP = 0.002
"""Seconds for an environment step at which it costs about as much as that preset's updates."""


class Preset(NamedTuple):
    name: str
    env: str
    """An id, or a pattern such as ALE/*. It is empty for a preset that only --preset selects."""
    algorithms: dict[str, dict[str, Any]]
    """Each algorithm's settings. The default is the first, or with no `env` the first to fit."""
    never_run: Sequence[str] = ()
    """The algorithms whose settings have never been benchmarked."""

    def settings(self, algorithm: str) -> dict[str, Any]:
        if algorithm not in self.algorithms:
            raise UsageError(
                f"The preset {self.name} has settings for {', '.join(self.algorithms)}, "
                f"not for {algorithm}. Use one of those, or --preset none."
            )
        return {k: x for k, x in self.algorithms[algorithm].items() if k not in _NO_SETTINGS}

    def teacher(self, algorithm: str) -> str | None:
        return self.algorithms[algorithm].get(_IMITATE)

    def env_args(self, algorithm: str) -> dict[str, Any]:
        return dict(self.algorithms[algorithm].get(_ARGS, {}))

    def for_gpu(self, algorithm: str) -> dict[str, Any]:
        """The settings that differ on a GPU."""
        return dict(self.algorithms[algorithm].get(_GPU, {}))

    def is_for(self, env: str) -> bool:
        return fnmatch.fnmatchcase(_family(env), _family(self.env))


def _family(env: str) -> str:
    return (env.rpartition("-v")[0] or env).casefold()


@functools.cache
def every() -> tuple[Preset, ...]:
    files = (file for file in resources.files(__name__).iterdir() if file.name.endswith(".toml"))
    found = {}
    for file in files:
        tables, name = tomllib.loads(file.read_text("utf-8")), file.name.removesuffix(".toml")
        env, never_run = tables.pop("env", ""), tables.pop("never_run", ())
        found[name] = Preset(name, env, tables, never_run)
    for preset in found.values():
        for algorithm, own in preset.algorithms.items():
            if other := own.pop("like", None):  # Inherit that preset's table.
                preset.algorithms[algorithm] = found[other].algorithms[algorithm] | own
    return tuple(found[name] for name in sorted(found))


def advice_on_steps(seconds: float) -> str:
    """A recommendation of the sample-efficient preset if a step is this slow; else empty."""
    text = f"A step takes {1000 * seconds:,.0f} ms: --preset {SAMPLE_EFFICIENT} learns from fewer."
    return text if seconds >= COSTLY_STEP else ""


def for_env(env: str, algorithm: str | None = None) -> Preset | None:
    """The preset of an id, whatever its version: its own, or else the first whose pattern fits."""
    fitting = [p for p in every() if p.is_for(env) and algorithm in (None, *p.algorithms)]
    return min(fitting, key=lambda preset: "*" in preset.env, default=None)


def named(name: str, algorithm: str | None = None) -> Preset:
    """The preset with this name, or for this id."""
    by_name = {preset.name: preset for preset in every()}
    preset = by_name.get(name.casefold()) or for_env(name, algorithm) or for_env(name)
    if preset is None:
        raise UsageError(f"There is no preset {name!r}. {suggest(name, by_name)}")
    return preset
