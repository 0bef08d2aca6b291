"""`hotlap.export`."""

import importlib
from pathlib import Path

from hotlap.api.load import load
from hotlap.config import code
from hotlap.core import extras, paths
from hotlap.core.errors import RunError, UsageError
from hotlap.core.paths import PathLike
from hotlap.core.settings import counted
from hotlap.launch.entry import public
from hotlap.policy.policy import Policy
from hotlap.runs import files
from hotlap.runs.folder import RunFolder


@public
def export(
    run: PathLike | Policy,
    out: PathLike | None = None,
    *,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "cpu",
    probabilities: bool = False,
    value: bool = False,
    max_entities: int | str | None = None,
) -> Path:
    """Write a policy as an ONNX file that acts as `policy.act` does: by default in the run.

    `probabilities` and `value` add outputs of those names. Each list has `max_entities` rows.
    """
    extras.require("onnx", "Exporting", "jax2onnx")
    if isinstance(run, Policy):
        if checkpoint is not None or algo is not None or network is not None:
            raise UsageError("checkpoint, algo and network are for opening a run folder.")
        policy, home = run, paths.home()
    else:
        policy = load(run, checkpoint, algo=algo, network=network, device=device)
        home = RunFolder.existing(run).path
    path = home / "policy.onnx" if out is None else paths.anchored(out)
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"The file {path} has to end in .onnx.")
    spec = policy.spec
    if max_entities is not None:
        if not spec.observations.lists:
            raise UsageError("max_entities has no effect without a Sequence. Leave it out.")
        room = counted("max_entities", max_entities)
        spec = spec.with_room(dict.fromkeys(spec.observations.lists, room))
    try:
        importlib.import_module("flax.nnx")  # Without it, jax2onnx would fail in a riddle.
        from hotlap.exporting.onnx_graph import graph_of  # It is slow to import, and an extra.
    except ImportError as error:
        raise UsageError(
            f"jax2onnx and Flax do not work with this JAX: {error}. "
            'For versions that fit, run: pip install --upgrade ".[onnx]"'
        ) from None
    try:
        contents = graph_of(policy, spec, probabilities, value).SerializeToString()
    except UsageError:
        raise
    except Exception as error:
        raise RunError(
            f"jax2onnx could not convert this policy: {type(error).__name__}: {error}"
        ) from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            partial.write_bytes(contents)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return path
