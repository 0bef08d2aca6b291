"""A folder of runs that are started and resumed together: seeds, stages or roles."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import tomli_w

from hotlap.core import limits, tomlfile
from hotlap.core.errors import Interrupted, UsageError
from hotlap.runs import files

FILE = "series.toml"

_Name = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]


@dataclasses.dataclass(frozen=True)
class Series:
    """`runs` has each run's folder, and what that run overrides: its `env`, `role` or settings.

    With `in_turn`, each run starts from the settings and the weights of the one before.
    """

    path: Path
    runs: dict[_Name, dict[str, Any]]
    in_turn: bool = False

    @classmethod
    def of_seeds(cls, path: Path, seeds: Iterable[int]) -> Self:
        return cls(path, {f"seed-{seed}": {"seed": seed} for seed in seeds})

    @classmethod
    def of_stages(cls, path: Path, envs: Iterable[str]) -> Self:
        labels = enumerate(((files.slug(env.rpartition(":")[2]), env) for env in envs), 1)
        return cls(path, {f"{n:02d}-{label}": {"env": env} for n, (label, env) in labels}, True)

    @classmethod
    def of_roles(cls, path: Path, roles: Iterable[str]) -> Self:
        return cls(path, {role: {"role": role} for role in roles})

    @classmethod
    def with_roles(cls, path: Path) -> Self | None:
        """The series of a game's roles, given its folder or that of one role; else None."""
        own = cls.at(path)
        if own or not (path / files.CONFIG).is_file():
            return own if own and own.roles else None
        try:
            around = cls.at((path := path.resolve()).parent)
        except UsageError:  # A run still opens by itself if the series around it is damaged.
            return None
        return around if around and path.name in around.roles else None

    @classmethod
    def at(cls, path: Path) -> Self | None:
        if not (path / FILE).is_file():
            return None
        data = tomlfile.read(path / FILE)
        files.require_format(data.get("format"), path / FILE)
        try:
            # Up to format 3, the file listed only the seeds or the stages.
            if seeds := msgspec.convert(data.get("seeds", []), list[int]):
                data = vars(cls.of_seeds(path, seeds))
            elif stages := msgspec.convert(data.get("stages", []), list[str]):
                data = vars(cls.of_stages(path, stages))
            series = msgspec.convert(data | {"path": path}, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path / FILE} is damaged: {error}.") from None
        limits.require(len(series.runs), limits.WIDTH, f"The runs of {path}")
        for link in filter(os.path.islink, series.folders):
            raise UsageError(f"{link} is a link. Name the run that it leads to.")
        return series

    @property
    def roles(self) -> list[str]:
        return [name for name, overrides in self.runs.items() if "role" in overrides]

    @property
    def folders(self) -> list[Path]:
        """The folders of all its runs, whether or not they have begun."""
        return [self.path / name for name in self.runs]

    @property
    def begun(self) -> list[Path]:
        """The folders of the runs that have begun. A seed of a game with roles is a series too."""
        marks = files.CONFIG, FILE
        return [x for x in self.folders if any(os.path.isfile(x / name) for name in marks)]  # noqa: PTH113

    @contextlib.contextmanager
    def written(self) -> Iterator[None]:
        """Write series.toml, and remove it afterwards if no run has begun."""
        data = {"format": files.FORMAT, "in_turn": self.in_turn, "runs": self.runs}
        files.save(self.path / FILE, tomli_w.dumps(data).encode())
        own = (self.path / FILE).stat()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if not self.begun and os.path.samestat(own, (self.path / FILE).stat()):
                    (self.path / FILE).unlink()

    @contextlib.contextmanager
    def as_one(self) -> Iterator[None]:
        """Report a signal that stops one run as having stopped the whole series."""
        try:
            yield
        except Interrupted as stop:
            has_saved = bool(self.begun)
            raise Interrupted(stop.signal, self.path) if has_saved else KeyboardInterrupt from None


def first_run(path: Path) -> Path:
    """The folder itself, or if it holds several roles, that of the first."""
    series = Series.at(path)
    return series.folders[0] if series and series.roles else path
