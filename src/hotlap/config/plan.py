"""From the arguments of a call, and the files that they name, to one plan for a run."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from hotlap import presets
from hotlap.algos.algorithm import Algorithm
from hotlap.algos.imitation import WITH_DEMONSTRATIONS
from hotlap.config import arguments, code, offline, resolver, trust
from hotlap.config.resolver import Layer, Resolved, SetBy
from hotlap.config.warm_start import Origin, Teacher, TeacherLike
from hotlap.core import machine, paths, usercode
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared, tagged
from hotlap.envs import resolving
from hotlap.envs.base import Options
from hotlap.envs.opening import spaces_of
from hotlap.envs.source import EnvLike, Source
from hotlap.envs.wrappers import WrapperLike, Wrappers
from hotlap.nets.encoders import Network
from hotlap.runners.job import options_for
from hotlap.runs import config as configs
from hotlap.runs.config import Config, Record
from hotlap.runs.folder import RunFolder
from hotlap.runs.settings import RunSettings
from hotlap.spaces.reading import SpaceOptions
from hotlap.spaces.spec import Spec


class Request(NamedTuple):
    """What the arguments of `train` or `resume` ask for. `set` has every setting among them."""

    env: EnvLike | Source | None = None
    algo: code.AlgoLike | None = None
    network: code.NetworkLike | None = None
    preset: str | None = None
    set: Mapping[str, Any] = {}
    env_args: Mapping[str, Any] | None = None
    eval_env_args: Mapping[str, Any] | None = None
    wrapper: WrapperLike | None = None
    wrapper_args: Mapping[str, Any] | None = None
    config: paths.PathLike | None = None
    init_from: paths.PathLike | None = None
    imitate: TeacherLike | None = None
    dataset: paths.PathLike | None = None
    trust: bool = False
    resumes: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Build it from a function's arguments by name. No setting may be given twice."""
        merged = RunSettings.among(given)
        for name, value in (*(given["set"] or {}).items(), *given["settings"].items()):
            if name in merged and merged[name] != value:
                raise UsageError(
                    f"{name} is given twice: {merged[name]!r} and {value!r}. Keep one."
                )
            merged[name] = value
        return cls(**{k: v for k, v in given.items() if k in cls._fields})._replace(set=merged)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Resolved):
    """A run's settings, environment, network and teacher. `origin` has its initial weights."""

    source: Source
    eval_env_args: Mapping[str, Any]
    network: Network | None
    preset: str
    reading: SpaceOptions
    teacher: Teacher | None
    dataset: str | None
    origin: Origin | None = None

    def resolved_with(self, *more: Layer, **facts: Any) -> Self:
        """This plan resolved again, with further layers or facts."""
        layers, known = [*self.layers, *more], self.facts._replace(**facts)
        return dataclasses.replace(self, **vars(resolver.resolve(type(self.algo), layers, known)))

    def with_run(self, **worked_out: Any) -> Self:
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **worked_out))

    @property
    def options(self) -> Options:
        return options_for(self.algo, self.run, self.run.reading(self.reading))

    @property
    def title(self) -> str:
        return f"{self.source.label}-{type(self.algo).__name__}"

    @property
    def wrappers(self) -> Wrappers:
        return self.source.wrappers or Wrappers()

    @property
    def eval_source(self) -> Source:
        source = self.source.with_args({**self.source.args, **self.eval_env_args})
        return dataclasses.replace(source, max_episode_steps=self.run.max_episode_steps)

    @property
    def has_evaluation_budget(self) -> bool:
        """Whether evaluation is limited to a share of the run's steps.

        It is not if the user has set how much to evaluate, or has set `stop_at` or `keep_first`.
        Nor is it with a dataset, where the run's steps are gradient steps.
        """
        is_open = self.asked["eval_every"] == self.asked["eval_episodes"] == "auto"
        return is_open and not (self.run.stop_at or self.run.keep_first or self.dataset)

    @property
    def evaluation_terms(self) -> str:
        """A digest of the evaluation's settings. Two scores are comparable if theirs are equal."""
        source, own = self.eval_source, self.wrappers
        rules = {name: getattr(self.run, name) for name in tagged("score", RunSettings)}
        terms = (
            source.name,
            configs.stored_arguments(source.args),
            rules,
            self.has_evaluation_budget,
            *([own.names, configs.stored_arguments(own.args)] if own.names else []),
        )
        return hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()[:16]

    def as_config(self) -> Config:
        about = declared(RunSettings) | declared(type(self.algo))
        worked_out = [name for name, set_by in self.set_by.items() if set_by is SetBy.SPACES]
        passed_on = {k for k, set_by in self.set_by.items() if SetBy.DEFAULT < set_by <= SetBy.RUN}
        # A resume computes automatic values again, except those that an exact resume depends on.
        kept = {"threads", *(name for name in about if about[name].fixed)}
        automatic = {name: self.asked[name] for name in worked_out if name not in kept}
        return Config(
            env=None if self.source.maker is None else self.source.name,
            dataset=self.dataset,
            algo=code.algorithm_name(type(self.algo)),
            network=usercode.name_of(self.network) if self.network else None,
            preset=self.preset,
            settings=self.settings,
            automatic=automatic,
            inherited=passed_on - automatic.keys() - {"threads"},
            env_args=self.source.args,
            eval_env_args=self.eval_env_args,
            wrappers=self.wrappers,
            is_of_a_run=True,
        )


