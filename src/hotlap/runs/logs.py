"""`metrics.jsonl` and the TensorBoard events, which hold the same rows."""

import contextlib
import json
import math
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from hotlap.core import limits
from hotlap.runs import files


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
            self._event(file_version="brain.Event:2")
            self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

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
            scalars = [Summary.Value(tag=name, simple_value=x) for name, x in values.items()]
            self._event(step=step, summary=Summary(value=scalars))

    def sync(self) -> None:
        with files.writing(self._path):
            os.fsync(self._rows.fileno())
            os.fsync(self._events.fileno())

    def close(self) -> None:
        # Every row was flushed as it came, so a failure here has been reported already.
        with contextlib.suppress(OSError), self._rows:
            self._events.close()

    def _event(self, **contents: object) -> None:
        """As a TFRecord. tensorboardX's writers add a thread, or wait for the disk each time."""
        message = Event(wall_time=time.time(), **contents).SerializeToString()
        for part in struct.pack("<Q", len(message)), message:
            self._events.write(part + struct.pack("<I", masked_crc32c(part)))
        self._events.flush()
