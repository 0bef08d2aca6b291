"""Parsing of values from Python, TOML or a flag. An ambiguous value is refused.

Each reader raises a ValueError that completes the sentence "It must be ...".
"""

import ast
import contextlib
import json
import math
import numbers
import os
import re
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal

import numpy as np

from hotlap.core import limits

Rate = Annotated[float | str, "a number or a schedule"]
"""The type of a setting that may follow a schedule."""

AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1.500 or 1,500, which is thousands or a decimal depending on the country."""

_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u2212\u00a0", "\"\"''- ")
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
        return _word(value, dict(zip(arguments, arguments, strict=True)), " or ".join(arguments))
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


def _word(value: Any, meanings: Mapping[str, Any], wanted: str) -> Any:
    if (word := str(value).strip().lower()) not in meanings:
        raise ValueError(wanted)
    return meanings[word]


def _text(value: Any) -> str:
    if not isinstance(value, str | numbers.Real | os.PathLike) or isinstance(value, bool):
        raise ValueError("text")
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _rate(value: Any) -> float | str:
    from hotlap.core import schedules  # It reads its numbers with this module.

    try:
        return real(value)
    except ValueError:
        if AMBIGUOUS.fullmatch(str(value)):
            raise
        return str(schedules.parse(str(value)))


_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+|\d+,\d+)(?:e[-+]?\d{1,3})?")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.'\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_LONGEST_NUMBER = 100


def whole(value: Any) -> int:
    text = _tidy(value)
    suffix = text[-1:] if text[-1:] in _MULTIPLES else ""
    text = text.removesuffix(suffix).rstrip()
    if AMBIGUOUS.fullmatch(text) and ("." in text or suffix):
        raise ValueError(f"a whole number with one meaning, such as {re.sub('[.,]', '', text)}")
    if (plain := _plain(text)) is not None:
        number = Decimal(plain) * _MULTIPLES[suffix]
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    raise ValueError("a whole number, such as 64, 100k or 1e6")


def real(value: Any) -> float:
    if isinstance(value, str):
        text = _tidy(value)
        if AMBIGUOUS.fullmatch(text) and "," in text:
            thousands, fraction = text.replace(",", ""), text.replace(",", ".")
            raise ValueError(f"a number with one meaning: {thousands} or {fraction}")
        value = text if AMBIGUOUS.fullmatch(text) else _plain(text)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool | np.bool_) and math.isfinite(float(value)):
            return float(value)
    raise ValueError("a finite number")


def _tidy(value: Any) -> str:
    text = str(value).strip().lower().translate(_TYPOGRAPHY)
    return re.sub(r"(?<=\d)_(?=\d)", "", text) if len(text) <= _LONGEST_NUMBER else ""


def _plain(text: str) -> str | None:
    """The number with no thousands separators and with a decimal point, or None."""
    if grouped := _GROUPED.fullmatch(text):
        return f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    return text.replace(",", ".") if _PLAIN.fullmatch(text) else None


_READERS: dict[Any, Callable[[Any], Any]] = {
    types.NoneType: lambda value: _word(value, {"none": None, "null": None}, "none"),
    bool: lambda value: _word(value, _TRUTH, "true or false"),
    int: whole,
    float: real,
    str: _text,
}

_QUOTES = " '\"\u201c\u201d\u2018\u2019"
_PADDED = re.compile(r"\d[,\s]0\d")
_LIKE_THOUSANDS = re.compile(r"[1-9][,\s]\d{3}([,\s]+[1-9][,\s]\d{3})*")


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
    if (of_numbers and unclear) or (kind is int and _LIKE_THOUSANDS.fullmatch(text)):
        raise ValueError("a list with one meaning, such as [1024] or [1, 512]")
    between = r"\s*,\s*|(?<=\d)\s+(?=[-+\d])" if of_numbers else ","
    parts = [part.strip(_QUOTES) for part in re.split(between, text.strip("[]()").strip())]
    if of_numbers and "" in parts[:-1]:
        raise ValueError("a list with nothing left out")
    return [part for part in parts if part]


_TOO_LARGE = RecursionError, MemoryError, OverflowError
_CONSTANTS: dict[str, Any] = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"inf": math.inf, "infinity": math.inf, "nan": math.nan}
_STRINGS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,_])\d{3}(\1\d{3})*")
_UNCLEAR = re.compile(r"[-+]?(0,(?!0$)\d+(e-?\d+)?|[1-9]\d{0,2}(,\d{3})+(\.\d+)?)")
_DOTTED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3}(,\d+)?){1,2}")
_UNCLEAR_ITEM = re.compile(
    r"(?<![\w.])(\d+,0\d|[1-9]\d{1,2}\.000(?![\de])|\d+(_\d{3})*_(\d\d?|\d{4,})(?![\d_]))"
)


class Patch(dict[str, Any]):
    """What a dotted key gives: entries to merge into a table, which keeps its other entries."""

    def over(self, table: Any) -> dict[str, Any]:
        merged = dict(table) if isinstance(table, Mapping) else {}
        for key, value in self.items():
            merged[key] = value.over(merged.get(key)) if isinstance(value, Patch) else value
        return merged


class Pair(tuple[int, int]):
    """Typed as `9,81`: two numbers, unless a real number is wanted."""


def literal(text: str) -> Any:
    """A value of no declared type, as an environment's argument is: JSON, Python, or else text."""
    typed = text.strip().translate(_TYPOGRAPHY)
    if _THOUSANDS.fullmatch(typed) and re.search("_|,0", typed):
        return int(typed.replace(",", ""))
    bracketed = typed[:1] + typed[-1:] in ("[]", "{}", "()")
    value: Any = text
    for spelling in (text.strip(), typed):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, *_TOO_LARGE):
            value = _parsed(spelling, bracketed)
            break
    else:
        if bracketed:
            raise ValueError("JSON or a Python literal; or text, inside quotes")
    bare = _STRINGS.sub("''", typed)
    is_numeric = not isinstance(value, str) or re.fullmatch(r"[-+\d,.]+", bare)
    is_dotted = _DOTTED.fullmatch(bare) and (bare.endswith(".000") or not isinstance(value, float))
    if is_dotted or _UNCLEAR.fullmatch(bare) or (is_numeric and _UNCLEAR_ITEM.search(bare)):
        raise ValueError(
            "written with one meaning: a number as 1000 or 0.5, several as (1, 0), text in quotes"
        )
    return Pair(value) if re.fullmatch(r"[-+]?\d+,\d+", bare) and type(value) is tuple else value


def _parsed(text: str, bracketed: bool) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        if "#" in _STRINGS.sub("", text):
            raise
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(_Words(bracketed).visit(ast.parse(text, mode="eval")))
    limits.require_shallow([value], "It")
    if value is ... or isinstance(value, complex):
        raise ValueError
    return value


class _Words(ast.NodeTransformer):
    """Read a bare word inside brackets as text, because a shell strips the quotes from JSON."""

    def __init__(self, bracketed: bool) -> None:
        self._bracketed = bracketed

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id.lower() in _CONSTANTS:
            return ast.Constant(_CONSTANTS[node.id.lower()])
        return ast.Constant(node.id) if self._bracketed and node.id != "set" else node
