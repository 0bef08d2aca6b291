"""A folder of several runs that were asked for together, and are resumed together."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import tomli_w

from hotlap.core import limits, tomlfile
from hotlap.core.errors import Interrupted, UsageError
from hotlap.runs import files

FILE = "series.toml"


@dataclasses.dataclass(frozen=True)
class Series:
    """It has either `seeds`, or the environments that are the `stages` of a curriculum."""

    path: Path
    stages: Sequence[str] = ()
    seeds: Sequence[int] = ()

    @classmethod
    def at(cls, path: Path) -> Self | None:
        if not (path / FILE).is_file():
            return None
        data = tomlfile.read(path / FILE)
        files.require_format(data.get("format"), path / FILE)
        for key, kind in (("stages", str), ("seeds", int)):
            items = data.get(key)
            if isinstance(items, list) and {type(item) for item in items} == {kind}:
                limits.require(len(items), limits.WIDTH, f"The runs of {path}")
                series = cls(path, **{key: items})
                for link in filter(os.path.islink, series.folders):
                    raise UsageError(f"{link} is a link. Name the run that it leads to.")
                return series
        raise UsageError(f"{path / FILE} is damaged: it does not list the runs.")

    @property
    def folders(self) -> list[Path]:
        """Those of all its runs, begun or not."""
        labels = enumerate((files.slug(stage.rpartition(":")[2]) for stage in self.stages), 1)
        names = [f"{number:02d}-{label}" for number, label in labels]
        return [self.path / name for name in names or [f"seed-{seed}" for seed in self.seeds]]

    @property
    def begun(self) -> list[Path]:
        return [folder for folder in self.folders if os.path.isfile(folder / files.CONFIG)]  # noqa: PTH113

    @contextlib.contextmanager
    def written(self) -> Iterator[None]:
        """If no run has begun by the end, the file is taken back."""
        runs = {"stages": self.stages} if self.stages else {"seeds": self.seeds}
        with files.writing(self.path / FILE), files.replacing(self.path / FILE) as partial:
            partial.write_bytes(tomli_w.dumps({"format": files.FORMAT, **runs}).encode())
        own = (self.path / FILE).stat()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if not self.begun and os.path.samestat(own, (self.path / FILE).stat()):
                    (self.path / FILE).unlink()

    @contextlib.contextmanager
    def as_one(self) -> Iterator[None]:
        """A signal that stops one of its runs has stopped the series."""
        try:
            yield
        except Interrupted as stop:
            raise Interrupted(stop.signal, self.path) from None
