"""Warm starts: the weights of another run (`--init-from`), or a teacher (`--imitate`)."""

import os
from collections.abc import Callable, Mapping
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hotlap.core import paths, terminal, usercode
from hotlap.core.errors import UsageError, choose
from hotlap.core.settings import declared
from hotlap.datasets.logged import MINARI
from hotlap.runs import config as configs
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series, first_run
from hotlap.spaces.spec import Spec

if TYPE_CHECKING:
    from hotlap.config.plan import Plan

TeacherLike = Callable[..., Any] | paths.PathLike

SEARCH = "search"


def log_named(given: Any) -> str | None:
    """The name to record for minari:ID or an .npz file; None for anything else."""
    text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
    if text.lower().startswith(MINARI):
        return MINARI + text[len(MINARI) :].strip()
    return str(paths.anchored(text).resolve()) if text.lower().endswith(".npz") else None


def is_outside_minari(name: str) -> bool:
    """Whether a Minari id leads outside Minari's folder. Minari runs code that a dataset names."""
    dataset = PureWindowsPath(name.removeprefix(MINARI))  # It parses both kinds of slash.
    return name.startswith(MINARI) and bool(dataset.anchor or ".." in dataset.parts)


class Origin(NamedTuple):
    """The run that `--init-from` names, read into RAM so that it can be sent to another machine."""

    name: str
    config: configs.Config
    record: configs.Record
    weights: Checkpoint
    recorded_as: str
    roles: Mapping[str, "Origin"] = {}
    """For one role of a game: the origins of all that game's roles."""
    is_every_role: bool = False

    @classmethod
    def of(cls, run: paths.PathLike, checkpoint: str | None = None) -> Self:
        own = cls._alone(path := first_run(paths.anchored(run)), checkpoint)
        if not (series := Series.with_roles(path)):
            return own
        roles = {folder.name: cls._alone(folder) for folder in series.folders}
        return own._replace(
            roles=roles | {path.resolve().name: own}, is_every_role=path != paths.anchored(run)
        )

    @classmethod
    def _alone(cls, run: paths.PathLike, checkpoint: str | None = None) -> Self:
        folder = RunFolder.existing(run)
        weights = folder.checkpoints.open(checkpoint)
        config, record = configs.read_run(folder.config)
        return cls(str(folder.path), config, record, weights, str(weights.path.resolve()))

    def for_role(self, role: str) -> "Origin":
        """The origin of one role. A run with a single policy is the origin of every role."""
        if not self.roles:
            return self
        own = self.roles[choose(role, self.roles, "role, in the run of --init-from, called")]
        return own._replace(roles=self.roles)

    @classmethod
    def of_run(cls, record: configs.Record) -> Self | None:
        if record.init_from is None:
            return None
        path = paths.anchored(record.init_from)
        return cls.of(path.parent.parent, path.name)

    def require_same_meaning(self, plan: "Plan", spec: Spec) -> None:
        """Refuse weights that have the right shapes, but would compute something else here."""
        if self.is_every_role:
            raise UsageError(f"One policy can start from one role. Name it, such as {self.name}.")
        self.record.spec.require(spec, self.name, plan.source.label)
        ours, theirs = plan.algo.as_dict(), self.config.settings_for(type(plan.algo))
        tables: list[Any] = [(type(plan.algo), ours, theirs, "--set")]
        if game := plan.source.arguments:
            tables.append((game, plan.source.args, self.config.env_args, "--env-arg"))
        for cls, new, old, flag in tables:
            for name, about in declared(cls).items():
                is_shared = about.shapes_policy and name in old
                if is_shared and about.read(old[name]) != about.read(new[name]):
                    raise UsageError(
                        f"The weights of {self.name} mean something else with another {name}. "
                        f"Add {terminal.command(flag, f'{name}={old[name]}')}."
                    )
        # A subclass may well compute the same, and a file may have moved.
        kinds = getattr(plan.network, "__mro__", [plan.network])
        names = {kind and usercode.name_of(kind).rpartition(":")[2] for kind in kinds}
        if ((recorded := self.config.network) and recorded.rpartition(":")[2]) not in names:
            network = recorded or "Hotlap's own"
            raise UsageError(f"The weights of {self.name} are for another network: {network}.")
        is_chosen = "log_std_init" in plan.given & plan.algo.changed()
        if is_chosen and theirs.get("log_std_init") != ours["log_std_init"]:
            raise UsageError(
                "log_std_init has no effect on weights from --init-from. Leave it out."
            )


class Teacher(NamedTuple):
    """What `--imitate` names. A run records `name`.

    `is_named` says that the user gave it in this call. Only then does it have a `function`.
    """

    name: str
    function: Callable[..., Any] | str | None = None
    is_named: bool = False

    @classmethod
    def of(cls, given: TeacherLike) -> Self:
        if callable(given):
            return cls(usercode.name_of(given), given, is_named=True)
        text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else ""
        if text.lower() == SEARCH:
            return cls(SEARCH)
        if log := log_named(text):
            return cls(log, is_named=True)
        if ":" not in text or not callable(usercode.load(text)):
            raise UsageError(
                f"Cannot imitate {given!r}. Give FILE.py:function, minari:ID, FILE.npz or search."
            )
        return cls(name := usercode.name_of(text), name, is_named=True)

    @classmethod
    def chosen(cls, given: TeacherLike | None, recorded: str | None) -> Self | None:
        if given is None:
            return cls(recorded) if recorded else None
        return None if isinstance(given, str) and given.strip().lower() == "none" else cls.of(given)

    def require_named(self) -> None:
        """Refuse a teacher that would run code which only a file has named."""
        if (self.kind == "function" or is_outside_minari(self.name)) and not self.is_named:
            raise UsageError(
                f"This run imitates {self.name}, and a file alone cannot have code run. Name it "
                "again with --imitate (imitate= in Python), or do without: --imitate none."
            )

    @property
    def kind(self) -> str:
        is_logged = self.name.startswith(MINARI) or self.name.lower().endswith(".npz")
        return "logged" if is_logged else SEARCH if self.name == SEARCH else "function"

    def loaded(self) -> Self:
        """This teacher with its function loaded, for a machine that lacks the user's file."""
        is_text = isinstance(self.function, str)
        return self._replace(function=usercode.load(self.name)) if is_text else self
