"""`hotlap.train`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotlap.config.code import AlgoLike, NetworkLike
from hotlap.config.plan import Request, plan_to_train
from hotlap.config.warm_start import TeacherLike
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.envs import resolving
from hotlap.envs.source import EnvLike
from hotlap.envs.wrappers import WrapperLike
from hotlap.launch import league, series, session
from hotlap.launch.entry import public
from hotlap.monitor import events
from hotlap.monitor.events import Callback
from hotlap.runs.folder import RunFolder


@public
def train(
    env: EnvLike | Sequence[EnvLike] | None = None,
    algo: AlgoLike | None = None,
    *,
    runner: str | None = None,
    steps: int | float | str | None = None,
    seed: int | str | None = None,
    seeds: int | str | None = None,
    jobs: int | str | None = None,
    envs: int | str | None = None,
    workers: int | str | None = None,
    address: str | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    eval_env_args: Mapping[str, Any] | None = None,
    wrapper: WrapperLike | None = None,
    wrapper_args: Mapping[str, Any] | None = None,
    metrics: str | Sequence[str] | None = None,
    backend: str | None = None,
    network: NetworkLike | None = None,
    init_from: PathLike | None = None,
    imitate: TeacherLike | None = None,
    dataset: PathLike | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    trust: bool = False,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    **settings: Any,
) -> session.Run:
    """Train a policy, and keep it in a new run folder.

    `env` is a Gymnasium id, a class, a factory or a vector environment. `algo` as a name takes the
    environment's preset; as an object it is used as given. Any setting of the algorithm or the run
    can be a keyword or an entry of `set`. The preset overrides the defaults, the `config` file
    overrides the preset, and the arguments override all. `address` is a Ray cluster to train on.
    `trust` lets the `config` of someone else's run import the environment that it names.

    `wrapper` is a class or a function that takes an environment, "MODULE_OR_FILE:NAME", or a list
    of those from the innermost out. Each of `wrapper_args` goes to the one with such a parameter.

    `imitate` is a function of the observation, "FILE.py:function", "minari:ID", an .npz file, or
    "search": the run first clones that, and with `steps=0` does no more.

    `dataset` is an .npz file or "minari:ID". IQL learns from that alone, and `steps` counts its
    gradient steps. `env` is then only for evaluation, and may be left out.

    A list of environments is a curriculum: a run for each, from the weights of the one before.
    `seeds` makes that many runs, `jobs` at a time. `callback` is called with each `Event`.

    Raises `UsageError` for invalid input, before any folder is made.
    """
    if jobs is not None and seeds is None:
        raise UsageError("--jobs is how many of --seeds run at once. For one run, see --workers.")
    if address and seeds is None and "runner" not in (set or {}):
        runner = runner or "ray"
    request = Request.of(locals())
    launch = session.LaunchOptions(address, quiet, events.as_list(callback))
    if isinstance(env, Sequence) and not isinstance(env, str):
        if not env:
            raise UsageError("The list of environments is empty. Name at least one.")
        if seeds is not None:
            raise UsageError("A curriculum has one seed. Run it once for each, with --seed.")
        return series.of_stages(list(map(resolving.resolve, env)), request, launch, out)
    plan = plan_to_train(request)
    if out is not None:
        RunFolder(out).require_free()
    if seeds is not None:
        return series.of_seeds(plan, launch, out, seeds, jobs)
    return session.finish(league.begin(plan, launch, out))