def plan_to_train(request: Request) -> Plan:
    file, is_own = Config(), True
    if request.config:
        file = configs.read(path := paths.anchored(request.config))
        is_own = not (file.is_of_a_run or RunFolder(path.resolve().parent).has_trained())
    request = request._replace(dataset=offline.chosen(request.dataset, file.dataset))
    source = _environment(request, file, request.trust or is_own)
    origin = Origin.of(request.init_from) if request.init_from else None
    # Weights from --init-from take the place of a teacher that the file names.
    teacher = Teacher.chosen(request.imitate, None if origin else file.imitate)
    recorded = file.wrappers
    if origin and not (recorded.names or file.is_of_a_run):
        theirs, is_own = origin.config.wrappers, False
        recorded = Wrappers(theirs.names, {**theirs.args, **recorded.args})
    asked = request.wrapper, request.wrapper_args
    source = arguments.wrapped(source, recorded, *asked, request.trust or is_own)
    request, before = request._replace(env=source), origin and origin.config
    if request.dataset and not (request.algo or file.algo):
        request = request._replace(algo="iql")
    if names := _to_choose_from(file, request, before):
        spec = _spaces(file, request._replace(algo=names[0]), teacher)
        request = request._replace(algo=next(code.fitting(spec, names), names[-1]))
    plan = make_plan(file, request, before, teacher)
    offline.require_fit(plan, before)
    trust.remember(plan.as_config())
    reading = origin.record.spec.reading if origin else plan.reading
    reading = dataclasses.replace(reading, room=None, game=None, role=None)
    return dataclasses.replace(plan, origin=origin, reading=reading)


def plan_to_resume(file: Config, record: Record, request: Request) -> Plan:
    """No preset is applied, because the run's file already has the preset's values."""
    if request.imitate is not None and record.imitate is None:
        raise UsageError("Only a new run can imitate. Use train, with --init-from this one.")
    request = request._replace(dataset=offline.chosen(request.dataset, file.dataset))
    if bool(request.dataset) != bool(file.dataset):
        raise UsageError("Only a new run can add or drop a dataset. Use train, with --init-from.")
    source = _environment(request, file, request.trust)
    cls = code.recorded_class(request.algo, file)
    teacher = Teacher.chosen(request.imitate, record.imitate)
    request = request._replace(env=source, algo=cls, preset="none", resumes=True)
    plan = make_plan(file, request, None, teacher)
    offline.require_fit(plan, file)
    trust.remember(plan.as_config())
    if kind := record.platform.get("device"):
        plan = plan.resolved_with(device="cpu" if kind == "cpu" else "gpu")
    return dataclasses.replace(plan, preset=file.preset or "none", reading=record.spec.reading)


