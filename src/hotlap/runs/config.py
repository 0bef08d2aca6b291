"""`config.toml`: every setting of a run, and a record of what it ran on."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import tomli_w

from hotlap.core import tomlfile
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared
from hotlap.envs.wrappers import Wrappers
from hotlap.runs import files, stored, upgrade
from hotlap.runs.settings import RunSettings
from hotlap.spaces.spec import Spec

_NAMES = ("env", "algo", "network", "preset", "dataset")


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """A placeholder for an environment's argument that was an object, and must be given again."""

    kind: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """What a settings file holds. `env`, `algo`, `network` and `wrappers` are names, never code.

    `automatic` has the requested values, such as "auto", of settings that Hotlap computed for a
    run. `inherited` names the settings that came from the run's preset. Both leave out any setting
    that the user has edited since.
    """

    env: str | None = None
    algo: str | None = None
    network: str | None = None
    preset: str | None = None
    dataset: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    automatic: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inherited: Set[str] = frozenset()
    env_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    eval_env_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: Wrappers = dataclasses.field(default_factory=Wrappers)
    imitate: str | None = dataclasses.field(default=None, compare=False)
    is_of_a_run: bool = dataclasses.field(default=False, compare=False)

    def settings_for(self, algorithm: type) -> Mapping[str, Any]:
        """The settings. For a run, also the old values of those that were added after it."""
        known = declared(algorithm) | declared(RunSettings) if self.is_of_a_run else {}
        return upgrade.of_settings(self.settings, known)

    def flat(self) -> dict[str, Any]:
        """All that describes a run, as one table."""
        values = {"env": self.env, "algo": self.algo, "network": self.network, **self.settings}
        values["wrapper"] = list(self.wrappers.names) or None
        values |= {"dataset": self.dataset} if self.dataset else {}
        for table, arguments in self.tables().items():
            values |= {f"{table}.{key}": value for key, value in arguments.items()}
        return values

    def tables(self) -> dict[str, dict[str, Any]]:
        """The tables of environment and wrapper arguments, as they are stored."""
        tables = {"env_args": self.env_args, "eval_env_args": self.eval_env_args}
        tables |= {"wrapper_args": self.wrappers.args} if self.wrappers.names else {}
        return {name: stored_arguments(table) for name, table in tables.items()}


_Change = TypedDict("_Change", {"step": stored.Count, "setting": str, "from": Any, "to": Any})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """The `[record]` table of a run's own file."""

    spec: Spec
    spans: Mapping[str, tuple[stored.Count, stored.Count]]
    platform: Mapping[str, Any]
    init_from: str | None = None
    imitate: str | None = None
    changes: tuple[_Change, ...] = ()
    rooms: tuple[stored.Count, ...] = ()
    """The capacity of each list of entities in checkpoints of formats 1 to 3, which omit it."""


class _WorkedOut(msgspec.Struct):
    asked: Any
    got: Any


class _Sources(msgspec.Struct):
    """What `[record]` says of where the settings came from."""

    automatic: dict[str, _WorkedOut] = {}
    inherited: dict[str, Any] = {}
    platform: dict[str, Any] = {}
    imitate: str | None = None


class _Layout(msgspec.Struct):
    """The keys of a settings file that are not settings."""

    env: str | None = None
    algo: str | None = None
    network: str | None = None
    preset: str | None = None
    dataset: str | None = None
    env_args: dict[str, Any] = {}
    eval_env_args: dict[str, Any] = {}
    wrapper: str | list[str] = []
    wrapper_args: dict[str, Any] = {}
    record: _Sources | None = None


def read(path: Path) -> Config:
    return _config(tomlfile.read(path), path)


def read_run(path: Path) -> tuple[Config, Record]:
    data = tomlfile.read(path)
    try:
        table = data["record"]
        files.require_format(table["format"], path)
        spec = Spec.from_dict(upgrade.of_spaces(table["spaces"], table["format"]))
        parts = {"spec": spec, "spans": table["schedules"]}
        return _config(data, path), msgspec.convert(table | parts, Record)
    except UsageError as error:
        raise error if str(path) in str(error) else UsageError(f"In {path}: {error}") from None
    except stored.MALFORMED as error:
        raise UsageError(f"{path} is damaged, or is not a run's own file: {error!r}.") from None


