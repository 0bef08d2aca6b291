"""Hotlap's exceptions, each with its exit status, and suggestions for misspelt names."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path


class HotlapError(Exception):
    """An error whose message says all that the user needs."""


class UsageError(HotlapError, ValueError):
    """The user's input was refused (exit status 2)."""


class RunError(HotlapError, RuntimeError):
    """The run failed (exit status 1)."""

    @classmethod
    def diverged(cls, what: str, step: int) -> "RunError":
        return Diverged(
            f"Training diverged at step {step:,}: {what}. Try a lower learning_rate, "
            "and check that rewards and observations are of a sensible size."
        )


class Diverged(RunError):
    """A loss or a weight has become NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved (exit status 128 plus the signal's number)."""

    def __init__(self, signal: int, out: Path) -> None:
        super().__init__(f"Stopped by signal {signal}. The run is saved in {out}.")
        self.signal = signal
        self.out = out


FAILURES = Exception, SystemExit
"""What to catch around the user's code. Its `sys.exit` must not look like a successful run."""


def described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"It called sys.exit({'' if error.code is None else repr(error.code)})."
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def no_exit(name: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RunError(f"{name} failed. {described(error)}") from error


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that suggests the choice nearest to a misspelt word, or else lists them all."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if near := difflib.get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[near[0]]}?"
    return otherwise or f"Choose from: {', '.join(by_folded.values())}."


def choose(word: str, choices: Collection[str], what: str, otherwise: str | None = None) -> str:
    """The choice that equals `word`, ignoring case. Raises `UsageError` if there is none."""
    for choice in choices:
        if choice.casefold() == word.casefold():
            return choice
    raise UsageError(f"There is no {what} {word!r}. {suggest(word, choices, otherwise)}")
