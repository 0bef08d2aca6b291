"""What a run tells the user's callbacks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from hotlap.core.errors import UsageError

Kind = Literal["start", "log", "evaluation", "checkpoint"]


@dataclasses.dataclass(frozen=True)
class Event:
    """`metrics` is the row of metrics.jsonl that was last written, and `out` the run's folder."""

    kind: Kind
    step: int
    metrics: Mapping[str, float]
    out: Path
    stop: Callable[[], None] = dataclasses.field(repr=False)
    """Call it to end the run here. It is saved, and can be resumed."""


Callback = Callable[[Event], object]


def as_list(given: Callback | Sequence[Callback] | None) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    if not all(map(callable, callbacks)):
        raise UsageError(f"callback must be a function of an event, or a list of them: {given!r}.")
    return callbacks  # type: ignore[return-value]
