"""Carries out a plan for one run. Every check comes before the run folder is made."""

import contextlib
import dataclasses
import functools
import platform
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.compute import compilers, devices, memory
from hotlap.compute.arrays import fill
from hotlap.config import code
from hotlap.config.plan import Plan
from hotlap.core import extras, machine, paths, terminal
from hotlap.core.errors import Interrupted, UsageError
from hotlap.core.schedules import Span
from hotlap.envs import goals
from hotlap.launch import environments, placing, searching
from hotlap.launch.experience import experience_of
from hotlap.launch.imitation import Clone
from hotlap.media import notebook
from hotlap.monitor.diagnosis import Diagnosis, for_equal_returns
from hotlap.monitor.evaluator import Evaluator
from hotlap.monitor.events import Callback, Event
from hotlap.monitor.monitor import Monitor
from hotlap.monitor.runner import Runner
from hotlap.nets import sizing, summary
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Estimate
from hotlap.replay.hindsight import GOALS_PER_STEP
from hotlap.runners.compiled import vectorise
from hotlap.runners.growing import GrowingRunner
from hotlap.runners.job import Job
from hotlap.runs import config as configs
from hotlap.runs import files, routes
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import RunFolder
from hotlap.runs.logs import Log
from hotlap.spaces.spec import Spec

_PACKAGES = ("hotlap", "jax", "jaxlib", "llvmlite", "equinox", "gymnasium", "numpy")


@dataclasses.dataclass(frozen=True)
class Run:
    """What `train` and `resume` return. It can stand wherever the run's path can."""

    out: Path
    steps: int
    updates: int
    """Gradient steps."""
    seconds: float
    """From the call to its return."""
    steps_per_second: float
    """Without start-up, compilation, random warm-up and evaluation."""
    eval_mean: float | None
    """The mean return of the final weights."""
    cut_short: bool = False
    """Whether a callback or `max_seconds` stopped it."""
    runs: tuple["Run", ...] = ()
    """One for each of several seeds. Then the counts are sums, and the rate and score means."""
    score: Estimate | None = None
    """`eval_mean` with its interval: over episodes, or over several seeds."""
    held_out: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """Estimates from the episodes of a dataset that were not trained on. None is a return."""
    roles: Mapping[str, "Run"] = dataclasses.field(default_factory=dict, hash=False)
    """One for each role of a game that has several. Then only these have scores."""
    episodes_cut: int = 0
    """How many episodes of the closing score were cut short, and scored up to there."""

    def with_paths(self, change: Callable[[Path], Path]) -> "Run":
        runs = tuple(run.with_paths(change) for run in self.runs)
        roles = {role: run.with_paths(change) for role, run in self.roles.items()}
        return dataclasses.replace(self, out=change(self.out), runs=runs, roles=roles)

    def __fspath__(self) -> str:
        return str(self.out)

    def _repr_png_(self) -> bytes:
        """A notebook shows its curve."""
        is_series = self.runs or self.roles
        return notebook.picture_of(self.out if is_series else RunFolder.existing(self.out).path)


class LaunchOptions(NamedTuple):
    """How runs are carried out, which changes nothing that they learn."""

    address: str | None
    quiet: bool
    callbacks: Sequence[Callback]
    warns: bool = True
    """Whether to print warnings and advice. Only one of a search's runs does."""
    is_trial: bool = False
    """A trial is selected by its closing score, so it avoids `eval`'s episodes. It has no curve."""


Turns = Generator[Runner, None, Run]
"""A run in progress. It yields its runner once that is built, and then before each advance."""


def finish(turns: Turns) -> Run:
    with contextlib.closing(turns):
        vectorise([next(turns)])
        while True:
            try:
                next(turns)
            except StopIteration as end:
                return end.value


def begin(plan: Plan, launch: LaunchOptions, out: paths.PathLike | None) -> Turns:
    with contextlib.ExitStack() as stack:
        session = Session(plan, launch, stack)
        record = session.prepare_new()
        yield session.runner
        folder = stack.enter_context(RunFolder.new(out, plan.title))
        configs.write_run(folder.config, session.plan.as_config(), record())
        return (yield from session.run(folder))


def leave_curve(folder: Path) -> None:
    """Write curve.png for a run or a folder of seeds. A failure to write it is only reported."""
    try:
        with files.replacing(folder / "curve.png") as partial:
            partial.write_bytes(notebook.picture_of(folder))
    except OSError as error:
        terminal.say(f"There is no curve.png, because it could not be written: {error}")


