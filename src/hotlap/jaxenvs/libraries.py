"""The ids gymnax/ID, brax/ID, pgx/ID and playground/ID."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

from hotlap.core import extras
from hotlap.core.errors import UsageError
from hotlap.envs.arguments import require_known
from hotlap.envs.registry import choose_id
from hotlap.envs.source import Source

_SUITES = "dm_control_suite", "locomotion", "manipulation"

_FEW = 128
"""A smaller batch gets room for the contacts of this many, since it may be far from the mean."""


def find(text: str) -> Source:
    family = text.casefold().partition("/")[0]
    ids = operator.attrgetter(_LIBRARIES[family][1])(_library(family))
    ids = ids() if callable(ids) else ids
    name = choose_id(text, [f"{family}/{own}" for own in ids], "environment")
    make = functools.partial(_LIBRARIES[family][2], name.partition("/")[2])
    return Source(name, make, in_jax=True)


def _library(family: str) -> Any:
    module = _LIBRARIES[family][0]
    extras.require(family, f"{family}/", module.partition(".")[0])
    with contextlib.redirect_stdout(sys.stderr):  # MJX prints what it could not import.
        return importlib.import_module(module)


def _make_gymnax(name: str, /, **args: Any) -> Any:
    """Each argument goes to the constructor if that takes it, or else to the parameters."""
    make = _library("gymnax").make
    env, params = make(name)
    own = {key: x for key, x in args.items() if key in inspect.signature(type(env)).parameters}
    require_known(name, args.keys() - own, vars(params))
    env, params = make(name, **own) if own else (env, params)
    return env, dataclasses.replace(params, **{key: args[key] for key in args.keys() - own})


def _make_brax(name: str, /, domain_randomization: Any = False, **args: Any) -> Any:
    randomiser = _randomiser(name, domain_randomization, lambda _: None)
    env = _library("brax").get_environment(name, **args)
    env.domain_randomize = randomiser
    return env


def _make_pgx(name: str, /, **args: Any) -> Any:
    """pgx's `make` takes no arguments, so they go to the class. One class has all sizes of Go."""
    kind = type(_library("pgx").make(name))
    require_known(name, args, inspect.signature(kind).parameters)
    return kind(**({"size": int(name.rpartition("x")[2])} if name[:3] == "go_" else {}) | args)


def _make_playground(name: str, /, domain_randomization: Any = False, **args: Any) -> Any:
    registry = _library("playground").registry
    config = registry.get_default_config(name)
    require_known(name, args, [*config, "domain_randomization"])
    config.update({"impl": _impl_on_a_cpu(args)} | args)
    if config.get("vision") and config.impl != "warp":
        raise UsageError(f"Only Warp renders the cameras of {name}. Use --env-arg impl=warp.")
    with contextlib.redirect_stdout(sys.stderr):
        randomiser = _randomiser(name, domain_randomization, registry.get_domain_randomizer)
        env = registry.load(name, config)
    env.domain_randomize = randomiser
    return env


def _randomiser(name: str, asked: Any, registered: Callable[[str], Any]) -> Any:
    """A string is never imported as code, since a run folder could then make Hotlap run it."""
    found = registered(name) if asked is True else asked
    if asked is not False and not callable(found):
        raise UsageError(
            (f"{name} has no randomiser of its own. " if asked is True else "")
            + "domain_randomization is true, false, or in Python a function. From the command "
            "line, name a factory that sets the environment's attribute domain_randomize."
        )
    return found or None


def _impl_on_a_cpu(args: Mapping[str, Any]) -> str:
    """On a CPU, JAX is many times as fast as Warp, but only Warp has cameras."""
    return "warp" if args.get("vision") else "jax"


def is_physics(source: Source) -> bool:
    return source.name.startswith(("brax/", "playground/"))


def for_device(source: Source, has_one_gpu: bool) -> Source:
    """Add Playground's `impl` to the source's arguments, so that a run records and keeps it."""
    if not source.name.startswith("playground/") or "impl" in source.args or ":" in source.name:
        return source
    own = _library("playground").registry.get_default_config(source.name.partition("/")[2])
    impl = own.impl if has_one_gpu else _impl_on_a_cpu(source.args)
    return source.with_args({"impl": impl, **source.args})


def for_batch(source: Source, size: int) -> Source:
    """Size Warp's contact buffer and cameras, which the whole batch shares."""
    name, args = source.name.removeprefix("playground/"), dict(source.args)
    if name == source.name or ":" in name or args.get("impl", _impl_on_a_cpu(args)) != "warp":
        return source
    library = _library("playground")
    suite = next(x for x in _SUITES if name in getattr(library, x).ALL_ENVS)
    tuned = importlib.import_module(f"mujoco_playground.config.{suite}_params")
    usual = library.registry.get_default_config(name).naconmax
    with contextlib.suppress(ValueError):  # It has no settings for this task.
        each = math.ceil(usual / tuned.brax_ppo_config(name).num_envs)
        args.setdefault("naconmax", each * max(size, _FEW))
    if args.get("vision"):
        args["vision_config"] = {"nworld": size, **args.get("vision_config", {})}
    return dataclasses.replace(source, args=args)


_LIBRARIES = {
    "gymnax": ("gymnax", "registered_envs", _make_gymnax),
    "brax": ("brax.envs", "_envs", _make_brax),
    "pgx": ("pgx", "available_envs", _make_pgx),
    "playground": ("mujoco_playground", "registry.ALL_ENVS", _make_playground),
}
"""For each extra: its module, where that lists its ids, and what builds one."""
