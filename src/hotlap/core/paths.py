"""Relative paths start from where the call began, even if an environment changes directory."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_base: contextvars.ContextVar[Path | None] = contextvars.ContextVar("base", default=None)


def cwd() -> Path:
    """The working directory. A deleted one fails only when a relative path is used."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path()


@contextlib.contextmanager
def from_here() -> Iterator[None]:
    token = _base.set(cwd())
    try:
        yield
    finally:
        _base.reset(token)


def base() -> Path:
    """The working directory at the start of the call that is under way."""
    return _base.get() or cwd()


def anchored(path: PathLike) -> Path:
    return base() / os.path.expanduser(path)  # noqa: PTH111  (Path's raises for an unknown user.)


def relative(path: Path) -> Path:
    """The path relative to the working directory, if it is inside that."""
    return path.relative_to(here) if path.is_relative_to(here := cwd()) else path


@contextlib.contextmanager
def starting_in(folder: Path) -> Iterator[None]:
    """Change to `folder`, and back afterwards unless other code has changed directory since."""
    before = cwd()
    if moves := before != folder and folder.is_absolute() and folder.is_dir():
        os.chdir(folder)
    try:
        yield
    finally:
        if moves and cwd() == folder:
            os.chdir(before)
