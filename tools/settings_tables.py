"""Rewrite the manual's tables of settings from the code: ./run python tools/settings_tables.py

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from hotlap import OffPolicy
from hotlap.config.code import ALGORITHMS
from hotlap.core.settings import Declared, declared
from hotlap.runs.settings import RunSettings

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.S)
COLUMNS = "Setting", "Default", "Meaning"


def table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [columns, *rows]]
    lines.insert(1, " | ".join(["---"] * len(columns)))
    return "".join(f"| {line} |\n" for line in lines)


def as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(as_typed, value))}]"
    return value if isinstance(value, str) else str(value).lower()


def default(about: Declared) -> str:
    return f"`{as_typed(about.default)}`" + " †" * about.fixed + " ‡" * about.is_rate


def meaning(about: Declared) -> str:
    """The help, and the choices if it does not name them all."""
    choices = get_args(about.kind) if get_origin(about.kind) is Literal else ()
    if all(str(choice) in about.help or choice == "auto" for choice in choices):
        return about.help
    return f"{about.help} One of {', '.join(f'`{choice}`' for choice in choices)}."


def algorithm_rows() -> dict[str, list[tuple[str, ...]]]:
    """A setting has one row for each of its meanings, in the table of the families that have it."""
    owners: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for cls in ALGORITHMS.values():
        for name, about in declared(cls).items():
            owners[name, meaning(about)].append(cls)
    rows = defaultdict(list)
    for (name, text), classes in sorted(owners.items()):
        having = defaultdict(list)
        for cls in classes:
            having[default(declared(cls)[name])].append(cls.__name__)
        defaults = "<br>".join(f"{', '.join(names)}: {value}" for value, names in having.items())
        defaults = defaults.replace(", ".join(cls.__name__ for cls in ALGORITHMS.values()), "all")
        families = {"off-policy" if issubclass(cls, OffPolicy) else "on-policy" for cls in classes}
        rows[" and ".join(sorted(families))].append((f"`{name}`", defaults, text))
    return rows


def tables() -> dict[str, str]:
    run = [(f"`{x.name}`", default(x), meaning(x)) for x in declared(RunSettings).values()]
    ranges = [
        (cls.__name__, ", ".join(f"`{name}`" for name in cls.ranges)) for cls in ALGORITHMS.values()
    ]
    made = {name: table(COLUMNS, rows) for name, rows in ({"run": run} | algorithm_rows()).items()}
    return made | {"ranges": table(("Algorithm", "Searched by default"), ranges)}


def refreshed(page: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}\n{tables()[block[2]]}\n{block[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8", newline="\n")
