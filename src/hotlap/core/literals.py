"""Values of no declared type, as an environment's arguments are: JSON, Python, or else text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from hotlap.core import limits

_WORDS = {"true": True, "false": False, "null": None, "inf": math.inf, "infinity": math.inf}
_WORDS["nan"] = math.nan
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u2212\u00a0", "\"\"''- ")
_STRINGS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,_])\d{3}(\1\d{3})*")
_UNCLEAR = re.compile(r"[-+]?(0,(?!0$)\d+(e-?\d+)?|[1-9]\d{0,2}(,\d{3})+(\.\d+)?)")
_DOTTED = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3}(,\d+)?){1,2}")
_UNCLEAR_ITEM = re.compile(
    r"(?<![\w.])(\d+,0\d|[1-9]\d{1,2}\.000(?![\de])|\d+(_\d{3})*_(\d\d?|\d{4,})(?![\d_]))"
)
_BRACKETS = {"[]", "{}", "()"}


class Patch(dict[str, Any]):
    """Entries that change a table, and leave its others as they are: a dotted key's value."""

    def over(self, table: Any) -> dict[str, Any]:
        merged = dict(table) if isinstance(table, Mapping) else {}
        for key, value in self.items():
            merged[key] = value.over(merged.get(key)) if isinstance(value, Patch) else value
        return merged


class Pair(tuple[int, int]):
    """Typed as `9,81`: two numbers, unless a real number is wanted."""


def literal(text: str) -> Any:
    """Raises a ValueError that completes the sentence "It must be ..."."""
    typed = text.strip().translate(_TYPOGRAPHY)
    if _THOUSANDS.fullmatch(typed) and re.search("_|,0", typed):
        return int(typed.replace(",", ""))
    bracketed = typed[:1] + typed[-1:] in _BRACKETS
    try:
        value = _parsed(text.strip(), bracketed)
    except ValueError:
        try:
            value = _parsed(typed, bracketed)
        except ValueError:
            if bracketed:
                raise ValueError("JSON or a Python literal; or text, inside quotes") from None
            value = text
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
        with warnings.catch_warnings(action="ignore"):
            try:
                value = json.loads(text)
            except ValueError:
                if "#" in _STRINGS.sub("", text):
                    raise
                value = ast.literal_eval(_Words(bracketed).visit(ast.parse(text, mode="eval")))
    except (SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        raise ValueError from None
    limits.require_shallow([value], "It")
    if value is ... or isinstance(value, complex):
        raise ValueError
    return value


class _Words(ast.NodeTransformer):
    """Inside brackets a bare word is text, because a shell takes the quotes out of JSON."""

    def __init__(self, bracketed: bool) -> None:
        self._bracketed = bracketed

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id.lower() in _WORDS:
            return ast.Constant(_WORDS[node.id.lower()])
        return ast.Constant(node.id) if self._bracketed and node.id != "set" else node
