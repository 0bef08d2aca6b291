"""Limits on what Hotlap reads or builds, so that an oversized file or setting fails at once."""

from collections.abc import Iterator
from typing import Any

from hotlap.core.errors import UsageError

TOML_BYTES = 4 * 2**20
JSON_BYTES = 64 * 2**20
NESTING = 32
"""The depth of nested tables and lists."""

VALUES = 2**24
"""Numbers in one observation or one action, with discrete values counted as one-hot."""
WEIGHTS = 2**27
"""Weights in one layer."""
WIDTH = 8192
LAYERS = 32
COUNT = 2**20
"""Environments, episodes, samples in a batch, and the like."""
SAMPLES = 2**27
"""Samples in all the gradient steps on one rollout."""


def require(amount: int, most: int, what: str) -> None:
    if amount > most:
        raise UsageError(f"{what} would be {amount:,}, and Hotlap's limit is {most:,}.")


def require_shallow(data: Any, name: object) -> None:
    level = [data]
    for _ in range(NESTING + 1):
        if not (level := [child for node in level for child in _containers_in(node)]):
            return
    raise too_deep(name)


def too_deep(name: object) -> UsageError:
    return UsageError(f"{name} nests more than {NESTING} tables or lists, which is the limit.")


def _containers_in(node: Any) -> Iterator[Any]:
    children = node.values() if isinstance(node, dict) else node
    return (child for child in children if isinstance(child, dict | list))
