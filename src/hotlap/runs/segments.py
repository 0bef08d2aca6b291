"""A replay buffer on disk: files of consecutive rows, written once and shared by checkpoints."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hotlap.replay.ring import Pieces, Ring
from hotlap.runs import files, tensors
from hotlap.runs.stored import Count

_LARGEST = 64 * 2**20
"""The most bytes in a segment, and so the most extra RAM that saving or restoring takes."""

_SMALL = 256 * 2**10
"""A last segment below this size is written again with the new rows, so that files stay few."""

_NAME = re.compile(r"\d{12,}-\d+\.safetensors")


class Segment(NamedTuple):
    file: str
    first: Count
    rows: Count
    sha256: str

    @property
    def end(self) -> int:
        return self.first + self.rows


Index = Mapping[str, Sequence[Segment]]
"""The segments of each ring buffer, oldest first."""


def names_in(index: Index) -> set[str]:
    return {segment.file for segments in index.values() for segment in segments}


class Segments:
    def __init__(self, folder: Path, guard: Callable[[], None]) -> None:
        self.folder, self._guard = folder, guard

    def write(self, step: int, rings: Mapping[str, Ring], before: Index) -> Index:
        """Write the rows that are not in `before`, the previous checkpoint's index."""
        names = (f"{step:012d}-{number}.safetensors" for number in itertools.count())
        index = {}
        for path, ring in rings.items():
            index[path] = segments = self._reusable(ring, before.get(path, ()))
            first = max(segments[-1].end if segments else 0, ring.oldest)
            for start, rows in ring.since(first, max(_LARGEST // ring.rows[0].nbytes, 1)):
                self._guard()
                self.folder.mkdir(exist_ok=True)
                checksum = tensors.write(self.folder / (name := next(names)), {"rows": rows})
                segments.append(Segment(name, start, len(rows), checksum))
        if any(index.values()):
            files.sync(self.folder)
        return index

    def check(self, index: Index) -> None:
        for segment in itertools.chain(*index.values()):
            if not _NAME.fullmatch(segment.file):
                raise tensors.Damaged(f"{segment.file!r} is not the name of a segment")
            tensors.check(self.folder / segment.file, segment.sha256)

    def read(self, segments: Sequence[Segment]) -> Pieces:
        for segment in segments:
            yield segment.first, tensors.read(self.folder / segment.file)["rows"]

    def names(self) -> set[str]:
        return {p.name for p in self.folder.glob("*") if _NAME.fullmatch(p.name) and not p.is_dir()}

    def remove(self, names: set[str]) -> None:
        for name in names:
            self._guard()
            (self.folder / name).unlink(missing_ok=True)

    def _reusable(self, ring: Ring, segments: Sequence[Segment]) -> list[Segment]:
        def is_there(segment: Segment) -> bool:
            path = self.folder / segment.file
            return path.is_file() and path.stat().st_size > segment.rows * ring.rows[0].nbytes

        live = (segment for segment in segments if segment.end > ring.oldest)
        kept = list(itertools.takewhile(is_there, live))
        if kept and kept[-1].rows * ring.rows[0].nbytes < _SMALL:
            kept.pop()
        # All rows are written again if the capacity of their lists of entities has changed.
        if kept and tensors.shape_of(self.folder / kept[0].file, "rows")[1:] != ring.rows.shape[1:]:
            return []
        return kept
