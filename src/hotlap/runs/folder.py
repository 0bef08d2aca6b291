"""The folder of one run, which one process at a time may write."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec

from hotlap.core import paths, terminal
from hotlap.core.errors import RunError, UsageError, choose
from hotlap.core.paths import PathLike
from hotlap.runs import files, series
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.checkpoints import Checkpoints
from hotlap.runs.series import Series

_LOCK = ".lock"
_SUBFOLDERS = ("checkpoints", "replay", "videos")
_IN_A_COPY = "To go on in a copy, resume with --out."


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = paths.anchored(path)
        self.config = self.path / files.CONFIG
        self.checkpoints = Checkpoints(self.path, self.require_in_place)
        self._opened: os.stat_result | None = None

    @classmethod
    def existing(cls, path: PathLike, role: str | None = None) -> "RunFolder":
        """Open a run. For a curriculum that is its latest stage, and for a game's roles `role`."""
        folder = cls(path)
        if (several := Series.at(folder.path)) and several.begun:
            if several.roles and role is None:
                raise UsageError(
                    f"{path} has the roles {', '.join(several.roles)}. "
                    "Choose one with --role (role= in Python)."
                )
            if several.roles:
                return cls.existing(folder.path / choose(str(role).strip(), several.roles, "role"))
            if not several.in_turn:
                first, scoring = paths.relative(several.begun[0]), terminal.command("eval", path)
                raise UsageError(
                    f"{path} holds several seeds. Name one, such as {first}. To choose, score each "
                    f"with `hotlap {scoring}`. The best of several is optimistic, so confirm it on "
                    "other episodes, with --seed 1."
                )
            return cls(several.begun[-1])
        if (folder.path / files.STUDY).is_file():
            raise UsageError(
                f"{path} holds a search. To go on, repeat hotlap tune with this --out. "
                "When it is done, its runs are in final/, and its best.toml is for --config."
            )
        if not folder.config.is_file():
            inside = [file.parent for file in sorted(folder.path.glob("*/config.toml"))]
            inside += folder.path.glob("agent.safetensors")
            hint = f"Did you mean {inside[-1]}?" if inside else "Check the path."
            raise UsageError(f"{folder.path} is not a run folder: it has no config.toml. {hint}")
        if roles := Series.with_roles(folder.path):
            steps = (Checkpoints(each).steps() for each in roles.folders)
            folder.checkpoints.latest = min(max(own, default=0) for own in steps)
        return folder

    def has_trained(self) -> bool:
        """Whether it has checkpoints or metrics. A user's project may also hold a config.toml."""
        return bool(self.checkpoints.steps()) or any(self.path.glob("metrics.*"))

    def checkpoint_to_resume(self) -> Checkpoint | None:
        """None for a run that was killed before its first, and so has learned nothing."""
        has_rows = (log := self.path / files.METRICS).is_file() and log.stat().st_size
        return self.checkpoints.to_resume() if has_rows or self.checkpoints.steps() else None

    def has_begun(self) -> bool:
        return self.config.exists() or bool((several := Series.at(self.path)) and several.begun)

    def require_free(self) -> None:
        if self.has_begun():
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
        """Lock `out`, or a new folder under `runs`. A new folder is removed if it stays empty."""
        folder = cls(_numbered(name) if out is None else out)
        folder.require_free()
        made = _make(folder.path) or out is None
        with folder.locked():
            folder.require_free()
            try:
                yield folder
            finally:
                if made and not folder._has_moved() and folder._is_empty():
                    shutil.rmtree(folder.path, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self, to_read: bool = False) -> Iterator[None]:
        """Hold the folder's lock. With `to_read`, a read-only folder is accepted."""
        lock = self.path / _LOCK
        with contextlib.ExitStack() as stack:
            try:
                if lock.is_symlink() or (lock.is_file() and lock.stat().st_nlink > 1):
                    lock.unlink()
                # Wait briefly, because `is_busy` in another process holds the lock for a moment.
                stack.enter_context(filelock.FileLock(lock).acquire(timeout=0.25))
            except filelock.Timeout:
                raise UsageError(
                    f"Another process is training in {self.path}. Wait for it, or stop it."
                ) from None
            except OSError as error:
                if not to_read:
                    raise UsageError(
                        f"Cannot write in {self.path}: {error.strerror}. {_IN_A_COPY}"
                    ) from None
            if not to_read:
                self._opened = self.path.stat()
                self.require_in_place()
            yield

    def require_in_place(self) -> None:
        """Check, before a write, that the folder has not moved and that no subfolder is a link."""
        if self._opened is None:
            return
        if self._has_moved():
            raise RunError(
                f"{self.path} has been moved or removed during the run, so the run stops. "
                "Resume it where it is now."
            )
        for link in filter(Path.is_symlink, map(self.path.joinpath, _SUBFOLDERS)):
            raise UsageError(f"{link} is a link, and a run writes only inside itself. {_IN_A_COPY}")

    def keep_score(self, score: dict[str, Any]) -> None:
        self.require_in_place()
        files.save(self.path / files.SCORE, msgspec.json.encode(score) + b"\n")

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
        """Copy all but config.toml, which marks a folder as a run and so must be written last."""
        try:
            _copy(self.path, other.path, (_LOCK, files.CONFIG))
        except OSError as error:
            raise RunError(f"Cannot copy the run to {other.path}: {error}") from None

    def _has_moved(self) -> bool:
        try:
            return not (self._opened and os.path.samestat(self._opened, self.path.stat()))
        except OSError:
            return True

    def _is_empty(self) -> bool:
        """Whether it is empty, apart from leftovers of a process that was killed as it started."""
        spare = (_LOCK, files.CONFIG + files.PARTIAL, series.FILE, series.FILE + files.PARTIAL)
        return all(path.name in spare for path in self.path.iterdir())


def _numbered(name: str) -> Path:
    """Make a new folder under `runs`. Making it claims it, so two runs never get the same one."""
    names = (paths.anchored(f"runs/{files.slug(name)}-{number}") for number in itertools.count(1))
    return next(path for path in names if not path.exists() and _make(path))


def _make(path: Path) -> bool:
    """False if the folder was there already."""
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if not path.is_dir():
            raise UsageError(
                f"Cannot make the folder {path}: {error.strerror}. Choose another --out."
            ) from None
        return False
    return True


def _copy(source: Path, target: Path, skipped: tuple[str, ...] = ()) -> None:
    """Copy a tree as writable files. Only links to a run's own subfolders are followed."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.name in skipped or path.suffix == files.PARTIAL:
            continue
        if path.is_symlink() and not (skipped and path.name in _SUBFOLDERS):
            (target / path.name).symlink_to(path.resolve())
        elif path.is_dir() and not target.resolve().is_relative_to(path.resolve()):
            _copy(path, target / path.name)
        elif path.is_file():
            shutil.copyfile(path, target / path.name)
