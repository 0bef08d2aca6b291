"""The optional parts of an installation."""

import importlib.util

from hotlap.core.errors import UsageError


def require(extra: str, needed_by: str, module: str | None = None) -> None:
    """`module` is one that the extra brings, if none has its name."""
    if importlib.util.find_spec(module or extra) is None:
        raise UsageError(
            f"{needed_by} needs Hotlap's {extra} extra. In Hotlap's folder, run: "
            f'pip install ".[{extra}]"'
        )
