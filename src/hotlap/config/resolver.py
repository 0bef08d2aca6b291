"""The settings of a run, as a pure function of ordered layers and of what is known about it."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.imitation import for_imitation
from hotlap.config import gpu, sb3_names
from hotlap.core import schedules
from hotlap.core.errors import UsageError, suggest
from hotlap.core.settings import declared, tagged
from hotlap.nets.architecture import has_images
from hotlap.runners.kinds import Kind, kind_of
from hotlap.runs.settings import HELD_OUT, RunSettings
from hotlap.spaces.spec import Spec

_ENVS_OF_THE_ACTORS = 16


class SetBy(enum.IntEnum):
    """Where a value comes from. Later members take precedence, and are checked more strictly."""

    DEFAULT = enum.auto()
    SPACES = enum.auto()
    """Worked out from the spaces, the runner or the machine."""
    PRESET = enum.auto()
    GPU = enum.auto()
    """A preset's table for a GPU, or the sizes that suit environments in JAX on one."""
    INIT_FROM = enum.auto()
    RUN = enum.auto()
    """A run recorded it from a preset. It applies, but is not refused for having no effect."""
    RESUMED = enum.auto()
    """Chosen for the run that is being resumed. It is kept, and is not refused again."""
    FILE = enum.auto()
    FLAGS = enum.auto()


Layer = tuple[SetBy, Mapping[str, Any]]


class Facts(NamedTuple):
    """What the settings depend on. The last three are known once the environments are open."""

    cores: int = 1
    backend: str = "gymnasium"
    is_slow: bool = False
    teacher: str | None = None
    """A "function", "logged" episodes, or the "search"."""
    is_offline: bool = False
    for_gpu: Mapping[str, Any] | None = {}
    """The preset's GPU table. None for an algorithm object, which is used as given."""
    device: str | None = None
    """Once it is chosen, "cpu" or "gpu"."""
    gpus: int = 1
    """The GPUs of this machine, for workers that take one each."""
    seeds: int = 1
    spec: Spec | None = None
    defaults: Mapping[str, Any] = {}
    """Defaults that the environments recommend in place of the usual ones."""
    opened: Mapping[str, Any] = {}
    """The `envs` and `workers` that were actually opened."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resolved:
    """The resolved settings. `asked` is the merged layers, before any `auto` was replaced."""

    algo: Algorithm
    run: RunSettings
    layers: Sequence[Layer]
    facts: Facts
    asked: Mapping[str, Any]

    @property
    def kind(self) -> Kind:
        return kind_of(self.run.runner, self.algo)

    @property
    def settings(self) -> dict[str, Any]:
        return self.run.as_dict() | self.algo.as_dict()

    @property
    def set_by(self) -> dict[str, SetBy]:
        worked_out = {k: SetBy.SPACES for k, v in self.settings.items() if v != self.asked[k]}
        return dict.fromkeys(self.asked, SetBy.DEFAULT) | merged(self.layers)[1] | worked_out

    @property
    def given(self) -> set[str]:
        """The settings that the user chose. Each takes effect or is refused."""
        return chosen(self.layers, SetBy.FILE)


def merged(layers: Sequence[Layer]) -> tuple[dict[str, Any], dict[str, SetBy]]:
    """The last value of each setting, and where that came from."""
    values = {name: value for _, layer in layers for name, value in layer.items()}
    return values, {name: set_by for set_by, layer in layers for name in layer}


def chosen(layers: Sequence[Layer], least: SetBy) -> set[str]:
    return {name for name, set_by in merged(layers)[1].items() if set_by >= least}


def resolve(cls: type[Algorithm], layers: Sequence[Layer], facts: Facts) -> Resolved:
    """Raises `UsageError` for a user's value that is impossible, or would have no effect."""
    layers = _for_device(cls, [layer for layer in layers if layer[0] != SetBy.GPU], facts)
    algo, run = split_settings(cls, merged(layers)[0])
    asked = run.as_dict() | algo.as_dict()
    given, kept, tuned = (chosen(layers, by) for by in (SetBy.FILE, SetBy.RESUMED, SetBy.PRESET))
    suited: dict[str, Any] = {k: v for k, v in facts.defaults.items() if k not in tuned}
    if facts.backend == "jax" and run.runner == "hogwild" and not kept & {"runner", "workers"}:
        suited["runner"] = "sync"  # One compiled loop is faster than workers.
    kind = kind_of(suited.get("runner", run.runner), algo)
    if run.device == "auto" and facts.device:
        suited["device"] = "cpu" if kind.workers_learn else facts.device
    run = dataclasses.replace(run, backend=facts.backend, **suited)  # type: ignore[arg-type]
    found = Resolved(algo=algo, run=run, layers=layers, facts=facts, asked=asked)
    run.refuse_unused(given, found)
    if not (facts.teacher or run.steps):
        raise UsageError("steps must be at least 1, but it is 0. With --imitate, 0 only clones.")
    for name in () if facts.teacher else given & tagged("imitation", cls, RunSettings):
        if name in run.changed() | algo.changed():
            raise UsageError(f"{name} has no effect without --imitate. Leave it out.")
    run = _with_workers(run, kind, facts, "envs" in chosen(layers, SetBy.RUN), cls.__name__)
    if facts.spec:
        run = dataclasses.replace(run, **facts.opened, precision=_precision(run, facts.spec))
        run = run.without_auto()
        if facts.is_offline and run.held_out == "auto":
            run = dataclasses.replace(run, held_out=0 if run.eval_episodes else HELD_OUT)
        algo = for_imitation(algo, kept) if facts.teacher else algo
        algo = algo.for_actors(kept) if kind.has_actors else algo
        algo = algo.for_spaces(facts.spec, tuned)
        # `fit` may refuse a changed value, and replace a usual one that nobody chose.
        algo = algo.fit(facts.spec, run.envs, given | (kept - algo.changed()))
        _require_enough_steps(algo, run.steps, given, facts.is_offline)
    return dataclasses.replace(found, algo=algo, run=run)


