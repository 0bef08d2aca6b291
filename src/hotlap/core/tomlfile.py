"""Reading a TOML file that a user or a run folder gave."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from hotlap.core import limits, paths, values
from hotlap.core.errors import UsageError

# The parser's time is quadratic in a dotted key's length, so long keys are refused beforehand.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{limits.NESTING + 1}}}", re.MULTILINE)


class Dotted(float):
    """A float written like 100.000. It keeps that text, so that it is refused as a count."""

    def __repr__(self) -> str:
        return f"{self:.3f}"


def _float(text: str) -> float:
    return Dotted(text) if values.AMBIGUOUS.fullmatch(text) else float(text)


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse(file.read(limits.TOML_BYTES + 1), path)
    except OSError as error:
        raise UsageError(
            f"Cannot read {paths.relative(path)}: {error.strerror}. Check the path."
        ) from None


def parse(contents: bytes, path: Path) -> dict[str, Any]:
    if len(contents) > limits.TOML_BYTES:
        raise UsageError(f"{path} is over the limit of {limits.TOML_BYTES // 2**20} MB.")
    try:
        text = contents.decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise RecursionError
        data = tomllib.loads(text, parse_float=_float)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise limits.too_deep(path) from None
    except ValueError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.{_typography_hint(text, error)}"
        ) from None
    limits.require_shallow(data, path)
    return data


def _typography_hint(text: str, error: ValueError) -> str:
    """A hint if the error is at a typographic space, quote or dash, which is hard to see."""
    if place := re.search(r"line (\d+), column (\d+)\)$", str(error)):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            name = unicodedata.name(character, ascii(character)).lower()
            return f" There is a {name} there: type a plain character in its place."
    return ""
