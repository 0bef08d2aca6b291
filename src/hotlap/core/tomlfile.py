"""Reading a TOML file that a user or a run folder gave."""

import re
import tomllib
from pathlib import Path
from typing import Any

from hotlap.core import limits
from hotlap.core.errors import UsageError

# The parser takes time by the square of a dotted key's length, so it must not see a long one.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{limits.NESTING + 1}}}", re.MULTILINE)


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse(file.read(limits.TOML_BYTES + 1), path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def parse(contents: bytes, path: Path) -> dict[str, Any]:
    if len(contents) > limits.TOML_BYTES:
        raise UsageError(f"{path} is over the limit of {limits.TOML_BYTES // 2**20} MB.")
    try:
        text = contents.decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise RecursionError
        data = tomllib.loads(text)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise limits.too_deep(path) from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    limits.require_shallow(data, path)
    return data
