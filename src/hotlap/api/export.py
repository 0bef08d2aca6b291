"""`hotlap.export`."""

import importlib
from pathlib import Path

from hotlap.api.agent import Agent
from hotlap.api.load import load, require_role
from hotlap.config import code
from hotlap.core import extras, paths, terminal
from hotlap.core.errors import RunError, UsageError, choose, described
from hotlap.core.paths import PathLike
from hotlap.core.settings import counted
from hotlap.exporting.c_header import header_of
from hotlap.exporting.numpy_file import module_of
from hotlap.exporting.tracing import Trace, trace
from hotlap.launch.entry import public
from hotlap.policy.policy import Policy
from hotlap.runs import files
from hotlap.runs.folder import RunFolder

_SUFFIXES = {"onnx": ".onnx", "c": ".h", "numpy": ".py"}
_SIGNATURE = b"A policy exported by Hotlap."


@public
def export(
    run: PathLike | Policy | Agent,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    role: str | None = None,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "cpu",
    probabilities: bool = False,
    value: bool = False,
    max_entities: int | str | None = None,
) -> Path:
    """Write a policy as a file that acts as `policy.act` does. By default it goes in the run.

    `run` may also be the file of an `Agent`, and then the default is beside that file. `role`
    chooses one of a game's roles. `format` is "onnx", "c" or "numpy", and by default follows the
    suffix of `out`. `probabilities` and `value` add outputs of those names. Each list of entities
    has `max_entities` rows.
    """
    path = None if out is None else paths.anchored(out)
    format = _format(format, path)
    if format == "onnx":
        extras.require("onnx", "Exporting to ONNX", "jax2onnx")
    if isinstance(run, Policy | Agent):
        if checkpoint is not None or algo is not None or network is not None:
            raise UsageError("checkpoint, algo and network are for opening a run folder.")
        policy, usual = run.policy if isinstance(run, Agent) else run, paths.base() / "policy"
        require_role(policy.spec, role, "The policy")
    else:
        policy = load(run, checkpoint, role=role, algo=algo, network=network, device=device)
        if (file := paths.anchored(run)).is_file():
            usual = file.with_suffix("") if file.suffix == ".safetensors" else file
        else:
            usual = RunFolder.existing(run, role).path / "policy"
    path, spec = path or Path(f"{usual}{_SUFFIXES[format]}"), policy.spec
    if max_entities is not None:
        if not spec.observations.lists:
            raise UsageError("max_entities has no effect without a Sequence. Leave it out.")
        room = counted("max_entities", max_entities)
        spec = spec.with_room(dict.fromkeys(spec.observations.lists, room))
    asked = ["probabilities"] * bool(probabilities) + ["value"] * bool(value)
    if format == "onnx":
        terminal.say("Converting the policy to ONNX, which takes some seconds.")
        contents = _onnx(trace(policy, spec, asked))
    elif format == "c":
        contents = header_of(trace(policy, spec, asked), path.stem).encode()
    else:
        contents = module_of(policy, spec, asked).encode()
    try:
        is_source = format != "onnx" and path.is_file() and path.stat().st_size
        if is_source and _SIGNATURE not in path.read_bytes().partition(b"\n")[0]:
            raise UsageError(f"{path} exists, and is not an exported policy. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            partial.write_bytes(contents)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    frames = spec.reading.frame_stack
    if outside := [*policy.wrappers.labels, *[f"a stack of {frames}, oldest first"] * (frames > 1)]:
        terminal.say(f"The policy was trained with, and the file lacks: {'; '.join(outside)}.")
    return path


def _format(asked: str | None, path: Path | None) -> str:
    allowed = list(_SUFFIXES) if asked is None else [choose(str(asked), _SUFFIXES, "format")]
    for name in allowed:
        if path is None or path.suffix.lower() == _SUFFIXES[name]:
            return name
    endings = " or ".join(f"{_SUFFIXES[name]} for the format {name}" for name in allowed)
    raise UsageError(f"The file {path} has to end in {endings}.")


def _onnx(traced: Trace) -> bytes:
    try:
        importlib.import_module("flax.nnx")  # If this fails, jax2onnx's error is obscure.
        from hotlap.exporting.onnx_graph import graph_of  # Slow to import, and optional.
    except ImportError as error:
        raise UsageError(
            f"jax2onnx and Flax do not work with this JAX: {error}. "
            'For versions that fit, run: pip install --upgrade ".[onnx]"'
        ) from None
    try:
        return graph_of(traced).SerializeToString()
    except Exception as error:
        raise RunError(f"jax2onnx could not convert this policy: {described(error)}") from error
