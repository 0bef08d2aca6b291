"""Taking up a run again, with any changes to it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from hotlap.config import resolver
from hotlap.config.head_start import Origin
from hotlap.config.plan import Plan, Request, plan_to_resume
from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError
from hotlap.core.schedules import Span
from hotlap.launch.session import LaunchOptions, Session, Turns
from hotlap.runs import config as configs
from hotlap.runs.folder import RunFolder


def go_on(
    request: Request, launch: LaunchOptions, run: paths.PathLike, fork: paths.PathLike | None = None
) -> Turns:
    """With `fork`, a copy there goes on."""
    target = folder = RunFolder.existing(run)
    if fork is not None:
        RunFolder(fork).require_free()
        if paths.anchored(fork).resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"A run cannot be copied into itself. Choose --out beside {run}.")
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as original:
        original.enter_context(folder.locked(to_read=fork is not None))
        file, record = configs.read_run(folder.config)
        checkpoint = folder.checkpoint_to_resume()
        step = checkpoint.step if checkpoint else 0
        plan = plan_to_resume(file, record, request)
        cls, label = type(plan.algo), plan.source.label
        old_algo, old_run = resolver.split_settings(cls, file.settings_for(cls))
        before = old_run.as_dict() | old_algo.as_dict()
        resolver.refuse_fixed(plan, before)
        if not checkpoint:
            plan = dataclasses.replace(plan, origin=Origin.of_run(record))
        session = Session(plan, launch, stack)
        spec, spans = session.spec, _spans(session.plan, before, record.spans, step)
        record.spec.require(spec, str(folder.path), label)
        if (record.spec.mask is None) != (spec.mask is None):
            raise UsageError(f"Only one of {folder.path} and {label} has action masks.")
        rooms = record.rooms or record.spec.rooms
        monitor = session.prepare(spans, checkpoint, rooms)
        yield session.runner
        session.compare_with(record.platform)

        config = session.plan.as_config()
        made = _changes(dataclasses.replace(file, settings=before), config, step)
        record = dataclasses.replace(
            record,
            spec=session.spec,
            rooms=rooms,
            imitate=record.imitate if plan.teacher else None,
            spans=spans,
            platform=session.platform(),
            changes=record.changes + made,
        )
        if fork is not None:
            folder.copy_to(target := stack.enter_context(RunFolder.new(fork, plan.title)))
            original.close()
        target.require_in_place()
        configs.write_run(target.config, config, record)
        if checkpoint:
            target.checkpoints.go_on_from(checkpoint)
        for change in made:
            if change["setting"] in ("algo", "network"):
                terminal.say(f"The run goes on with {change['to']}, in place of {change['from']}.")
        if monitor.has_reached_target:
            terminal.say(f"The run has reached {plan.run.stop_at}. --set stop_at=none goes on.")
        elif step >= plan.run.steps and launch.warns:
            terminal.say(f"The run has taken all its {plan.run.steps:,} steps. --steps extends it.")
        return (yield from session.run(target))


def _spans(
    plan: Plan, before: Mapping[str, Any], recorded: Mapping[str, Span], step: int
) -> dict[str, Span]:
    """A schedule keeps the span that it was given. A new one runs from here to the end."""
    total, spans = plan.run.steps, {}
    if total < step and total != before["steps"]:
        raise UsageError(f"--steps is the total, and the run is at step {step:,}. Give more.")
    for name, rate in plan.algo.rates().items():
        # The same command, repeated after each pre-emption, must not start a schedule again.
        is_kept = name in recorded and rate == before.get(name) and recorded[name][1]
        spans[name] = span = recorded[name] if is_kept else (step, total)
        if name in plan.algo.stalling() and total > span[1]:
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
