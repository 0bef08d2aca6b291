"""Environment ids: finding one as the user spells it, and sending registrations to a worker."""

import contextlib
import dataclasses
import importlib
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from hotlap.core import extras, usercode
from hotlap.core.errors import UsageError, suggest

_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco",) * 2}

FAMILIES: dict[str, str] = {}
"""For each prefix of a name, such as ALE/, the function that turns the name into a source."""

OTHER_FORMS = "Give a Gymnasium id, FILE.py:Class, or module:Id-v0 if a module registers it."

_SET_BY_HOTLAP = {
    *("num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset"),
    *("base_path", "seed", "env_seed", "gym_reset_return_info", "max_episode_steps"),
}


class Task(NamedTuple):
    """An envpool id, the class that steps it, and advice on how to run it on Gymnasium instead."""

    id: str
    backend: str = "hotlap.envs.pool:PoolEnvs"
    on_gymnasium: str = "Leave out --backend."

    def parameters(self) -> list[str]:
        fields = envpool(self.id).make_spec(self.id).config._fields
        return [name for name in fields if name not in _SET_BY_HOTLAP]


def envpool(needed_by: str) -> Any:
    extras.require("envpool", needed_by)
    return importlib.import_module("envpool")  # It is an extra, and it imports JAX.


def family_of(text: str) -> Callable[[str], Any] | None:
    for start, function in FAMILIES.items():
        if text.casefold().startswith(start.casefold()):
            return usercode.load(function)
    return None


def choose_id(text: str, ids: Collection[str], what: str, otherwise: str | None = None) -> str:
    """The id that `text` means, whatever its case. With no version it means the newest."""
    matches = [name for name in ids if name.casefold() == text.casefold()]
    matches = matches or [x for x in ids if x.rpartition("-v")[0].casefold() == text.casefold()]
    if not (text and matches):
        raise UsageError(f"There is no {what} {text!r}. {suggest(text, ids, otherwise)}")
    return text if text in matches else max(matches, key=lambda name: (len(name), name))


def find(text: str) -> EnvSpec:
    return _portable(gym.registry[choose_id(text, gym.registry, "environment", OTHER_FORMS)])


def creator(spec: EnvSpec) -> Any:
    entry = spec.entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def export() -> dict[str, bytes]:
    """The registrations that a new process would lack, except any that cannot be pickled."""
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
    """The spec with the class itself, if another process could not import the class by name."""
    entry = spec.entry_point
    if isinstance(entry, str) and not usercode.is_importable(entry.partition(":")[0]):
        return dataclasses.replace(spec, entry_point=creator(spec))
    return spec


def require_extra(spec: EnvSpec) -> None:
    for prefix, (module, extra) in _EXTRAS.items():
        if str(spec.entry_point).startswith(prefix):
            extras.require(extra, spec.id, module)
