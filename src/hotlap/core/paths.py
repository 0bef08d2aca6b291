"""A path means what it meant when it was given, though an environment may change directory."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_home: contextvars.ContextVar[Path | None] = contextvars.ContextVar("home", default=None)


def cwd() -> Path:
    """One that has been deleted does no harm until a relative path is used."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path()


@contextlib.contextmanager
def from_here() -> Iterator[None]:
    token = _home.set(cwd())
    try:
        yield
    finally:
        _home.reset(token)


def home() -> Path:
    """The working directory at the start of the call that is under way."""
    return _home.get() or cwd()


def anchored(path: PathLike) -> Path:
    return home() / os.path.expanduser(path)  # noqa: PTH111  (Path's raises for an unknown user.)


def shown(path: Path) -> Path:
    """As the user would type it here."""
    return path.relative_to(here) if path.is_relative_to(here := cwd()) else path


@contextlib.contextmanager
def starting_in(folder: Path) -> Iterator[None]:
    """Whoever changes directory meanwhile has its way."""
    before = cwd()
    if moves := before != folder and folder.is_absolute() and folder.is_dir():
        os.chdir(folder)
    try:
        yield
    finally:
        if moves and cwd() == folder:
            os.chdir(before)
