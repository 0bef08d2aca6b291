"""The folder of one run, which one process at a time may write."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from hotlap.core import terminal
from hotlap.core.errors import RunError, UsageError
from hotlap.runs import files, series
from hotlap.runs.checkpoints import Checkpoints
from hotlap.runs.series import Series

PathLike = str | os.PathLike[str]

_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / files.CONFIG
        self.checkpoints = Checkpoints(self.path)

    @classmethod
    def existing(cls, path: PathLike) -> "RunFolder":
        """A curriculum stands for its latest run."""
        folder = cls(path)
        if (several := Series.at(folder.path)) and several.begun:
            if several.seeds:
                raise UsageError(
                    f"{path} holds several seeds. Name one, such as {several.begun[0]}."
                )
            return cls(several.begun[-1])
        if not folder.config.is_file():
            inside = sorted(folder.path.glob("*/config.toml"))
            hint = f"Did you mean {inside[-1].parent}?" if inside else "Check the path."
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml. {hint}")
        return folder

    @classmethod
    def _unused(cls, name: str) -> "RunFolder":
        """A new folder under `runs`, taken at once, so that two runs never get the same."""
        for number in itertools.count(1):
            folder = cls(Path("runs", f"{files.slug(name)}-{number}"))
            if not folder.path.exists() and folder._make():
                break
        return folder

    def require_free(self) -> None:
        if self.config.exists() or ((several := Series.at(self.path)) and several.begun):
            raise UsageError(
                f"{self.path} already holds a run. Choose another --out, or go on with it: "
                + terminal.command("hotlap", "resume", self.path)
            )
        if self.path.exists() and (not self.path.is_dir() or not self._is_empty()):
            raise UsageError(
                f"{self.path} exists and is not an empty folder. Choose another --out."
            )

    @classmethod
    @contextlib.contextmanager
    def new(cls, out: PathLike | None, name: str) -> Iterator["RunFolder"]:
        """`out`, or else a folder under `runs`, locked. It is taken back if it stays empty."""
        folder = cls._unused(name) if out is None else cls(out)
        folder.require_free()
        made = folder._make() or out is None
        with folder.locked():
            folder.require_free()
            try:
                yield folder
            finally:
                if made and folder._is_empty():
                    shutil.rmtree(folder.path, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            # Someone who only asks `is_busy` holds it for a moment.
            held = filelock.FileLock(self.path / _LOCK).acquire(timeout=0.25)
        except filelock.Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot write in {self.path}: {error.strerror}.") from None
        with held:
            yield

    def is_busy(self) -> bool:
        """Whether a process is training here."""
        try:
            with filelock.FileLock(self.path / _LOCK, blocking=False):
                return False
        except filelock.Timeout:
            return True
        except OSError:
            return False

    def copy_to(self, other: "RunFolder") -> None:
        """All but the config, which makes a folder a run and so has to come last."""
        skip = shutil.ignore_patterns(_LOCK, files.CONFIG, f"*{files.PARTIAL}")
        try:
            shutil.copytree(self.path, other.path, ignore=skip, dirs_exist_ok=True)
        except OSError as error:
            raise RunError(f"Cannot copy the run to {other.path}: {error}") from None

    def _is_empty(self) -> bool:
        """Apart from what a process leaves that is killed as it makes the run."""
        spare = (_LOCK, files.CONFIG + files.PARTIAL, series.FILE, series.FILE + files.PARTIAL)
        return all(path.name in spare for path in self.path.iterdir())

    def _make(self) -> bool:
        try:
            self.path.mkdir(parents=True)
        except OSError as error:
            if not self.path.is_dir():
                raise UsageError(
                    f"Cannot make the folder {self.path}: {error.strerror}. Choose another --out."
                ) from None
            return False
        return True
