"""Values of a given type, from Python, TOML or the command line.

Each reader raises a ValueError that completes the sentence "It must be ...".
"""

import ast
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np

from hotlap.core import schedules

Rate = Annotated[float | str, "a number or a schedule"]
"""The type of a setting that may follow a schedule."""

_COUNT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([km]?)")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+")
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


def literal(text: str) -> Any:
    """The value that text of no known type stands for: a Python literal, else the text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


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
    if isinstance(value, str):
        parts = (part.strip(" '\"") for part in value.strip().strip("[]()").split(","))
        value = [part for part in parts if part]
    try:
        items = value if isinstance(value, Iterable) else [value]
        return tuple(convert(item, kind) for item in items)
    except ValueError as error:
        raise ValueError(f"a list in which each item is {error}") from None


def _boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[word]


def _integer(value: Any) -> int:
    text = str(value).strip().lower().replace("_", "")
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    if match := _COUNT.fullmatch(text):
        number = Decimal(match[1]) * schedules.MULTIPLES[match[2]]
        if number == int(number) and abs(number) < 2**63:
            return int(number)
    raise ValueError("a whole number, such as 64, 100k or 1e6")


def _number(value: Any) -> float:
    try:
        if not isinstance(value, bool | np.bool_) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError("a finite number")


def _rate(value: Any) -> float | str:
    try:
        return _number(value)
    except ValueError:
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
    int: _integer,
    float: _number,
    str: _text,
}