def make_plan(
    file: Config, request: Request, origin: Config | None = None, teacher: Teacher | None = None
) -> Plan:
    """Resolve a plan without reading a run or building an environment.

    `origin` is the config of the `--init-from` run.
    """
    assert request.env is not None
    asked = request.wrapper, request.wrapper_args, request.trust
    source = arguments.wrapped(resolving.resolve(request.env), file.wrappers, *asked)
    named, name = _recorded_algorithm(file, origin), request.preset or file.preset
    if origin and origin.preset == presets.SAMPLE_EFFICIENT and request.algo in (None, origin.algo):
        # The weights have this preset's shapes, and no environment id selects it.
        name = name or origin.preset
    cls, preset = _algorithm_and_preset(request.algo, name, named, source)
    # The preset's teacher is not used if a run's file says whether to imitate, or if the initial
    # weights were trained on this same environment.
    is_settled = (
        request.imitate
        or request.dataset
        or file.is_of_a_run
        or (origin and origin.env == source.name)
    )
    if preset and not (teacher or is_settled):
        teacher = Teacher.chosen(None, preset.teacher(cls.name))
    network = code.network_of(request.network, file.network)
    layers = [(SetBy.DEFAULT, cls.run_defaults), (SetBy.PRESET, source.defaults)]
    layers += _layers(cls, preset, file, request, origin, teacher)
    values, set_by = resolver.merged(layers)
    arguments.refuse_as_settings(
        values.keys() - declared(cls) - declared(RunSettings).keys(), source
    )
    # Metrics add to those of the environment and the preset.
    tuned = preset.settings(cls.name) if preset else {}
    metrics = arguments.metrics_of(source, tuned.get("metrics", ()), values.get("metrics", ()))
    layers.append((set_by.get("metrics", SetBy.DEFAULT), {"metrics": metrics}))
    source = arguments.on_backend(source, values)
    for_gpu = preset.for_gpu(cls.name) if preset else {}
    facts = resolver.Facts(
        machine.cores(),
        source.backend,
        source.is_slow,
        teacher and teacher.kind,
        is_offline=bool(request.dataset),
        defaults={"eval_episodes": 0} if source.maker is None else {},
        for_gpu=None if isinstance(request.algo, Algorithm) else for_gpu,
    )
    found = resolver.resolve(cls, layers, facts)
    is_wrapped = found.run.frame_stack > 1 or (source.wrappers and source.wrappers.names)
    if is_wrapped and (request.dataset or (teacher and teacher.kind == "logged")):
        raise UsageError(
            "Wrappers and frame_stack cannot be applied to logged episodes. If those were logged "
            "through the wrappers, build the environment with them in a function of your own."
        )

    file = arguments.for_source(file, source)
    recorded = arguments.of_preset(preset.env_args(cls.name) if preset else {}, source, origin)
    source = arguments.applied(source, {**recorded, **file.env_args}, request.env_args)
    beneath = {**source.registered_args, **source.args}
    eval_args = arguments.over(file.eval_env_args, request.eval_env_args, "eval_env_args", beneath)
    if (request.eval_env_args if request.resumes else eval_args) and not found.run.eval_episodes:
        raise UsageError("eval_env_args has no effect with eval_episodes=0. Leave one out.")
    return Plan(
        **vars(found),
        source=dataclasses.replace(source, max_episode_steps=found.run.limit),
        eval_env_args=eval_args,
        network=network,
        preset=preset.name if preset else "none",
        reading=SpaceOptions(own_network=bool(network)),
        teacher=teacher,
        dataset=str(request.dataset) if request.dataset else None,
    )


def _environment(request: Request, file: Config, is_trusted: bool) -> Source:
    if request.dataset and request.env is None and file.env is None:
        return offline.stand_in_source(str(request.dataset))
    return trust.environment(request.env, file, is_trusted)


