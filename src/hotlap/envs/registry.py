"""Gymnasium's ids: finding one as the user spells it, and carrying them to another process."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from hotlap.core import extras, usercode
from hotlap.core.errors import UsageError, suggest

_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco",) * 2}

FAMILIES: dict[str, str] = {}
"""For the start of a name, such as ALE/, the function that turns the name into a source."""


def family_of(text: str) -> Callable[[str], Any] | None:
    for start, function in FAMILIES.items():
        if text.casefold().startswith(start.casefold()):
            return usercode.load(function)
    return None


def find(text: str) -> EnvSpec:
    """The id that `text` means, whatever its case. With no version it means the newest."""
    wanted = text.casefold()
    specs = list(gym.registry.values())
    matches = [spec for spec in specs if spec.id.casefold() == wanted] or [
        spec for spec in specs if spec.id.rpartition("-v")[0].casefold() == wanted
    ]
    if not matches:
        other = "Give a Gymnasium id, FILE.py:Class, or module:Id-v0 if a module registers it."
        raise UsageError(f"There is no environment {text!r}. {suggest(text, gym.registry, other)}")
    spec = gym.registry.get(text) or max(matches, key=lambda spec: spec.version or 0)
    return _portable(spec)


def creator(spec: EnvSpec) -> Any:
    entry = spec.entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def export() -> dict[str, bytes]:
    """The ids that a new process would not know. One that cannot travel is left behind."""
    exported = {}
    for name, spec in gym.registry.items():
        module = getattr(spec.entry_point, "__module__", None) or str(spec.entry_point)
        if not module.startswith(("gymnasium.", "hotlap.")):
            with contextlib.suppress(Exception):
                exported[name] = cloudpickle.dumps(_portable(spec))
    return exported


def adopt(exported: Mapping[str, bytes]) -> None:
    for name in exported.keys() - gym.registry.keys():
        with contextlib.suppress(Exception):
            gym.registry[name] = pickle.loads(exported[name])


def _portable(spec: EnvSpec) -> EnvSpec:
    """Where another process could not import the class by name, the class itself travels."""
    entry = spec.entry_point
    if isinstance(entry, str) and not usercode.is_importable(entry.partition(":")[0]):
        return dataclasses.replace(spec, entry_point=creator(spec))
    return spec


def require_extra(spec: EnvSpec) -> None:
    for prefix, (module, extra) in _EXTRAS.items():
        if str(spec.entry_point).startswith(prefix):
            extras.require(extra, spec.id, module)
