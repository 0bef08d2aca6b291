"""A run's checkpoints: a folder for each, named by its step and written atomically."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hotlap.compute.arrays import Arrays
from hotlap.core import terminal, values
from hotlap.core.errors import UsageError
from hotlap.runs import checkpoint, files
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.segments import Index, Segments, names_in
from hotlap.runs.tensors import Damaged

_NAME = re.compile(r"[0-9]{12}|[1-9][0-9]{12,}")


class Checkpoints:
    """Only files with Hotlap's own names are touched. `guard` is called before each access."""

    latest = math.inf
    """Checkpoints after this step are ignored, because the game's other roles have not saved it."""

    def __init__(self, run: Path, guard: Callable[[], None] = lambda: None) -> None:
        self._run, self._folder, self._guard = run, run / "checkpoints", guard
        self._segments = Segments(run / "replay", guard)
        self._rings: Index = {}
        # The segments that each checkpoint needs, cached by `sweep` so that a save reads no others.
        self._needs: dict[int, set[str]] | None = None
        self._chosen: set[int] = set()

    def steps(self) -> list[int]:
        named = (path for path in self._folder.glob("*") if _NAME.fullmatch(path.name))
        return sorted(int(path.name) for path in named if path.is_dir())

    def current_steps(self) -> list[int]:
        """The steps up to `latest`."""
        return [step for step in self.steps() if step <= self.latest]

    def open(self, which: str | int | None = None) -> Checkpoint:
        """`best`, `last`, `first` or a step. With None: the best if there is one, else the last.

        The model is checked. `last` and None skip damaged checkpoints, and say so.
        """
        which = which.lower() if isinstance(which, str) else which
        if which not in (None, "best", "last", "first"):
            return self._at(which)
        last = self._newest(Checkpoint.model)
        step = last.first if which == "first" else (last.best or {}).get("step")
        if which == "last" or (which is None and step is None):
            return last
        if step is None:
            why = {"best": "it was not evaluated during training", "first": "none met keep_first"}
            raise UsageError(
                f"{self._run} has no {which} checkpoint, because {why[str(which)]}. "
                "Use --checkpoint last."
            )
        if which is None and not self.is_intact(step):
            terminal.say(
                f"The best checkpoint, of step {step:,}, is damaged or gone: using the last."
            )
            return last
        return self._at(step)

    def to_resume(self) -> Checkpoint:
        """The newest intact checkpoint, or else the newest that lacks only its replay buffer."""
        try:
            return self._newest(Checkpoint.check_all)
        except Damaged as error:
            found = self._newest(Checkpoint.check_without_replay)
            terminal.say(
                f"{error} Step {found.step:,} goes on with an empty replay buffer, and learns "
                "again after a new warm-up of learning_starts steps."
            )
            return found

    def is_intact(self, step: int) -> bool:
        """Whether the model of that checkpoint is intact."""
        with contextlib.suppress(Damaged):
            return bool(self._read(step).model())
        return False

    def write(
        self,
        step: int,
        model: Arrays,
        state: Mapping[str, Any],
        best: Mapping[str, Any] | None,
        first: int | None = None,
    ) -> None:
        marks = {"step": step, "best": best, "first": first}
        try:
            with files.writing(self._path(step)):
                (partial := self._path(step).with_suffix(files.PARTIAL)).mkdir(parents=True)
                rings = checkpoint.write(partial, marks, model, state, self._segments, self._rings)
                _set_aside(self._path(step), "damaged")
                partial.rename(self._path(step))
                files.sync(self._folder)
        except Exception:
            self.sweep()
            raise
        self._rings = rings
        if self._needs is not None:
            self._needs[step] = names_in(rings)

    def prune(self, keep: int, *chosen: int | None) -> None:
        """Remove all but the newest `keep` and the `chosen`. The `chosen` keep no replay buffer."""
        needs = self.sweep() if self._needs is None else self._needs
        older = {step: needs.pop(step) for step in list(needs)[:-keep]}
        self._chosen.update(older)
        with files.writing(self._folder):
            for step in self._chosen.difference(chosen):
                self._chosen.remove(step)
                with contextlib.suppress(FileNotFoundError):
                    _remove(self._path(step).rename(self._path(step).with_suffix(files.PARTIAL)))
            self._segments.remove(set[str]().union(*older.values()).difference(*needs.values()))

    def sweep(self) -> dict[int, set[str]]:
        """Remove leftovers of an interrupted write, and return each checkpoint's segments.

        A damaged checkpoint is assumed to need every segment.
        """
        self._guard()
        there = self._segments.names()
        self._needs, self._chosen = dict.fromkeys(self.steps(), there), set()
        for step in self._needs if there else ():
            with contextlib.suppress(UsageError):
                self._needs[step] = there & names_in(self._read(step).rings)
        with files.writing(self._folder):
            for path in self._folder.glob(f"*{files.PARTIAL}"):
                if _NAME.fullmatch(path.stem):
                    _remove(path)
            self._segments.remove(there.difference(*self._needs.values()))
        return self._needs

    def resume_from(self, restored: Checkpoint) -> None:
        """Make `restored` the base of later writes. Newer checkpoints are renamed, and kept."""
        self._rings, self._needs = restored.rings, None
        for step in self.steps():
            if step > restored.step:
                _set_aside(self._path(step), "damaged" if step <= self.latest else "ahead")
        self.latest = math.inf

    def _newest(self, check: Callable[[Checkpoint], object]) -> Checkpoint:
        faults: list[str] = []
        for step in reversed(self.current_steps()):
            try:
                check(found := self._read(step))
            except Damaged as error:
                faults.append(f"The checkpoint of step {step:,} is damaged: {error}.")
                continue
            if faults:
                terminal.say("\n".join([*faults, f"Using that of step {step:,}."]))
            return found
        if faults:
            raise Damaged(f"{faults[0]} No earlier one is intact either.")
        raise UsageError(
            f"{self._run} has no checkpoint: it has only just begun, or they are gone."
        )

    def _at(self, which: str | int) -> Checkpoint:
        try:
            step = values.whole(which)
        except ValueError:
            step = None
        if step not in (steps := self.steps()):
            choices = ", ".join(["best", "last", *map(str, steps)])
            raise UsageError(f"There is no checkpoint {which!r}. Choose from: {choices}.")
        try:
            (found := self._read(step)).model()
        except Damaged as error:
            raise UsageError(
                f"The checkpoint of step {step:,} is damaged: {error}. "
                "Choose another with --checkpoint."
            ) from None
        return found

    def _read(self, step: int) -> Checkpoint:
        if (found := Checkpoint(self._path(step), self._segments)).step != step:
            raise Damaged(f"{found.path} is a copy of the checkpoint of step {found.step}")
        return found

    def _path(self, step: int) -> Path:
        self._guard()
        return self._folder / f"{step:012d}"


def _remove(path: Path) -> None:
    """Delete a checkpoint. If its folder holds files of the user's, it is renamed instead."""
    if path.is_symlink():
        path.unlink()
    elif path.is_dir():
        for name in checkpoint.FILES:
            for own in (path / name, path / (name + files.PARTIAL)):
                own.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.rmdir()
    _set_aside(path, "kept")


def _set_aside(path: Path, why: str) -> None:
    if os.path.lexists(path):
        names = (path.with_suffix(f".{why}-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