def _recorded_algorithm(file: Config, origin: Config | None) -> str | None:
    return file.algo or (origin.algo if origin and origin.algo in code.ALGORITHMS else None)


def _to_choose_from(file: Config, request: Request, origin: Config | None) -> list[str]:
    """The candidates of a preset that suits any environment; empty if the algorithm is named."""
    name = request.preset or file.preset or "none"
    if request.algo or _recorded_algorithm(file, origin) or name.lower() == "none":
        return []
    preset = presets.named(name)
    return [] if preset.env else list(preset.algorithms)


def _spaces(file: Config, request: Request, teacher: Teacher | None) -> Spec:
    """The spaces of a temporary copy of the environment, built with the run settings only."""
    file = dataclasses.replace(file, settings=RunSettings.among(file.settings))
    plan = make_plan(file, request._replace(set=RunSettings.among(request.set)), None, teacher)
    return spaces_of(plan.source, plan.options)


def _algorithm_and_preset(
    algo: code.AlgoLike | None, name: str | None, recorded: str | None, source: Source
) -> tuple[type[Algorithm], presets.Preset | None]:
    """With no algorithm given or recorded, use the preset's first. A setting never chooses it."""
    if isinstance(algo, Algorithm):
        if name is not None and name.lower() not in ("none", algo.preset):
            raise UsageError(
                f"An algorithm given as an object is used as it is, so preset={name!r} has no "
                f"effect. Use {type(algo).__name__}.from_preset({name!r})."
            )
        return type(algo), presets.named(algo.preset) if algo.preset else None
    if name is None:
        usual = presets.for_env(source.name)
    else:
        usual = None if name.lower() == "none" else presets.named(name)
    cls = code.algorithm_class(algo, recorded or (usual and next(iter(usual.algorithms))))
    return cls, presets.for_env(source.name, cls.name) if name is None else usual


def _layers(
    cls: type[Algorithm],
    preset: presets.Preset | None,
    file: Config,
    request: Request,
    origin: Config | None,
    teacher: Teacher | None,
) -> list[Layer]:
    tuned, own, flags = preset.settings(cls.name) if preset else {}, {}, dict(request.set)
    if isinstance(algo := request.algo, Algorithm):
        # An algorithm object is used as given. Values that differ from its defaults, or from its
        # preset, count as chosen by the user.
        own = {name: value for name, value in algo.as_dict().items() if name not in tuned}
        usual = cls.from_preset(algo.preset).as_dict() if algo.preset else {}
        changed = [k for k in usual if usual[k] != getattr(algo, k)] if usual else algo.changed()
        flags = {name: getattr(algo, name) for name in changed} | flags
    # A setting that was added after the run was made gets its old value, not today's default.
    tuned |= {k: v for k, v in file.settings_for(cls).items() if k not in file.settings}
    if request.network or file.network:
        tuned = {k: v for k, v in tuned.items() if k not in tagged("encoder", cls)}
    shaping = {name for name, about in declared(cls).items() if about.shapes_policy}
    taken_over = tagged("inputs", cls, RunSettings) | (shaping & tuned.keys())
    theirs = origin.settings_for(cls) if origin else {}
    # The settings of cloning are not passed on to a run that does not clone.
    idle = {*tagged("imitation", cls, RunSettings)} if file.is_of_a_run and not teacher else set()
    if file.imitate and not (teacher or request.resumes):
        idle |= WITH_DEMONSTRATIONS.keys() & file.inherited
    stored = {k: v for k, v in {**file.settings, **file.automatic}.items() if k not in idle}
    return [
        (SetBy.PRESET, own | tuned),
        (SetBy.INIT_FROM, {k: v for k, v in theirs.items() if k in taken_over}),
        (SetBy.RESUMED if request.resumes else SetBy.FILE, stored),
        (SetBy.DEFAULT, {k: v for k, v in stored.items() if k in file.automatic}),
        (SetBy.RUN, {k: v for k, v in stored.items() if k in file.inherited}),
        (SetBy.FLAGS, flags),
    ]