class Session:
    """The environments, the compiled runner and the monitor of one run, new or resumed."""

    def __init__(self, plan: Plan, launch: LaunchOptions, stack: contextlib.ExitStack) -> None:
        self._launch, self._stack, self._started = launch, stack, time.perf_counter()
        if (runner := plan.run.runner) == "ray":
            extras.require("ray", "The ray runner")
        elif launch.address:
            raise UsageError(f"--address is for the ray runner, and this run's is {runner}.")
        self.plan, self._envs = environments.open_for_training(plan, stack)
        self.spec = self._envs.spec
        stack.enter_context(memory.advising(self.plan.settings))
        for text, remedy in self._envs.notices if launch.warns else ():
            terminal.say(f"Warning: {text} {remedy}")

    def prepare_new(self) -> Callable[[], configs.Record]:
        """Returns a function that makes the run's record. Call that after compiling."""
        plan = self.plan
        self.prepare(spans := dict.fromkeys(plan.algo.rates(), (0, plan.run.steps)), None)
        return lambda: configs.Record(
            spec=self.spec,
            spans=spans,
            platform=self.platform(),
            init_from=plan.origin.recorded_as if plan.origin else None,
            imitate=plan.teacher.name if plan.teacher else None,
        )

    def prepare(
        self, spans: Mapping[str, Span], checkpoint: Checkpoint | None, rooms: Sequence[int] = ()
    ) -> None:
        """With no checkpoint, the run starts from the plan's origin and teacher."""
        plan, spec, (address, quiet, _, warns, is_trial) = self.plan, self.spec, self._launch
        algo, step, weights = plan.algo, checkpoint.step if checkpoint else 0, checkpoint
        if plan.origin:
            plan.origin.require_same_meaning(plan, spec)
            weights = plan.origin.weights
        sharing = int(plan.run.workers) if plan.run.runner == "hogwild" else 0
        copies = sizing.TRAINING_COPIES * (1 + sharing)
        model = sizing.build(lambda rng: algo.build(spec, rng, plan.network), plan.run.seed, copies)
        model = fill(model, weights.model()) if weights else model
        self._networks = summary.describe(model)
        self._place = place = placing.placement(plan, model)
        plan, clone, source = plan.with_run(threads=place.threads), None, plan.source
        if plan.teacher and not checkpoint:
            clone = Clone.of(plan, self._envs, model, place, quiet)
            model, spec = clone.model, clone.spec
        self._routes = clone.routes if clone else searching.stored_routes(plan, checkpoint)
        if self._routes:
            source = searching.starting_along(plan, self._routes)
            self._envs = environments.in_place_of(self._envs, source, plan, self._stack)
        experience = experience_of(plan, spec, self._envs)
        spec, self._fed_by = experience.spec, experience.label
        job = Job(
            algo=algo,
            network=plan.network,
            source=source,
            spec=spec,
            run=plan.run,
            spans=spans,
            first_step=step,
            address=address,
        )
        try:
            with compilers.collecting() as choices:
                self.runner = runner = experience.runner(job, model, place, rooms)
        except machine.TooLarge as error:
            name = "batch_size" if "batch_size" in plan.settings else "envs"
            raise error.with_remedy({name: plan.settings[name]}) from None
        self._announced = compilers.announce(choices)
        self._stack.callback(runner.close)
        if clone:
            runner.demonstrate(clone.demonstrations)
        self._first_row, self._remarks = (clone.row, [str(clone)]) if clone else ({}, [])
        self._remarks += experience.remarks
        evaluator = None
        if plan.run.eval_episodes:
            plan, envs = environments.for_evaluation(plan, self._envs, runner.close, self._stack)
            filmed = environments.for_filming(plan, spec, self._stack)
            plays_on = plan.asked["eval_episodes"] == "auto"
            evaluator = Evaluator(plan.run, envs, filmed, plan.has_evaluation_budget, plays_on)
            evaluator = dataclasses.replace(evaluator, closing="select") if is_trial else evaluator
        has_head_start = bool(step or clone or plan.origin)
        remedy = for_equal_returns(self._envs, plan.settings, code.fitting(spec))
        diagnosis = Diagnosis(algo, spec, plan.run.steps, has_head_start, plan.preset, remedy)
        for warning in diagnosis.of_observations(self._envs.observation) if warns else ():
            terminal.say(warning)
        policy_of = functools.partial(
            Policy,
            algo,
            spec,
            env_args=plan.source.args,
            wrappers=plan.wrappers,
            placement=devices.placement_on(place.device),
        )
        self.plan, terms = plan, plan.evaluation_terms
        rest = plan.run, job.schedules, terms, quiet, diagnosis, policy_of
        self.monitor = self._monitor_of(job, evaluator, *rest)
        # The monitor refers back to this session, and the cycle would keep the replay buffer in
        # RAM.
        self._stack.callback(delattr, self, "monitor")

    def _monitor_of(self, job: Job, evaluator: Evaluator | None, *rest: Any) -> Monitor:
        return Monitor(self.runner, evaluator, *rest)

    @property
    def _compiler(self) -> str:
        return self._announced or self.runner.compiler

    def platform(self) -> dict[str, Any]:
        return {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": machine.processor(),
            "device": self._place.device.device_kind,
            "compiler": self._compiler,
            "python": platform.python_version(),
            **{package: metadata.version(package) for package in _PACKAGES},
        }

    def compare_with(self, before: Mapping[str, Any]) -> None:
        """Say why the arithmetic from here on may differ from that on the platform `before`."""
        now = self.platform()
        moved = [name for name in now if now[name] != before.get(name, now[name])]
        reasons = [f"{name} was {before[name]}, and is {now[name]}" for name in moved]
        if reasons := reasons + ["it runs on a GPU"] * (self.plan.run.device == "gpu"):
            terminal.say(
                f"This may not repeat bit for bit what one run would: {'; '.join(reasons)}."
            )

    def run(self, folder: RunFolder) -> Turns:
        monitor, curve = self.monitor, notebook.LiveCurve(folder.path, self._launch.quiet)
        with self.watching(folder):
            while not monitor.finished:
                yield self.runner
                monitor.advance()
                curve.refresh(monitor.finished)
        folder.require_in_place()
        if not self._launch.is_trial:
            leave_curve(folder.path)
        if monitor.signal is not None:
            raise Interrupted(monitor.signal, folder.path)
        return self.conclude(folder)

    @contextlib.contextmanager
    def watching(self, folder: RunFolder) -> Iterator[None]:
        monitor, callbacks = self.monitor, [self._record_room, *self._launch.callbacks]
        if not self._launch.quiet:
            terminal.say(self._introduction(folder))
        if self._routes:
            routes.write(folder.path, self._routes)
        log = self._stack.enter_context(contextlib.closing(Log(folder.path, monitor.history.step)))
        with monitor.watching(folder, log, callbacks, self._first_row):
            yield

    def conclude(self, folder: RunFolder) -> Run:
        scores = (monitor := self.monitor).conclude()
        return Run(
            out=folder.path,
            steps=monitor.history.step,
            updates=monitor.history.updates,
            seconds=time.perf_counter() - self._started,
            steps_per_second=monitor.steps_per_second,
            eval_mean=scores.mean if scores else None,
            cut_short=monitor.cut_short,
            score=scores.estimate if scores else None,
            held_out=monitor.history.held_out(),
            episodes_cut=len(scores.cut) if scores else 0,
        )

    def _record_room(self, event: Event) -> None:
        """Update config.toml at a checkpoint, if the room in the observation's lists has grown."""
        job = self.runner.job if isinstance(self.runner, GrowingRunner) else None
        if job and event.kind == "checkpoint" and job.spec != self.spec:
            self.spec, self.plan = job.spec, dataclasses.replace(self.plan, algo=job.algo)
            path = RunFolder(event.out).config
            record = dataclasses.replace(configs.read_run(path)[1], spec=job.spec)
            configs.write_run(path, self.plan.as_config(), record)

    def _introduction(self, folder: RunFolder) -> str:
        plan, run, spec = self.plan, self.plan.run, self.spec
        title = (
            f"{type(plan.algo).__name__} on {plan.source.label}: {self._fed_by}, "
            f"seed {run.seed}, preset {plan.preset}, on {run.device}"
        )
        facts: dict[str, Any] = {"run folder": paths.relative(folder.path)}
        facts |= {"compiler": self._compiler, "precision": run.precision}
        facts |= {"observations": spec.observations, "actions": spec.actions, **self._envs.facts}
        facts |= {"action mask": spec.mask, "picks": run.picks}
        facts |= {"hindsight": _hindsight(plan.settings.get("her"), spec), **self._networks}
        lines = [f"  {name:<14}{fact}" for name, fact in facts.items() if fact is not None]
        return "\n".join([title, *lines, *placing.remarks(plan), *self._remarks])


def _hindsight(her: Any, spec: Spec) -> str | None:
    """The line on hindsight replay, if there is a goal. `her` is None with no replay buffer."""
    if her is False or goals.place_of_goal(spec) is None:
        return None
    if not spec.goals:
        return f"off: it needs {goals.NEEDS}"
    if her is None:
        better = next(code.fitting(spec, ("sac", "dqn")), None)
        return better and f"off: --algo {better} has it, and learns goals from far fewer steps"
    ends = "" if spec.goals.can_terminate else "; with no compute_terminated, none ends an episode"
    return f"{GOALS_PER_STEP} later goals for each step{ends}"
