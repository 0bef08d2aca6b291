"""A saved `hotlap.Agent`: one safetensors file, with the rest as JSON in its header."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from hotlap.compute.arrays import Arrays
from hotlap.core.errors import RunError, UsageError
from hotlap.core.paths import PathLike
from hotlap.runs import files, stored, tensors, upgrade

_KEY = "hotlap.Agent"


def write(path: PathLike, state: dict[str, Any]) -> None:
    """Replace an earlier save, all at once. Any other file is left alone."""
    file = _file(path)
    if file.exists() and file.stat().st_size:
        try:
            _header(file)
        except UsageError:
            raise UsageError(f"{file} exists, and is not a saved agent. Choose another.") from None
    arrays: Arrays = {}
    header = {"format": files.FORMAT, "state": stored.take_out(state, arrays)}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(file) as partial:
            partial.touch()
            usual = partial.stat().st_mode
            safetensors.numpy.save_file(arrays, partial, {_KEY: json.dumps(header)})
            partial.chmod(usual)  # save_file makes a file that only its owner can read.
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Cannot write {file}: {error}. An earlier save is unharmed.") from None


def read(path: PathLike) -> dict[str, Any]:
    file = _file(path)
    header = _header(file)
    files.require_format(header.get("format"), file)
    tensors.check(file, None)
    state = stored.put_back(header["state"], tensors.read(file))
    return upgrade.of_agent(state, header["format"])


def _file(path: PathLike) -> Path:
    place = Path(path).expanduser()
    return place / "agent.safetensors" if place.is_dir() else place


def _header(file: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return dict(json.loads((opened.metadata() or {})[_KEY]))
    except (OSError, *stored.MISFITS, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{file} is not a whole saved agent ({error}). A run folder opens with hotlap.load."
        ) from None
