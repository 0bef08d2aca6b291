"""Values of a given type, from Python, TOML or the command line.

Each reader raises a ValueError that completes the sentence "It must be ...".
"""

import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

from hotlap.core import numerals, schedules
from hotlap.core.literals import literal

__all__ = ["Rate", "convert", "literal"]

Rate = Annotated[float | str, "a number or a schedule"]
"""The type of a setting that may follow a schedule."""

_QUOTES = " '\"\u201c\u201d\u2018\u2019"
_PADDED = re.compile(r"\d[,\s]0\d")
_THOUSANDS = re.compile(r"[1-9][,\s]\d{3}([,\s]+[1-9][,\s]\d{3})*")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def convert(value: Any, kind: Any) -> Any:
    """`value` as the annotated type `kind`."""
    if kind == Rate:
        return _rate(value)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _one_of(value, arguments)
    if origin is Literal:
        return _choice(value, arguments)
    if origin is tuple:
        return _items(value, arguments[0])
    return _READERS[kind](value) if kind in _READERS else value


def _one_of(value: Any, kinds: tuple[Any, ...]) -> Any:
    wanted = []
    # A word such as "auto" or "none" is tried before the text is read as anything else.
    for kind in sorted(kinds, key=lambda kind: kind is not types.NoneType):
        try:
            return convert(value, kind)
        except ValueError as error:
            wanted.append(str(error))
    raise ValueError(", or ".join(wanted))


def _none(value: Any) -> None:
    if str(value).strip().lower() not in ("none", "null"):
        raise ValueError("none")


def _choice(value: Any, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(" or ".join(choices))
    return word


def _items(value: Any, kind: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping):
        raise ValueError("a list")
    if isinstance(value, str):
        value = _split(value.strip(), kind)
    try:
        items = value if isinstance(value, Iterable) else [value]
        return tuple(convert(item, kind) for item in items)
    except ValueError as error:
        raise ValueError(f"a list in which each item is {error}") from None


def _split(text: str, kind: Any) -> list[str]:
    of_numbers = kind in (int, float)
    unclear = _PADDED.search(text) or (re.search(r"\d,\d", text) and re.search(r"\d;?\s+\d", text))
    if (of_numbers and unclear) or (kind is int and _THOUSANDS.fullmatch(text)):
        raise ValueError("a list with one meaning, such as [1024] or [1, 512]")
    between = r"\s*,\s*|(?<=\d)\s+(?=[-+\d])" if of_numbers else ","
    parts = [part.strip(_QUOTES) for part in re.split(between, text.strip("[]()").strip())]
    if of_numbers and "" in parts[:-1]:
        raise ValueError("a list with nothing left out")
    return [part for part in parts if part]


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[word]


def _rate(value: Any) -> float | str:
    try:
        return numerals.real(value)
    except ValueError:
        if numerals.EITHER_WAY.fullmatch(str(value)):
            raise
        return str(schedules.parse(str(value)))


def _text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Real) or isinstance(value, bool):
        raise ValueError("text")
    return str(value)


_READERS: dict[Any, Callable[[Any], Any]] = {
    types.NoneType: _none,
    bool: _boolean,
    int: numerals.whole,
    float: numerals.real,
    str: _text,
}
