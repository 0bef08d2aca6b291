"""A saved `hotlap.Agent`: one safetensors file, with the rest as JSON in its header."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.numpy

from hotlap.compute.arrays import Arrays
from hotlap.core.errors import RunError, UsageError
from hotlap.core.paths import PathLike
from hotlap.runs import files, stored, tensors, upgrade
from hotlap.runs.config import Config
from hotlap.spaces import masks
from hotlap.spaces.spec import Spec

_KEY = "hotlap.Agent"


def write(path: PathLike, state: dict[str, Any]) -> None:
    """Replace an earlier save atomically. Any other existing file is refused."""
    file = _file(path)
    if file.exists() and file.stat().st_size:
        try:
            _header(file)
        except UsageError:
            raise UsageError(f"{file} exists, and is not a saved agent. Choose another.") from None
    arrays: Arrays = {}
    header = {"format": files.FORMAT, "state": stored.extract_arrays(state, arrays)}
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
    header = _known_header(file)
    tensors.check(file, None)
    state = stored.insert_arrays(header["state"], tensors.read(file))
    return upgrade.of_agent(state, header["format"])


def config_of(state: dict[str, Any]) -> Config:
    """The agent's algorithm and settings as a run's config, with no environment."""
    names = msgspec.convert({k: state[k] for k in ("algo", "network")}, dict[str, str | None])
    settings = dict(state["settings"])
    return Config(algo=names["algo"], network=names["network"], settings=settings, is_of_a_run=True)


def read_config(file: Path) -> Config:
    with tensors.reporting_damage(file):
        return config_of(_known_header(file)["state"])


def read_policy(file: Path) -> tuple[Spec, Arrays]:
    """The spaces and the weights. The replay buffer stays on the disk."""
    header = _known_header(file)
    with tensors.reporting_damage(file):
        state = header["state"]
        mask = masks.of_agent(msgspec.convert(state["mask_key"], str | None), state["uses_masks"])
        spec = dataclasses.replace(Spec.from_dict(state["spec"]), mask=mask)
        weights = stored.insert_arrays(state["model"], tensors.read(file, "/model/"))
        return spec, upgrade.of_arrays(weights, header["format"])


def _known_header(file: Path) -> dict[str, Any]:
    header = _header(file)
    files.require_format(header.get("format"), file)
    return header


def _file(path: PathLike) -> Path:
    place = Path(path).expanduser()
    return place / "agent.safetensors" if place.is_dir() else place


def _header(file: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return dict(json.loads((opened.metadata() or {})[_KEY]))
    except (OSError, *stored.MALFORMED, safetensors.SafetensorError) as error:
        raise UsageError(
            f"{file} is not a whole saved agent ({error}). To open a run, give its folder, "
            "as in hotlap.load(folder)."
        ) from None
