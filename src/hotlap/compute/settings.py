"""An algorithm's settings while it is traced, so that one program serves many values of them.

A real number that is declared with `setting` becomes an argument of the program.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hotlap.core.settings import Settings, declared

BUILT_IN: set[type] = {Settings}
"""Classes whose code reads nothing but their settings, so that a trace serves later runs too."""

Slot = tuple[str, int]
"""A setting's name, and a place in its list."""


def numbers(settings: Settings) -> dict[Slot, float]:
    found: dict[Slot, float] = {}
    for name, about in declared(type(settings)).items():
        items = value if type(value := getattr(settings, name)) is tuple else (value,)
        if about.help:
            found |= {(name, i): item for i, item in enumerate(items) if isinstance(item, float)}
    return found


def _replaced(settings: Settings, by: Callable[[int], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    for position, (name, place) in enumerate(numbers(settings)):
        old, new = values[name], by(position)
        values[name] = (*old[:place], new, *old[place + 1 :]) if type(old) is tuple else new
    return values


def _without_numbers(settings: Settings) -> dict[str, Any]:
    return vars(settings) | _replaced(settings, lambda _: float)


class Reads:
    """The settings that a trace has read. The trace is valid for any settings that `agree`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.slots = settings, list(numbers(settings))
        self.names: set[str] = set()
        self.values = _without_numbers(settings)
        self.is_reusable = type(settings) in BUILT_IN
        """A user's code may read a global, which a later run may find changed."""

    def agree(self, other: Settings) -> bool:
        if other is self.settings:
            return True
        if not self.is_reusable or type(other) is not type(self.settings):
            return False
        first, second = self.values, _without_numbers(other)
        return all(first.get(name) == second.get(name) for name in self.names)

    def stand_in(self, arguments: Sequence[Any]) -> Any:
        """A copy of the settings that records each read. `arguments` fill the `slots`."""
        names, kind = self.names, type(self.settings)

        class Recording(kind):  # type: ignore[misc, valid-type]
            def __getattribute__(self, name: str) -> Any:
                names.add(name)
                return super().__getattribute__(name)

        stand_in = object.__new__(Recording if self.is_reusable else kind)
        vars(stand_in).update(
            vars(self.settings), **_replaced(self.settings, arguments.__getitem__)
        )
        return stand_in