def _for_device(cls: type[Algorithm], layers: list[Layer], facts: Facts) -> list[Layer]:
    """Insert the GPU's layer just above the preset's, so that the user's settings override it."""
    if facts.device != "gpu" or facts.for_gpu is None:
        return layers
    algo, run = split_settings(cls, merged(layers)[0])
    now = run.as_dict() | algo.as_dict()
    tuned, kept = chosen(layers, SetBy.PRESET), chosen(layers, SetBy.RUN)
    if run.runner != "sync" and (run.runner != "hogwild" or kept & {"runner", "workers"}):
        return layers
    own = facts.for_gpu or (
        gpu.scaled(cls.name, now, tuned, kept) if facts.backend == "jax" else {}
    )
    at = next((i for i, (set_by, _) in enumerate(layers) if set_by > SetBy.GPU), len(layers))
    layer = SetBy.GPU, {name: value for name, value in own.items() if value != now[name]}
    return [*layers[:at], layer, *layers[at:]]


def split_settings(
    cls: type[Algorithm], settings: Mapping[str, Any]
) -> tuple[Algorithm, RunSettings]:
    own, run = declared(cls), declared(RunSettings)
    for name in settings:
        if name not in own and name not in run:
            hint = sb3_names.ADVICE.get(name) or suggest(name, [*own, *run])
            raise UsageError(f"{cls.__name__} has no setting {name!r}. {hint}")
    return (
        cls(**{name: value for name, value in settings.items() if name in own}),
        RunSettings(**{name: value for name, value in settings.items() if name in run}),
    )


def refuse_fixed(now: Resolved, before: Mapping[str, Any]) -> None:
    """On resume, refuse a change to a fixed setting. `before` has the run's earlier settings."""
    about = declared(RunSettings) | declared(type(now.algo))
    for name, value in now.settings.items():
        fixed_if = about[name].fixed_if
        if value != before[name] and (fixed_if(before, now) if fixed_if else about[name].fixed):
            raise UsageError(
                f"{name} cannot change from {before[name]} on resume: the saved state depends on "
                "it. Start a new run, with --init-from if the weights still fit."
            )


def _precision(run: RunSettings, spec: Spec) -> Any:
    """TF32, JAX's default on a GPU, speeds up convolutions and a compiled loop's large batches.

    Other networks are usually small and gain nothing. In float32 they can act with the native
    compiler.
    """
    if run.precision not in ("auto", "tf32"):
        return run.precision
    pays = run.precision == "tf32" or run.backend == "jax" or has_images(spec)
    return "tf32" if pays and run.device == "gpu" else "float32"


def _with_workers(
    run: RunSettings, kind: Kind, facts: Facts, has_chosen_envs: bool, algo: str
) -> RunSettings:
    """Choose the numbers of workers and environments. Refuses what the runner cannot do."""
    envs, workers, equally = run.envs, run.workers, kind.equal_shares
    if run.is_distributed and workers == 0:
        raise UsageError(f"The {run.runner} runner needs a worker. Or use --runner sync.")
    on_gpus = kind.workers_learn and run.device == "gpu"
    if on_gpus and not kind.workers_may_have_gpus:
        raise UsageError(
            f"{algo} on the {run.runner} runner works on CPUs. For a GPU use --runner sync."
        )
    if kind.has_actors and envs == 1 and not has_chosen_envs:
        envs = _ENVS_OF_THE_ACTORS
    each = run.threads if kind.workers_learn and run.threads != "auto" else 1
    most = min(max(facts.gpus if on_gpus else facts.cores // each, 1), envs)
    if workers == "auto" and run.is_distributed:
        workers = max(count for count in range(1, most + 1) if not (equally and envs % count))
    elif workers == "auto":
        workers = most if facts.is_slow and run.runner == "sync" and most > 1 else 0
    needed = -(-envs // workers) * workers if equally else max(envs, workers)
    if needed != envs and has_chosen_envs:
        raise UsageError(
            f"{workers} workers cannot share {envs} environments{' equally' * equally}. "
            f"Raise --envs, which counts over all workers, to {needed}, or change --workers."
        )
    if run.gradients_per_update > max(workers, 1):
        raise UsageError(
            f"gradients_per_update={run.gradients_per_update} would wait for ever, because there "
            f"are {workers} workers. Lower it, or raise --workers."
        )
    return dataclasses.replace(run, envs=needed, workers=workers)


def _require_enough_steps(algo: Algorithm, steps: int, given: Set[str], is_offline: bool) -> None:
    for name, rate in algo.rates().items():
        if name in given and schedules.parse(rate).after >= steps > 0:
            raise UsageError(
                f"{name} is {rate}, which would not move within the run's {steps:,} steps. "
                "Lower its after, or raise --steps."
            )
    if (warm_up := algo.data().learning_starts) >= steps > 0 and not is_offline:
        raise UsageError(
            f"The run's {steps:,} steps are all warm-up, so nothing would be "
            f"learned. Raise --steps, or lower learning_starts from {warm_up:,}."
        )
