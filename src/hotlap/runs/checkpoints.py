"""A run's checkpoints: a folder for each, named by its step, that appears whole or not at all."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hotlap.core import terminal, values
from hotlap.core.errors import UsageError
from hotlap.runs import checkpoint, files
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.segments import Index, Segments
from hotlap.runs.tensors import Arrays, Damaged


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self._run, self._folder, self._segments = run, run / "checkpoints", Segments(run / "replay")
        self._rings: Index = {}

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def open(self, which: str | int | None = None) -> Checkpoint:
        """`best`, `last`, `first` or a step. With None: the best if there is one, else the last.

        Its model is whole. `last` and None pass over what is damaged, and say so.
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
        if which is None and not self.is_whole(step):
            terminal.say(
                f"The best checkpoint, of step {step:,}, is damaged or gone: using the last."
            )
            return last
        return self._at(step)

    def to_resume(self) -> Checkpoint:
        """The newest of which every file is whole, or else of which all but the replay is."""
        try:
            return self._newest(Checkpoint.check_all)
        except Damaged as error:
            found = self._newest(Checkpoint.check_without_replay)
            terminal.say(f"{error} Step {found.step:,} goes on with an empty replay.")
            return found

    def is_whole(self, step: int) -> bool:
        """Whether its model is."""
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
        partial = self._path(step).with_suffix(files.PARTIAL)
        marks = {"step": step, "best": best, "first": first}
        try:
            with files.writing(self._path(step)):
                partial.mkdir(parents=True)
                rings = checkpoint.write(partial, marks, model, state, self._segments, self._rings)
                partial.rename(self._path(step))
                files.sync(self._folder)
        except Exception:
            self.sweep()
            raise
        self._rings = rings

    def prune(self, keep: int, *chosen: int | None) -> None:
        """Remove all but the newest `keep` and the `chosen`, which keep no replay."""
        for step in self.steps()[:-keep]:
            if step not in chosen:
                self._path(step).rename(self._path(step).with_suffix(files.PARTIAL))
        self.sweep(keep)

    def sweep(self, keep: int | None = None) -> None:
        """Remove what an interrupted write or removal left, and replay that is no longer needed."""
        for path in self._folder.glob(f"*{files.PARTIAL}"):
            shutil.rmtree(path)
        if self._segments.folder.is_dir() and (needed := self._rings_of_newest(keep)) is not None:
            self._segments.keep_only(needed)

    def go_on_from(self, restored: Checkpoint) -> None:
        """Later writes build on it. Those that it passed over are kept under another name."""
        self._rings = restored.rings
        for path in (self._path(step) for step in self.steps() if step > restored.step):
            names = (path.with_suffix(f".damaged-{number}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))

    def _rings_of_newest(self, count: int | None) -> list[Index] | None:
        """None if one of them cannot be read."""
        with contextlib.suppress(UsageError):
            return [self._read(step).rings for step in self.steps()[::-1][:count]]
        return None

    def _newest(self, check: Callable[[Checkpoint], object]) -> Checkpoint:
        faults: list[str] = []
        for step in reversed(self.steps()):
            try:
                check(found := self._read(step))
            except Damaged as error:
                faults.append(f"The checkpoint of step {step:,} is damaged: {error}.")
                continue
            if faults:
                terminal.say("\n".join([*faults, f"Using that of step {step:,}."]))
            return found
        if faults:
            raise Damaged(f"{faults[0]} No earlier one is whole either.")
        raise UsageError(
            f"{self._run} has no checkpoint: it has only just begun, or they are gone."
        )

    def _at(self, which: str | int) -> Checkpoint:
        try:
            step = values.convert(which, int)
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
        return Checkpoint(self._path(step), self._segments)

    def _path(self, step: int) -> Path:
        return self._folder / f"{step:012d}"
