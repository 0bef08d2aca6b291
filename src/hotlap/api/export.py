"""`hotlap.export`."""

from pathlib import Path

from hotlap.api import code
from hotlap.api.entry import public
from hotlap.api.load import load
from hotlap.core import extras, paths
from hotlap.core.errors import RunError, UsageError
from hotlap.core.paths import PathLike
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
) -> Path:
    """Write a policy as an ONNX file that acts as `policy.act` does: by default in the run."""
    extras.require("onnx", "Exporting", "jax2onnx")
    if isinstance(run, Policy):
        if checkpoint is not None or algo is not None or network is not None:
            raise UsageError("checkpoint, algo and network are for opening a run folder.")
        policy, home = run, paths.home()
    else:
        policy, home = (
            load(run, checkpoint, algo=algo, network=network, device=device),
            RunFolder.existing(run).path,
        )
    path = home / "policy.onnx" if out is None else paths.anchored(out)
    if path.suffix.lower() != ".onnx":
        raise UsageError(f"The file {path} has to end in .onnx.")
    from hotlap.policy.onnx_graph import graph_of  # It is slow to import, and an extra.

    try:
        contents = graph_of(policy).SerializeToString()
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
