"""An algorithm's settings while it is traced, so that one program serves many values of them.

Real numbers become arguments of the program. Of the rest, only those that the trace reads count.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hotlap.core.settings import Settings, declared

Slot = tuple[str, int]
"""A setting's name, and a place in its list."""


def numbers(settings: Settings) -> dict[Slot, float]:
    # A user's class may ask `isinstance` of a setting that can also be a word.
    ours = type(settings).__module__.startswith("hotlap.")
    found: dict[Slot, float] = {}
    for name, about in declared(type(settings)).items():
        if ours or about.kind in (float, float | None, tuple[float, ...]) or about.is_rate:
            items = value if isinstance(value := getattr(settings, name), tuple) else (value,)
            found |= {(name, i): item for i, item in enumerate(items) if isinstance(item, float)}
    return found


def replaced(settings: Settings, slots: Sequence[Slot], by: Callable[[int], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    for position, (name, place) in enumerate(slots):
        old, new = values[name], by(position)
        values[name] = (*old[:place], new, *old[place + 1 :]) if isinstance(old, tuple) else new
    return values


def outline(settings: Settings) -> dict[str, Any]:
    """All that a trace could learn of them."""
    return replaced(settings, list(numbers(settings)), lambda _: float)


def stand_in(settings: Settings, values: dict[str, Any], read: set[str]) -> Any:
    """One of the same class that has these `values`, and notes which of them are `read`."""

    class StandIn(type(settings)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in values:
                read.add(name)
                return values[name]
            if name in ("__dict__", *vars(settings)):
                raise TypeError(f"{name} may follow from any of the settings")
            return super().__getattribute__(name)

    return object.__new__(StandIn)
