"""`hotlap.load`."""

from typing import Any

import jax

from hotlap.compute import devices
from hotlap.compute.arrays import fill
from hotlap.config import code
from hotlap.config.resolver import split_settings
from hotlap.core.paths import PathLike
from hotlap.core.settings import declared
from hotlap.launch.entry import public
from hotlap.nets import sizing
from hotlap.policy.policy import Policy
from hotlap.runs import config as configs
from hotlap.runs.folder import RunFolder
from hotlap.runs.settings import RunSettings


@public
def load(
    run: PathLike,
    checkpoint: str | int | None = None,
    *,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "auto",
    seed: int | None = None,
) -> Policy:
    """The policy of a run: its "best" checkpoint if it has one, else its "last", or a step.

    This builds no environment and runs no code that the folder names, so the user's own `algo`
    or `network` has to be given again. `seed` is for sampled actions.
    """
    devices.find(device := declared(RunSettings)["device"].read(device))
    folder = RunFolder.existing(run)
    config, record = configs.read_run(folder.config)
    cls = code.recorded_class(algo, config)
    algorithm, settings = split_settings(cls, config.settings_for(cls))
    weights = folder.checkpoints.open(checkpoint).model()
    own = code.network_of(network, config.network)
    model = sizing.build(
        lambda rng: algorithm.build(record.spec, rng, own), settings.seed, sizing.ACTING_COPIES
    )
    # A run that was trained natively has to open where the native compiler is not to be had.
    compiler = "xla" if settings.compiler == "xla" else "auto"
    how: dict[str, Any] = settings.arithmetic | {"compiler": compiler}
    placement = devices.choose(device, "auto", model, **how)
    model = jax.device_put(fill(model, weights), placement.device)
    return Policy(
        algorithm, record.spec, model, metrics=settings.metrics, seed=seed, env_args=config.env_args
    )
