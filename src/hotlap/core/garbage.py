"""Sparing Python's collector the objects that a start makes."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Importing and tracing make objects that last. Searching them takes a fifth of the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This moves them to the oldest generation, unsearched.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
