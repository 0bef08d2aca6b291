"""`--dataset`: which dataset a run learns from, and which settings conflict with it."""

from typing import TYPE_CHECKING

from hotlap.algos.iql import IQL
from hotlap.config.code import ALGORITHMS
from hotlap.config.warm_start import is_outside_minari, log_named
from hotlap.core import paths
from hotlap.core.errors import UsageError
from hotlap.datasets.logged import MINARI
from hotlap.envs.source import Source
from hotlap.runs.config import Config

if TYPE_CHECKING:
    from hotlap.config.plan import Plan

_OF_AN_ENVIRONMENT = {"workers", "backend", "metrics"}


def chosen(given: paths.PathLike | None, recorded: str | None) -> str | None:
    """The dataset's name as a run records it, or None for no dataset."""
    if (asked := recorded if given is None else given) is None or str(asked).lower() == "none":
        return None
    if (name := log_named(asked)) is None:
        raise UsageError(f"Cannot learn from the dataset {asked!r}. Give FILE.npz or minari:ID.")
    again = "name it again with --dataset (dataset= in Python)."
    if given is None and is_outside_minari(name):
        raise UsageError(f"A file alone cannot have code run, and {name} may. To go on, {again}")
    if not (name.startswith(MINARI) or paths.anchored(name).is_file()):
        raise UsageError(f"There is no file {name}." + f" If it has moved, {again}" * (not given))
    return name


def stand_in_source(name: str) -> Source:
    return Source(name if name.startswith(MINARI) else paths.anchored(name).stem, None)


def require_fit(plan: "Plan", origin: Config | None) -> None:
    """Refuse what does not go with IQL or a dataset. `origin` is the resumed or initial run."""
    algo = plan.algo
    if origin and origin.algo in ALGORITHMS and (origin.algo == IQL.name) != isinstance(algo, IQL):
        raise UsageError(
            f"{type(algo).__name__} cannot start from the weights of {origin.algo.upper()}. "
            "Only IQL goes on from IQL, with a dataset or online."
        )
    if not plan.dataset:
        if isinstance(algo, IQL) and not origin:
            raise UsageError(
                "IQL needs --dataset. Or give --init-from a run that had one, to go on online."
            )
        return
    if not isinstance(algo, IQL):
        raise UsageError(
            f"{type(algo).__name__} has to try its own actions, so it cannot learn from a dataset "
            "alone. Use --algo iql; or --imitate, to clone the dataset and go on online."
        )
    if plan.teacher:
        raise UsageError("--imitate and --dataset do not go together. Keep one.")
    if plan.run.runner != "sync":
        raise UsageError(
            f"With --dataset, the {plan.run.runner} runner has nothing to collect. Leave it out."
        )
    for name in sorted(plan.given & algo.changed() & algo.only_online):
        raise UsageError(f"{name} has no effect with --dataset. Leave it out.")
    if plan.source.maker is None:
        asked = {"eval_episodes": plan.run.eval_episodes, "env_args": plan.source.args}
        asked |= dict.fromkeys(plan.given & plan.run.changed() & _OF_AN_ENVIRONMENT, True)
        for name in (name for name in sorted(asked) if asked[name]):
            raise UsageError(f"{name} needs an environment. Name one, or leave it out.")
