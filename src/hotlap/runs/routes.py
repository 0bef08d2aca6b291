"""The routes that `--imitate search` found, saved so that a resumed run can start along them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from hotlap.core.errors import UsageError
from hotlap.runs import files

_FILE = "routes.json"
WITHOUT = "With --imitate none, the run goes on with episodes that begin at the true start."

_Number = Annotated[float, msgspec.Meta(gt=-(2**31), lt=2**31)]


class Route(msgspec.Struct):
    """The `seed` of a reset, and the actions after it, encoded as a policy's outputs."""

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    actions: Annotated[list[list[_Number]], msgspec.Meta(min_length=1)]


def write(folder: Path, routes: Sequence[Route]) -> None:
    files.save(folder / _FILE, msgspec.json.encode(routes) + b"\n")


def read(folder: Path) -> list[Route]:
    try:
        kind = Annotated[list[Route], msgspec.Meta(min_length=1)]
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=kind)
    except (OSError, msgspec.MsgspecError) as error:
        raise UsageError(f"Cannot read {folder / _FILE}: {error}. {WITHOUT}") from None
