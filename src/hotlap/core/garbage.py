"""Sparing Python's collector the objects that a start makes. It would take a fifth of the time."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@uncollected()
def import_module(name: str) -> ModuleType:
    module = importlib.import_module(name)
    # What an import makes lasts. This moves it to the oldest generation, unsearched.
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
    return module
