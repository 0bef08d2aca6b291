"""Standard output, where `--json` puts one object and nothing else."""

import atexit
import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hotlap.core.terminal import printable


@contextlib.contextmanager
def stdout_reserved(reserved: bool) -> Iterator[None]:
    """Send whatever the environment prints, from Python or from C, to standard error."""
    if not reserved:
        yield
        return
    sys.stdout.flush()
    atexit.register(_hand_over_stdout)
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(original, 1)
        os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)


def _hand_over_stdout() -> None:
    """Send to standard error whatever a library prints at exit, which is after the JSON."""
    with contextlib.suppress(OSError, ValueError):
        _flush()
        os.dup2(2, 1)


def print_json(data: Mapping[str, Any]) -> None:
    """Print `data` as JSON, with null for NaN and infinities."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None)))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
