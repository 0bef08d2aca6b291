"""What an evaluation means for the run: which checkpoints are kept, and whether it is done."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotlap.core import terminal
from hotlap.runs.settings import RunSettings


class Selection:
    """`best` has a step, its score, and a hash of the evaluation settings (`terms`).

    `first` is the step that `keep_first` asks for. Checkpoints record both.
    """

    def __init__(self, settings: RunSettings, terms: str) -> None:
        self._settings, self._terms = settings, terms
        self.best: dict[str, Any] | None = None
        self.first: int | None = None

    @property
    def step(self) -> int | None:
        return self.best["step"] if self.best else None

    @property
    def outdated(self) -> bool:
        """Whether the best was scored with other evaluation settings than the present ones."""
        return self.best is not None and self.best["terms"] != self._terms

    def consider(self, step: int, means: Mapping[str, float], match: Sequence[int] = ()) -> bool:
        """Record this step if it is the best. A tie goes to the weights that have trained longer.

        `match` has its outcomes against the best. If there are any they decide, and a difference
        within one standard error is a tie.
        """
        by = self._settings.best_by
        if (name := self._settings.metric_name(by)) not in means:
            terminal.say(f"No evaluation episode reported {name!r}, so no best can be chosen.")
            return False
        if sum(match) < -math.sqrt(sum(map(abs, match))):
            return False
        is_lower = self.best and not reaches(self._settings, means, by, self.best["score"])
        if is_lower and not any(match):
            return False
        self.best = {"step": step, "by": by, "score": means[name], "terms": self._terms}
        return True

    def forget_lost(self, is_whole: Callable[[int], bool]) -> None:
        """A run that has fallen back to an earlier checkpoint may no longer have its best."""
        if self.step is not None and not is_whole(self.step):
            terminal.say(
                f"The best checkpoint, of step {self.step:,}, is gone. "
                "The next evaluation becomes the best."
            )
            self.best = None
        if self.first is not None and not is_whole(self.first):
            self.first = None

    def is_first(self, step: int, means: Mapping[str, float]) -> bool:
        name = self._settings.metric_name(self._settings.keep_first or "")
        if self.first is None and means.get(name, 0) > 0:
            self.first = step
        return self.first == step


def sign_of(by: str) -> int:
    """-1 for a metric such as `-length`, of which lower is better."""
    return -1 if by.startswith("-") else 1


def reaches(run: RunSettings, means: Mapping[str, float], by: str, level: float) -> bool:
    name, sign = run.metric_name(by), sign_of(by)
    return name in means and sign * means[name] >= sign * level
