"""An environment's arguments, wrappers and metrics: from a preset, then a file, then the user."""

import dataclasses
import itertools
from collections.abc import Mapping, Set
from typing import Any

from hotlap.config import trust
from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared
from hotlap.core.values import Patch
from hotlap.envs import registry
from hotlap.envs.source import Source
from hotlap.envs.wrappers import WrapperLike, Wrappers
from hotlap.runs.config import Config, Unrecorded
from hotlap.runs.settings import RunSettings

Arguments = Mapping[str, Any]


def of_preset(tuned: Arguments, source: Source, origin: Config | None) -> Arguments:
    """The preset's arguments; or the `--init-from` run's values, if a fixed one differs there."""
    if not (origin and source.arguments):
        return tuned
    about, theirs = declared(source.arguments), origin.env_args
    shared = tuned.keys() & theirs.keys() & about.keys()
    same_kind = registry.family_of(origin.env or "") == registry.family_of(source.name)
    differs = any(about[name].fixed and theirs[name] != tuned[name] for name in shared)
    return {**tuned, **{name: theirs[name] for name in shared if same_kind and differs}}


def for_source(file: Config, source: Source) -> Config:
    """Drop the arguments that were recorded for another environment and that this one lacks."""
    recorded = {*file.env_args, *file.eval_env_args} if file.env not in (None, source.name) else ()
    parameters = source.parameters() if recorded else None
    dropped = set(recorded).difference(recorded if parameters is None else parameters)
    if dropped:
        terminal.say(f"{source.label} does not take {', '.join(sorted(dropped))}: left out.")
    return dataclasses.replace(
        file,
        env_args={k: v for k, v in file.env_args.items() if k not in dropped},
        eval_env_args={k: v for k, v in file.eval_env_args.items() if k not in dropped},
    )


def on_backend(source: Source, settings: Mapping[str, Any]) -> Source:
    return source.on_backend(declared(RunSettings)["backend"].read(settings.get("backend", "auto")))


def applied(source: Source, recorded: Arguments, given: Arguments | None) -> Source:
    return source.with_args(over(recorded, given, "env_args", source.registered_args))


def wrapped(
    source: Source,
    recorded: Wrappers,
    given: WrapperLike | None,
    given_args: Arguments | None,
    is_trusted: bool,
) -> Source:
    """Add wrappers, unless `source` has them already. Given ones replace all the recorded ones."""
    if source.wrappers is not None:
        return source
    own = trust.wrappers(recorded, is_trusted) if given is None else Wrappers.of(given)
    kept = own.routed(recorded.args, may_drop=given is not None)
    args = over(kept, own.routed(given_args or {}), "wrapper_args", {})
    return dataclasses.replace(source, wrappers=dataclasses.replace(own, args=args))


def over(
    recorded: Arguments, given: Arguments | None, keyword: str, beneath: Arguments
) -> Arguments:
    """Merge `given` over `recorded`. A dotted key patches a recorded table, or one in `beneath`."""
    patched = Patch(given or {}).over({**beneath, **recorded})
    merged = {key: patched[key] for key in (*recorded, *(given or ()))}
    for key, value in merged.items():
        if isinstance(value, Unrecorded):
            flag = f"--{keyword.removesuffix('s').replace('_', '-')}"
            raise UsageError(
                f"The environment's argument {key!r} was a {value.kind}, which a run folder "
                f"cannot hold. Give it again with {flag} ({keyword}= in Python)."
            )
    return merged


def refuse_as_settings(unknown: Set[str], source: Source) -> None:
    for name in sorted(unknown and unknown & set(source.parameters() or ())):
        raise UsageError(
            f"{name} is an argument of {source.label}, not a setting. "
            f"Use --env-arg {name}=VALUE (env_args= in Python)."
        )


def metrics_of(source: Source, *asked: Any) -> tuple[str, ...]:
    """The environment's own metrics, and then those asked for."""
    lists = map(declared(RunSettings)["metrics"].read, asked)
    return tuple(dict.fromkeys(itertools.chain(source.metrics, *lists)))
