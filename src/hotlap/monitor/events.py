"""What a run tells the user's callbacks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hotlap.core.errors import UsageError
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores

Kind = Literal["start", "log", "evaluation", "checkpoint", "end"]


@dataclasses.dataclass(frozen=True)
class Event:
    """`metrics` is the row of metrics.jsonl that was last written, and `out` the run's folder.

    A number that a callback adds to `metrics` is logged.
    """

    kind: Kind
    step: int
    metrics: dict[str, float]
    out: Path
    stop: Callable[[], None] = dataclasses.field(repr=False)
    """Call it to end the run here. It is saved, and can be resumed."""
    _policy: Any = dataclasses.field(default=None, repr=False, compare=False)
    scores: Scores | None = dataclasses.field(default=None, repr=False)
    """At the end, the closing score. Its means are in `metrics` too, such as `score/return`."""

    def log(self, **values: float) -> None:
        """Write these into the run's metrics, at this step."""
        self.metrics.update(values)

    @functools.cached_property
    def policy(self) -> Policy:
        """A copy of the weights as they are when it is first read. Using it changes no result."""
        return self._policy()


Callback = Callable[[Event], object]


def as_list(given: Callback | Sequence[Callback] | None) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    if not all(map(callable, callbacks)):
        raise UsageError(f"callback must be a function of an event, or a list of them: {given!r}.")
    return callbacks  # type: ignore[return-value]


def added_to(row: Mapping[str, float], now: Mapping[Any, Any], own: Set[str]) -> dict[str, float]:
    """The entries that a callback added to its copy of a row. It may change only its `own`."""
    added = {}
    for name, value in now.items():
        if name in row and (value is row[name] or np.array_equal(value, row[name])):
            continue
        if name in row and name not in own:
            raise UsageError(f"A callback changed event.metrics[{name!r}]. Log under another name.")
        array = np.asarray(value)
        if not isinstance(name, str) or array.size != 1 or array.dtype.kind not in "fiub":
            raise UsageError(f"event.metrics[{name!r}] must be a number, to be logged: {value!r}.")
        added[name] = float(array.item())
    return added
