"""`hotlap.tune`."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna

from hotlap.config.code import AlgoLike, NetworkLike
from hotlap.config.plan import Plan, Request, plan_to_train
from hotlap.config.warm_start import TeacherLike
from hotlap.core import limits, paths, terminal
from hotlap.core.errors import Interrupted, UsageError
from hotlap.core.paths import PathLike
from hotlap.core.settings import Declared, counted, declared, tagged
from hotlap.envs.source import EnvLike
from hotlap.envs.wrappers import WrapperLike
from hotlap.launch.entry import public
from hotlap.launch.scheduler import Scheduler
from hotlap.launch.session import LaunchOptions
from hotlap.runs import files
from hotlap.runs.folder import RunFolder
from hotlap.runs.settings import RunSettings
from hotlap.tuning import ranges, report, study
from hotlap.tuning.search import MOST_SEEDS, Search

_USUAL_TRIALS, _IN_ONE_LOOP = 50, 8


@public
def tune(
    env: EnvLike | None = None,
    algo: AlgoLike | None = None,
    *,
    search: Mapping[str, Any] | None = None,
    trials: int | str | None = None,
    max_seconds: float | str | None = None,
    seeds: int | str = 5,
    jobs: int | str | None = None,
    address: str | None = None,
    out: PathLike | None = None,
    runner: str | None = None,
    steps: int | float | str | None = None,
    seed: int | str | None = None,
    envs: int | str | None = None,
    workers: int | str | None = None,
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
    trust: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> report.Tuning:
    """Search for better settings, check the best on fresh seeds, and write them for `config=`.

    `search` gives settings a range such as "log(1e-4, 1e-2)", "uniform(0, 1)" or "choice(4, 8)", or
    a list of choices. Without it, the algorithm's own ranges are searched. There are 50 `trials`,
    or as many as fit in `max_seconds`. The best is compared with the defaults on `seeds` fresh
    seeds. If `out` holds this search already, the search continues. The other arguments are those
    of `train`.
    """
    started = time.monotonic()
    plan = plan_to_train(Request.of(locals() | {"max_seconds": None}))
    seconds = declared(RunSettings)["max_seconds"].read(max_seconds) or math.inf
    most = _USUAL_TRIALS if seconds == math.inf else limits.COUNT
    most = most if trials is None else counted("trials", trials, limits.COUNT)
    seeds = Declared("seeds", int, None, minimum=2, maximum=MOST_SEEDS).read(seeds)
    if plan.source.maker is None:
        raise UsageError(
            "A dataset alone cannot show which settings are best. Name an environment."
        )
    if not (plan.run.eval_episodes and plan.run.steps):
        raise UsageError("A trial has to train and be scored: steps and eval_episodes cannot be 0.")
    if not isinstance(search, Mapping | None):
        raise UsageError("search has a range for each setting, as in {'gamma': 'uniform(0.9,1)'}.")
    launch = LaunchOptions(address, quiet=True, callbacks=[])
    scheduler = Scheduler(plan, max(most, seeds), launch, jobs, _IN_ONE_LOOP, reuses=True)
    if not scheduler.fitted.run.eval_episodes:
        raise UsageError(f"A trial has to be scored, and {plan.source.label} cannot play episodes.")
    space = ranges.for_plan(scheduler.fitted, search)
    with _opened(out, plan) as folder, _optuna_quiet():
        try:
            found = study.Study(folder.path, space, _terms(plan, space), plan.run.seed)
            with scheduler:
                if not quiet:
                    terminal.say(
                        f"Tuning {', '.join(space)} of {type(plan.algo).__name__} on "
                        f"{plan.source.label}: trials of {plan.run.steps:,} steps, "
                        f"{scheduler.jobs} at a time, in {paths.relative(folder.path)}"
                    )
                rounds = Search(found, scheduler, folder, seeds, quiet)
                rounds.try_settings(most, started + seconds)
                checked = rounds.check()
        except KeyboardInterrupt as stop:
            raise Interrupted(getattr(stop, "signal", 2), folder.path) from None
        return report.conclude(folder.path, plan, found, *checked)


@contextlib.contextmanager
def _opened(out: PathLike | None, plan: Plan) -> Iterator[RunFolder]:
    if out is not None and ((folder := RunFolder(out)).path / files.STUDY).is_file():
        with folder.locked():
            yield folder
    else:
        with RunFolder.new(out, f"{plan.title}-tune") as folder:
            yield folder


@contextlib.contextmanager
def _optuna_quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    experimental = optuna.exceptions.ExperimentalWarning
    try:
        with warnings.catch_warnings(action="ignore", category=experimental):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _terms(plan: Plan, space: Mapping[str, ranges.Range]) -> dict[str, str]:
    """Everything that a trial's score depends on, which must not change when a search continues."""
    idle = tagged("upkeep", RunSettings) - tagged("score", RunSettings) - {"seed", "max_seconds"}
    terms = {k: v for k, v in plan.as_config().flat().items() if k not in idle | {"workers"}}
    terms |= {f"the range of {k}": list(x.choices) or x.distribution for k, x in space.items()}
    terms["init_from"] = plan.origin and plan.origin.recorded_as
    terms["imitate"] = plan.teacher and plan.teacher.name
    return {name: str(value) for name, value in terms.items()}
