"""The optional parts of an installation."""

import importlib.util

from hotlap.core.errors import UsageError


def require(extra: str, needed_by: str, module: str | None = None) -> None:
    """Refuse if the extra is not installed. `module` is what to look for, by default its name."""
    if importlib.util.find_spec(module or extra) is None:
        raise UsageError(
            f"{needed_by} needs Hotlap's {extra} extra. In Hotlap's folder, run: "
            f'pip install ".[{extra}]"'
        )
