"""Numbers as people write them. One that could mean two things is refused.

Each reader raises a ValueError that completes the sentence "It must be ...".
"""

import math
import re
from decimal import Decimal
from typing import Any

import numpy as np

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_PLAIN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:e[-+]?\d+)?")
_LONGEST = 100

EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""Thousands in one country, and a fraction in another."""


def whole(value: Any) -> int:
    text = _tidy(value)
    suffix = text[-1:] if text[-1:] in _MULTIPLES else ""
    text = text.removesuffix(suffix).rstrip()
    if EITHER_WAY.fullmatch(text) and ("." in text or suffix):
        raise ValueError(f"a whole number with one meaning, such as {re.sub('[.,]', '', text)}")
    if (plain := _plain(text)) is not None:
        number = Decimal(plain) * _MULTIPLES[suffix]
        if abs(number) < 2**63 and number == int(number):
            return int(number)
    raise ValueError("a whole number, such as 64, 100k or 1e6")


def real(value: Any) -> float:
    if isinstance(value, str):
        text = _tidy(value)
        if EITHER_WAY.fullmatch(text) and "," in text:
            thousands, fraction = text.replace(",", ""), text.replace(",", ".")
            raise ValueError(f"a number with one meaning: {thousands} or {fraction}")
        value = text if _PLAIN.fullmatch(text) else _plain(text)
    try:
        if not isinstance(value, bool | np.bool_) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a finite number")


def _tidy(value: Any) -> str:
    text = str(value).strip().lower().replace("\u2212", "-")
    return re.sub(r"(?<=\d)_(?=\d)", "", text) if len(text) <= _LONGEST else ""


def _plain(text: str) -> str | None:
    """As Python writes it: in no groups, and with a point."""
    if grouped := _GROUPED.fullmatch(text):
        return f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return text if _PLAIN.fullmatch(text) else None
