"""One checkpoint. `model.safetensors` is enough to act; `state.json` indexes all the rest."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec

from hotlap.compute.arrays import Arrays
from hotlap.core import limits
from hotlap.core.errors import UsageError
from hotlap.replay.ring import Ring
from hotlap.runs import files, stored, tensors, upgrade
from hotlap.runs.segments import Index, Segment, Segments
from hotlap.runs.stored import Count
from hotlap.runs.tensors import Damaged

FILES = _HEADER, _MODEL, _STATE = "state.json", "model.safetensors", "state.safetensors"


class _Best(TypedDict):
    step: Count
    by: NotRequired[str]
    score: stored.Finite
    terms: str


class _Header(msgspec.Struct):
    format: int
    step: Count
    best: _Best | None
    state: Any
    first: Count | None = None
    files: dict[str, str] = {}
    rings: dict[str, list[Segment]] = {}


class Checkpoint:
    """Each part is checked and read when it is first asked for, and may raise `Damaged` then."""

    def __init__(self, path: Path, segments: Segments) -> None:
        self.path, self._segments = path, segments
        self._model: Arrays | None = None
        self._lost: list[str] = []
        try:
            self._header = header = msgspec.convert(_read_header(path / _HEADER), _Header)
        except UsageError:
            raise
        except (OSError, *stored.MALFORMED) as error:
            raise Damaged(f"{path / _HEADER} cannot be read: {error!r}") from None
        self.step, self.first, self.rings = header.step, header.first or None, header.rings
        self.best: Any = header.best

    def model(self) -> Arrays:
        if self._model is None:
            self._model = upgrade.of_arrays(self._arrays(_MODEL), self._header.format)
        return self._model

    def state(self, model: Any = None) -> dict[str, Any]:
        """The training state. A ring buffer's rows are read from the disk as they are iterated."""
        arrays: dict[str, Any] = self._arrays(_STATE)
        arrays |= {name: self._segments.read(rows) for name, rows in self.rings.items()}
        arrays |= dict.fromkeys(self._lost)
        try:
            state = stored.insert_arrays(self._header.state, arrays)
            return upgrade.of_run(state, self._header.format, model)
        except stored.MALFORMED as error:
            raise Damaged(f"{self.path / _STATE} is not as it should be: {error!r}") from None

    def check_all(self) -> None:
        self.model()
        self.state()
        self._segments.check(self.rings)

    def check_without_replay(self) -> None:
        """Check all but the replay buffer. After this, `state` has None for each ring buffer."""
        self._lost, self.rings = list(self.rings), {}
        self.check_all()

    def _arrays(self, name: str) -> Arrays:
        tensors.check(self.path / name, self._header.files.get(name))
        return tensors.read(self.path / name)


def write(
    path: Path,
    marks: Mapping[str, Any],
    model: Arrays,
    state: Mapping[str, Any],
    segments: Segments,
    before: Index,
) -> Index:
    """Write a checkpoint's files. `marks` has its `step`, and the run's `best` and `first`."""
    arrays: Arrays = {}
    rings: dict[str, Ring] = {}
    header = {"format": files.FORMAT, **marks, "state": stored.extract_arrays(state, arrays, rings)}
    header["rings"] = index = segments.write(marks["step"], rings, before)
    parts = {_MODEL: model, _STATE: arrays}
    header["files"] = {name: tensors.write(path / name, part) for name, part in parts.items()}
    files.write_durably(path / _HEADER, json.dumps(header | {"sha256": _digest(header)}).encode())
    files.sync(path)
    return index


def _read_header(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Damaged(f"{path} is missing")
    limits.require(path.stat().st_size, limits.JSON_BYTES, f"The bytes of {path}")
    try:
        header = dict(json.loads(path.read_bytes()))
    except RecursionError:
        raise limits.too_deep(path) from None
    files.require_format(header["format"], path)
    limits.require_shallow(header, path)
    checksum = header.pop("sha256", None)
    if (checksum or header["format"] > 1) and checksum != _digest(header):
        raise Damaged(f"{path} does not match its checksum")
    return header


def _digest(header: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(header).encode()).hexdigest()