def write(path: Path, config: Config) -> None:
    """A file for `--config`, as a user would write it."""
    _write(path, {name: value for name, value in _table(config).items() if value != {}})


def _table(config: Config) -> dict[str, Any]:
    data: dict[str, Any] = {name: text for name in _NAMES if (text := getattr(config, name))}
    data |= {"wrapper": config.wrappers.names} if config.wrappers.names else {}
    data |= {name: _or_none(value) for name, value in config.settings.items()}
    return data | config.tables()


def write_run(path: Path, config: Config, record: Record) -> None:
    data = _table(config)
    data["record"] = {
        "format": files.FORMAT,
        **{name: x for name in ("init_from", "imitate", "rooms") if (x := getattr(record, name))},
        "changes": [{k: _or_none(v) for k, v in change.items()} for change in record.changes],
        "automatic": {
            name: {"asked": _or_none(asked), "got": data[name]}
            for name, asked in config.automatic.items()
        },
        "inherited": {name: data[name] for name in sorted(config.inherited)},
        "schedules": dict(record.spans),
        "platform": dict(record.platform),
        "spaces": record.spec.to_dict(),
    }
    _write(path, data)


def _write(path: Path, data: Mapping[str, Any]) -> None:
    try:
        contents = tomli_w.dumps(data).encode()
    except UnicodeEncodeError as error:
        text = error.object[max(error.start - 40, 0) : error.end + 10].split("\n")[-1]
        raise UsageError(f"A run cannot record {text}, which is not UTF-8. Rename it.") from None
    tomlfile.parse(contents, path)  # Refuse a file that would be too large to read back.
    files.save(path, contents)


def stored_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _store(value) for key, value in arguments.items()}


def _config(data: Mapping[str, Any], path: Path) -> Config:
    try:
        file = msgspec.convert(data, _Layout)
    except msgspec.ValidationError as error:
        rule = "The names must be text, and each list of arguments must be a table"
        raise UsageError(f"In {path}: {error}. {rule}.") from None
    settings = {key: value for key, value in data.items() if key not in file.__struct_fields__}
    for name, value in settings.items():
        if isinstance(value, dict):
            raise UsageError(f"In {path}, settings go at the top, not in a table [{name}].")
    env_args, eval_env_args, wrapper_args = (
        {key: _restore(value, path) for key, value in table.items()}
        for table in (file.env_args, file.eval_env_args, file.wrapper_args)
    )
    wrappers = [file.wrapper] if isinstance(file.wrapper, str) else file.wrapper
    record = file.record or _Sources()
    automatic = {k: v.asked for k, v in record.automatic.items() if v.got == settings.get(k)}
    inherited = {name for name, value in record.inherited.items() if value == settings.get(name)}
    # A run records its thread count, which applies to a CPU only and must not block a GPU.
    if (device := record.platform.get("device")) == "cpu":
        inherited.add("threads")
    elif device and settings.get("threads") == 1:
        automatic["threads"] = "auto"
    return Config(
        **{name: getattr(file, name) for name in _NAMES},
        settings=settings,
        automatic=automatic,
        inherited=inherited,
        env_args=upgrade.of_arguments(file.env, env_args) if file.record else env_args,
        eval_env_args=eval_env_args,
        wrappers=Wrappers(() if wrappers == ["none"] else tuple(wrappers), wrapper_args),
        imitate=record.imitate,
        is_of_a_run=bool(file.record),
    )


def _or_none(value: Any) -> Any:
    return "none" if value is None else value


def _store(value: Any) -> Any:
    """An argument as TOML. What TOML would alter, such as a tuple, becomes a Python literal."""
    if _is_plain(value):
        return value
    if isinstance(value, Unrecorded):
        return {"unrecorded": value.kind}
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        read_back = ast.literal_eval(repr(value))
        if type(read_back) is type(value) and read_back == value:
            return {"python": repr(value)}
    return {"unrecorded": type(value).__name__}


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is str:
        return not re.search("[\ud800-\udfff]", value)  # These stand for bytes that are not UTF-8.
    return type(value) in (bool, int, float, tomlfile.Dotted)


def _restore(value: Any, path: Path) -> Any:
    match value:
        case {"unrecorded": str(kind), **others} if not others:
            return Unrecorded(kind)
        case {"python": str(text), **others} if not others:
            try:
                return ast.literal_eval(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise UsageError(f"In {path}, {text[:80]!r} is not a Python literal.") from None
    return value
