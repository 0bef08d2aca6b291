"""Which checkpoint is the best."""

from collections.abc import Mapping
from typing import Any

from hotlap.core import terminal


class Selection:
    """`best` is what a checkpoint records: a step, its score, and the terms it was earned on."""

    def __init__(self, by: str, terms: str) -> None:
        self._by, self._terms = by, terms
        self.best: dict[str, Any] | None = None

    @property
    def step(self) -> int | None:
        return self.best["step"] if self.best else None

    @property
    def outdated(self) -> bool:
        """Whether the best was scored on other environments or by other rules than today's."""
        return self.best is not None and self.best["terms"] != self._terms

    def consider(self, step: int, means: Mapping[str, float]) -> bool:
        """Make this step the best if it is. A tie goes to the weights that have trained longer."""
        name, sign = self._by.removeprefix("-"), -1 if self._by.startswith("-") else 1
        if name not in means:
            terminal.say(
                f"No evaluation episode reported {name!r}, so best_by has nothing to go on."
            )
            return False
        if self.best and sign * means[name] < sign * self.best["score"]:
            return False
        self.best = {"step": step, "by": self._by, "score": means[name], "terms": self._terms}
        return True
