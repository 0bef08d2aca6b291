"""Tables as CSV files."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path

from hotlap.runs import files


def write(path: Path, rows: Iterable[Iterable[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    # A spreadsheet would run text that begins like a formula.
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value
