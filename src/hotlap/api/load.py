"""`hotlap.load`."""

from typing import Any

import jax

from hotlap.compute import devices
from hotlap.compute.arrays import fill
from hotlap.config import code
from hotlap.config.resolver import split_settings
from hotlap.core import paths
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.core.settings import declared
from hotlap.launch.entry import public
from hotlap.nets import sizing
from hotlap.policy.policy import Policy
from hotlap.runs import agent_file
from hotlap.runs import config as configs
from hotlap.runs.folder import RunFolder
from hotlap.runs.settings import RunSettings
from hotlap.spaces.spec import Spec


@public
def load(
    run: PathLike,
    checkpoint: str | int | None = None,
    *,
    role: str | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "auto",
    seed: int | None = None,
) -> Policy:
    """The policy of a run: its "best" checkpoint if it has one, else its "last", or a step.

    `run` may also be the file of a saved `Agent`. `role` is for a game that has several.
    This builds no environment and runs no code that the folder names, so the user's own `algo`
    or `network` has to be given again. `seed` is for sampled actions.
    """
    devices.find(device := declared(RunSettings)["device"].read(device))
    if (path := paths.anchored(run)).is_file():
        config, (spec, weights) = agent_file.read_config(path), agent_file.read_policy(path)
        if checkpoint is not None:
            raise UsageError("An Agent's file has one set of weights. Leave out checkpoint.")
    else:
        folder = RunFolder.existing(run, role)
        config, record = configs.read_run(folder.config)
        spec, weights = record.spec, folder.checkpoints.open(checkpoint).model()
    require_role(spec, role, str(run))
    cls = code.recorded_class(algo, config)
    algorithm, settings = split_settings(cls, config.settings_for(cls))
    own = code.network_of(network, config.network)
    model = sizing.build(
        lambda rng: algorithm.build(spec, rng, own), settings.seed, sizing.ACTING_COPIES
    )
    # A run trained with compiler=native must still load where that compiler is unavailable.
    compiler = "xla" if settings.compiler == "xla" else "auto"
    how: dict[str, Any] = settings.arithmetic | {"compiler": compiler}
    placement = devices.choose(device, "auto", model, **how)
    model = jax.device_put(fill(model, weights), placement.device)
    return Policy(
        algorithm,
        spec,
        model,
        metrics=settings.metrics,
        seed=seed,
        env_args=config.env_args,
        wrappers=config.wrappers,
    )


def require_role(spec: Spec, role: str | None, name: str) -> None:
    if role and (own := spec.reading.role) != str(role).strip().lower():
        what = f"is the role {own}, not {role}" if own else f"has one policy, and no role {role}"
        raise UsageError(f"{name} {what}.")
