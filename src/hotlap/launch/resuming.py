"""Resuming a run, with any changes to its settings."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotlap.config import resolver
from hotlap.config.plan import Plan, Request, plan_to_resume
from hotlap.config.warm_start import Origin
from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError
from hotlap.core.schedules import Span
from hotlap.launch.session import LaunchOptions, Session, Turns
from hotlap.runs import config as configs
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import RunFolder


def go_on(
    request: Request, launch: LaunchOptions, run: paths.PathLike, fork: paths.PathLike | None = None
) -> Turns:
    """With `fork`, the run is copied there, and the copy continues."""
    folder = RunFolder.existing(run)
    with contextlib.ExitStack() as stack:
        destination = Destination(folder, (), fork, stack)
        if role := configs.read_run(folder.config)[1].spec.reading.role:
            raise UsageError(f"{run} is the role {role}, which only trains beside the others.")
        open_session = functools.partial(Session, launch=launch, stack=stack)
        resumed = Resumption(request, folder, folder.checkpoint_to_resume(), open_session)
        resumed.restore()
        yield (session := resumed.session).runner
        resumed.record_in(target := destination.open(), launch.warns)
        return (yield from session.run(target))


class Destination:
    """Where a resumed run writes: its own folder, or with `fork` a copy of it.

    The folder and those of its `roles` are locked at once. The copy is made only by `open`.
    """

    def __init__(
        self,
        folder: RunFolder,
        roles: Sequence[str],
        fork: paths.PathLike | None,
        stack: contextlib.ExitStack,
    ) -> None:
        if fork is not None:
            RunFolder(fork).require_free()
            if paths.anchored(fork).resolve().is_relative_to(folder.path.resolve()):
                raise UsageError("A run cannot be copied into itself. Choose --out beside it.")
        self._folder, self._fork, self._stack = folder, fork, stack
        self.roles = {role: RunFolder.existing(folder.path / role) for role in roles}
        self._locks = stack.enter_context(contextlib.ExitStack())
        for own in folder, *self.roles.values():
            self._locks.enter_context(own.locked(to_read=fork is not None))

    def open(self) -> RunFolder:
        if self._fork is None:
            return self._folder
        copy = self._stack.enter_context(RunFolder.new(self._fork, self._folder.path.name))
        self._folder.copy_to(copy)
        self._locks.close()
        self.roles = {role: RunFolder(copy.path / role) for role in self.roles}
        for own in self.roles.values():
            self._stack.enter_context(own.locked())
        return copy


class Resumption:
    """Prepares to resume one run. All checks come before `record_in`, the first to write files."""

    def __init__(
        self,
        request: Request,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        open_session: Callable[[Plan], Session],
    ) -> None:
        file, record = configs.read_run(folder.config)
        self._checkpoint, self._step = checkpoint, checkpoint.step if checkpoint else 0
        plan = plan_to_resume(file, record, request)
        cls, label = type(plan.algo), plan.source.label
        old_algo, old_run = resolver.split_settings(cls, file.settings_for(cls))
        before = old_run.as_dict() | old_algo.as_dict()
        resolver.refuse_fixed(plan, before)
        if not checkpoint:
            plan = dataclasses.replace(plan, origin=Origin.of_run(record))
        self.session = session = open_session(plan)
        spec, spans = session.spec, _spans(session.plan, before, record.spans, self._step)
        record.spec.require(spec, str(folder.path), label)
        if (record.spec.mask is None) != (spec.mask is None):
            raise UsageError(f"Only one of {folder.path} and {label} has action masks.")
        rooms, imitate = record.rooms or record.spec.rooms, record.imitate if plan.teacher else None
        session.prepare(spans, checkpoint, rooms)
        self._file = dataclasses.replace(file, settings=before)
        self._record = dataclasses.replace(record, rooms=rooms, imitate=imitate, spans=spans)

    def restore(self) -> None:
        if self._checkpoint:
            self.session.monitor.restore(self._checkpoint)

    def record_in(self, target: RunFolder, speaks: bool) -> None:
        session, record, run = self.session, self._record, self.session.plan.run
        session.compare_with(record.platform)
        made = _changes(self._file, config := session.plan.as_config(), self._step)
        now: Any = {"spec": session.spec, "platform": session.platform()}
        target.require_in_place()
        record = dataclasses.replace(record, changes=record.changes + made, **now)
        configs.write_run(target.config, config, record)
        if self._checkpoint:
            target.checkpoints.resume_from(self._checkpoint)
        for change in made:
            if change["setting"] in ("algo", "network"):
                terminal.say(f"The run goes on with {change['to']}, in place of {change['from']}.")
        if session.monitor.has_reached_target:
            terminal.say(f"The run has reached {run.stop_at}. --set stop_at=none goes on.")
        elif self._step >= run.steps and speaks:
            terminal.say(f"The run has taken all its {run.steps:,} steps. --steps extends it.")


def _spans(
    plan: Plan, before: Mapping[str, Any], recorded: Mapping[str, Span], step: int
) -> dict[str, Span]:
    """The steps that each schedule spans. A changed schedule runs from `step` to the end."""
    total, spans = plan.run.steps, {}
    if total < step and total != before["steps"]:
        raise UsageError(f"--steps is the total, and the run is at step {step:,}. Give more.")
    for name, rate in plan.algo.rates().items():
        # The same command, repeated after each pre-emption, must not start a schedule again.
        is_kept = name in recorded and rate == before.get(name) and recorded[name][1]
        spans[name] = span = recorded[name] if is_kept else (step, total)
        if name in plan.algo.ending_at_zero() and total > span[1]:
            raise UsageError(
                f"{name} is {rate}, which is zero from step {span[1]:,} on: nothing would be "
                f"learned after that. Give another with --set {name}=VALUE."
            )
    return spans


def _changes(old: configs.Config, new: configs.Config, step: int) -> tuple[Any, ...]:
    was = old.flat()
    return tuple(
        {"step": step, "setting": name, "from": was.get(name), "to": value}
        for name, value in new.flat().items()
        if value != was.get(name) and name not in new.automatic
    )
