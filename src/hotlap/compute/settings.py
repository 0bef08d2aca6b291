"""An algorithm's settings while it is traced, so that one program serves many values of them.

A real number that Hotlap's own algorithms read becomes an argument of the program. A user's code
gets each value as it is, because it may do anything with it. What nobody reads does not count.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from hotlap.core.settings import Settings

Slot = tuple[str, int]
"""A setting's name, and a place in its list."""


def numbers(settings: Settings) -> dict[Slot, float]:
    found: dict[Slot, float] = {}
    for name, value in settings.as_dict().items():
        items = value if type(value) is tuple else (value,)
        found |= {(name, i): item for i, item in enumerate(items) if isinstance(item, float)}
    return found


def _replaced(settings: Settings, by: Callable[[int], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    for position, (name, place) in enumerate(numbers(settings)):
        old, new = values[name], by(position)
        values[name] = (*old[:place], new, *old[place + 1 :]) if type(old) is tuple else new
    return values


class Reads:
    """What a trace has learned of `settings`. It would be the same for any that `agree`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.slots = settings, list(numbers(settings))
        self._as_arguments: set[str] = set()
        self._as_values: set[str] = set()

    def include_all(self) -> None:
        self._as_values |= self._settings.as_dict().keys()

    def agree(self, other: Settings) -> bool:
        own = self._settings
        if type(other) is not type(own):
            return False
        if any(getattr(own, name) != getattr(other, name) for name in self._as_values):
            return False
        first, second = (_replaced(each, lambda _: float) for each in (own, other))
        return all(first[name] == second[name] for name in self._as_arguments)

    def stand_in(self, arguments: Sequence[Any]) -> Any:
        """One of the settings' class, which notes each read. `arguments` fill the `slots`."""
        reads, settings = self, self._settings
        traced = _replaced(settings, arguments.__getitem__)

        class StandIn(type(settings)):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                if self is not stand_in:
                    reads.include_all()  # A copy, as by `dataclasses.replace`, has its own values.
                elif name in traced:
                    reader = sys._getframe(1).f_globals.get("__name__", "")
                    if reader.startswith("hotlap.algos."):
                        reads._as_arguments.add(name)
                        return traced[name]
                    reads._as_values.add(name)
                elif name == "__dict__" or name in vars(settings):
                    reads.include_all()  # It may follow from any of them.
                return super().__getattribute__(name)

        stand_in = object.__new__(StandIn)
        object.__getattribute__(stand_in, "__dict__").update(vars(settings))
        return stand_in
