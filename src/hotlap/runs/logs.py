"""`metrics.jsonl` and the TensorBoard events, which hold the same rows."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from hotlap.core import limits
from hotlap.runs import files

METRICS = "metrics.jsonl"


def read(folder: Path) -> list[dict[str, Any]]:
    """The rows so far, without one that is half written."""
    rows, path = [], folder / METRICS
    if path.is_file():
        with path.open("rb") as file:
            while line := file.readline(limits.TOML_BYTES):
                with contextlib.suppress(ValueError, RecursionError):
                    rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


class Log:
    """Goes on from a checkpoint: rows written after it, which will be made again, are dropped."""

    def __init__(self, folder: Path, step: int, position: int) -> None:
        self._path = folder / METRICS
        with files.writing(self._path):
            self._rows = self._path.open("ab")
            self._rows.truncate(min(position, self._rows.tell()))
            self._rows.seek(0, os.SEEK_END)
            # SummaryWriter would add a thread and a multiprocessing queue for a hundred rows.
            name = f"events.out.tfevents.{time.time_ns()}.hotlap"
            self._events = RecordWriter(str(folder.resolve() / name))
            self._event(file_version="brain.Event:2")
            self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, row: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        with files.writing(self._path):
            self._rows.write(json.dumps({"step": step, **row}, allow_nan=False).encode() + b"\n")
            self._rows.flush()
            self._event(step=step, summary=Summary(value=scalars))

    def position(self) -> int:
        """Where the rows end, once they are on disk."""
        with files.writing(self._path):
            os.fsync(self._rows.fileno())
        return self._rows.tell()

    def close(self) -> None:
        # Every row was flushed as it came, so a failure here has been reported already.
        with contextlib.suppress(OSError), self._rows:
            self._events.close()

    def _event(self, **contents: object) -> None:
        self._events.write(Event(wall_time=time.time(), **contents).SerializeToString())
        self._events.flush()
