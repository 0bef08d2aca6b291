"""Checkpoints: a folder for each, named by its step, that appears whole or not at all."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from hotlap.agents.arrays import Arrays
from hotlap.core import values
from hotlap.core.errors import RunError, UsageError
from hotlap.runs import files, stored


class Checkpoint:
    """`model.safetensors` is enough to act. `state.json` and its arrays hold all the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._header = json.loads((path / "state.json").read_bytes())
            files.require_format(self._header["format"], path)
            self.step: int = self._header["step"]
            self.best: dict[str, Any] | None = self._header["best"]
            self.first: int | None = self._header.get("first")
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from None

    def model(self) -> Arrays:
        return self._arrays("model")

    def state(self) -> dict[str, Any]:
        try:
            return stored.put_back(self._header["state"], self._arrays("state"))
        except KeyError as error:
            raise self._damaged(error) from None

    def _arrays(self, name: str) -> Arrays:
        try:
            return safetensors.numpy.load_file(self.path / f"{name}.safetensors")
        except (OSError, safetensors.SafetensorError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> UsageError:
        return UsageError(
            f"The checkpoint {self.path} is damaged ({error}). Choose another with --checkpoint, "
            "or move this one away to go on from the one before."
        )


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def open(self, which: str | int | None = None) -> Checkpoint:
        """`best`, `last`, `first` or a step. With None: the best if there is one, else the last."""
        steps = self.steps()
        if not steps:
            raise UsageError(f"{self._folder.parent} has no checkpoint. Train it again.")
        which = which.lower() if isinstance(which, str) else which
        if which == "first" and (which := Checkpoint(self._path(steps[-1])).first) is None:
            raise UsageError(
                f"No evaluation of {self._folder.parent} has met its keep_first, so there is no "
                "first checkpoint. Use --checkpoint best or last."
            )
        if which in (None, "best", "last"):
            last = Checkpoint(self._path(steps[-1]))
            if which == "best" and not last.best:
                raise UsageError(
                    f"{self._folder.parent} has no best checkpoint, because it was not evaluated "
                    "during training. Use --checkpoint last."
                )
            if which == "last" or not last.best:
                return last
            which = last.best["step"]
        try:
            step = values.convert(which, int)
        except ValueError:
            step = None
        if step not in steps:
            choices = ", ".join(["best", "last", *map(str, steps)])
            raise UsageError(f"There is no checkpoint {which!r}. Choose from: {choices}.")
        return Checkpoint(self._path(step))

    def write(
        self,
        step: int,
        model: Arrays,
        state: Mapping[str, Any],
        best: Mapping[str, Any] | None,
        first: int | None = None,
    ) -> None:
        """`state` is made of dicts, lists, JSON's values and NumPy arrays."""
        arrays: Arrays = {}
        header = {"format": files.FORMAT, "step": step, "best": best, "first": first}
        header["state"] = stored.take_out(state, arrays)
        partial = self._path(step).with_suffix(files.PARTIAL)
        try:
            partial.mkdir(parents=True)
            for name, contents in (("model", model), ("state", arrays)):
                safetensors.numpy.save_file(contents, partial / f"{name}.safetensors")
                files.sync(partial / f"{name}.safetensors")
            files.write_durably(partial / "state.json", json.dumps(header).encode())
            partial.rename(self._path(step))
        except (OSError, safetensors.SafetensorError) as error:
            raise RunError(
                f"Cannot write the checkpoint {self._path(step)}: {error}. "
                "The earlier ones are unharmed: make room, and resume the run."
            ) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int, *chosen: int | None) -> None:
        """Remove all but the newest `keep` and the `chosen`."""
        for step in self.steps()[:-keep]:
            if step not in chosen:
                self._path(step).rename(self._path(step).with_suffix(files.PARTIAL))
        self.sweep()

    def sweep(self) -> None:
        """Remove what an interrupted write or removal left."""
        for path in self._folder.glob(f"*{files.PARTIAL}"):
            shutil.rmtree(path)

    def _path(self, step: int) -> Path:
        return self._folder / f"{step:012d}"
