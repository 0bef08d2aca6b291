"""`hotlap.resume`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hotlap.config import code
from hotlap.config.plan import Request
from hotlap.config.warm_start import TeacherLike
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike, anchored
from hotlap.envs.source import EnvLike
from hotlap.envs.wrappers import WrapperLike
from hotlap.launch import league, series, session
from hotlap.launch.entry import public
from hotlap.monitor import events
from hotlap.monitor.events import Callback
from hotlap.runs.series import Series


@public
def resume(
    run: PathLike,
    *,
    steps: int | float | str | None = None,
    set: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    address: str | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    eval_env_args: Mapping[str, Any] | None = None,
    wrapper: WrapperLike | None = None,
    wrapper_args: Mapping[str, Any] | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    imitate: TeacherLike | None = None,
    dataset: PathLike | None = None,
    jobs: int | str | None = None,
    trust: bool = False,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    **settings: Any,
) -> session.Run:
    """Continue a run from its last checkpoint, to its own length or to `steps` in total.

    Changed settings apply from here on, and are recorded with their step. With `out`, a copy of the
    run continues and the original is left unchanged. `env`, `algo`, `network` and `wrapper` name
    the user's own code again. So does `imitate`, for a run or a seed that was stopped before it had
    cloned. `dataset` gives the new path of the run's dataset, if that has moved. `trust` lets a run
    that you did not train import the environment that it names.
    """
    request, several = Request.of(locals()), Series.at(anchored(run))
    several = None if several and several.roles else several
    launch = session.LaunchOptions(address, quiet, events.as_list(callback))
    if jobs is not None and (several is None or several.in_turn):
        raise UsageError(f"--jobs is for a folder of several seeds, which {run} is not.")
    if not (several and several.begun):
        return session.finish(league.go_on(request, launch, run, out))
    if out is not None or (env is not None and several.in_turn):
        raise UsageError(f"{run} holds several runs. For that flag, name one of them.")
    return series.go_on(several, request, launch, jobs)
