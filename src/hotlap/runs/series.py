"""A folder of several runs that were asked for together, and are resumed together."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import tomli_w

from hotlap.core import tomlfile
from hotlap.core.errors import UsageError
from hotlap.runs import files

FILE = "series.toml"


@dataclasses.dataclass(frozen=True)
class Series:
    """`stages` are the environments of a curriculum."""

    path: Path
    stages: Sequence[str]

    @classmethod
    def at(cls, path: Path) -> Self | None:
        if not (path / FILE).is_file():
            return None
        data = tomlfile.read(path / FILE)
        files.require_format(data.get("format"), path / FILE)
        stages = data.get("stages")
        if not (isinstance(stages, list) and stages and all(isinstance(s, str) for s in stages)):
            raise UsageError(f"{path / FILE} is damaged: it does not list the runs.")
        return cls(path, stages)

    @property
    def folders(self) -> list[Path]:
        """Those of all its runs, begun or not."""
        labels = (files.slug(stage.rpartition(":")[2]) for stage in self.stages)
        return [self.path / f"{number:02d}-{label}" for number, label in enumerate(labels, 1)]

    @property
    def begun(self) -> list[Path]:
        return [folder for folder in self.folders if (folder / files.CONFIG).is_file()]

    @contextlib.contextmanager
    def written(self) -> Iterator[None]:
        """If no run has begun by the end, the file is taken back."""
        with files.replacing(self.path / FILE) as partial:
            partial.write_bytes(
                tomli_w.dumps({"format": files.FORMAT, "stages": self.stages}).encode()
            )
        try:
            yield
        finally:
            if not self.begun:
                (self.path / FILE).unlink()
