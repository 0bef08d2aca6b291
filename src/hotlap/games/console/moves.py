"""Actions as button presses over time.

A move is written `RIGHT+A`, which holds both for one step, or `DOWN:3 DOWN+RIGHT:3 RIGHT+X:2`,
which holds each group for that many frames. `NOOP` holds nothing.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hotlap.core import paths, tomlfile
from hotlap.core.errors import UsageError, choose

NOTHING = "NOOP"
_MAX_FRAMES = 600

Buttons = frozenset[str]


def combinations(*groups: Iterable[Sequence[str]]) -> list[str]:
    """Every way to press one choice of buttons from each group."""
    return ["+".join(itertools.chain(*parts)) or NOTHING for parts in itertools.product(*groups)]


def read_macros(given: Any) -> dict[str, str]:
    """A table from names to moves, or the TOML file that holds one."""
    if given is None or given == "none":
        return {}
    table = tomlfile.read(paths.anchored(given)) if isinstance(given, str | Path) else given
    if not isinstance(table, Mapping) or not all(isinstance(v, str) for v in table.values()):
        raise UsageError(
            f"The macros {given} must be a TOML file with a line for each, such as: "
            'fireball = "DOWN:3 DOWN+RIGHT:3 RIGHT+X:2"'
        )
    if table is not given and (empty := [name for name, text in table.items() if not text.strip()]):
        raise UsageError(f"In {given}, {empty[0]} is empty. To press nothing, write {NOTHING}.")
    return {str(name): text for name, text in table.items()}


def build(
    actions: Sequence[str],
    macros: Mapping[str, str],
    *,
    sets: Mapping[str, Sequence[str]],
    buttons: Sequence[str],
    repeat: int,
) -> list[tuple[str, tuple[Buttons, ...]]]:
    """Each move's name and frames. An action is a move or one of the `sets`. Macros come last."""
    # RIGHT is a button, and right is a set.
    texts = [text for action in actions for text in sets.get(action, [action])]
    written = [*((text, text) for text in dict.fromkeys(texts)), *macros.items()]
    try:
        moves = [(name, _frames(text, buttons, repeat)) for name, text in written]
    except UsageError as error:
        raise UsageError(f"{error} The sets of actions are: {', '.join(sets)}.") from None
    if len(moves) < 2:
        raise UsageError("A game needs at least two actions. Give more actions or macros.")
    return moves


def _frames(text: str, buttons: Sequence[str], repeat: int) -> tuple[Buttons, ...]:
    frames: list[Buttons] = []
    for part in "+".join(map(str.strip, text.split("+"))).split() or [NOTHING]:
        names, timed, count = part.partition(":")
        length = (int(count) if count.isdecimal() and len(count) < 9 else 0) if timed else repeat
        if not 0 < length <= _MAX_FRAMES - len(frames):
            raise UsageError(
                f"In {text!r}, each count after a colon must be a number of frames, "
                f"and they may add up to {_MAX_FRAMES}."
            )
        held = {choose(name, [*buttons, NOTHING], "button") for name in names.split("+")}
        frames += [frozenset(held - {NOTHING})] * length
    return tuple(frames)
