"""`metrics.jsonl` and the TensorBoard events, which hold the same rows."""

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotlap.core import limits
from hotlap.runs import files, tfevents


def read(folder: Path) -> list[dict[str, Any]]:
    """The rows so far, without one that is half written."""
    rows, path = [], folder / files.METRICS
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(limits.TOML_BYTES):
                with contextlib.suppress(ValueError, RecursionError):
                    rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and type(row.get("step")) is int]


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


class Log:
    """A run's log from `step` on. Later rows are dropped, since training will repeat them."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path, self._last, self._last_start = folder / files.METRICS, dict[str, Any](), 0
        # Writing a new file drops a half-written row, and never follows a link.
        files.save(self._path, b"".join(_line(row) for row in read(folder) if row["step"] <= step))
        with files.writing(self._path):
            self._rows = self._path.open("ab")
            self._events = (folder / f"events.out.tfevents.{time.time_ns()}.hotlap").open("wb")
            self._events.write(tfevents.header(step + 1))
            self._events.flush()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Log the values. They are merged into the last row if that has the same step."""
        with files.writing(self._path):
            if self._last.get("step") == step:
                self._rows.truncate(self._last_start)
            else:
                self._last, self._last_start = {"step": step}, self._rows.seek(0, os.SEEK_END)
            self._last |= {name: x if math.isfinite(x) else None for name, x in values.items()}
            self._rows.write(_line(self._last))
            self._rows.flush()
            self._events.write(tfevents.scalars(step, values))
            self._events.flush()

    def sync(self) -> None:
        with files.writing(self._path):
            os.fsync(self._rows.fileno())
            os.fsync(self._events.fileno())

    def close(self) -> None:
        # Every row was flushed as it came, so a failure here has been reported already.
        with contextlib.suppress(OSError), self._rows:
            self._events.close()
