"""Trains a game with several roles: a run for each, which start, stop and resume together."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotlap.config.plan import Plan, Request
from hotlap.config.resolver import SetBy
from hotlap.core import paths
from hotlap.core.errors import Interrupted, UsageError
from hotlap.envs.base import HasRoles
from hotlap.launch import resuming, session
from hotlap.launch.session import LaunchOptions, Run, Session, Turns
from hotlap.media import notebook
from hotlap.monitor.evaluator import Evaluator
from hotlap.monitor.league import RoleEvaluator, RoleMonitor
from hotlap.policy.policy import Policy
from hotlap.runners.job import Job
from hotlap.runners.league import League, Member
from hotlap.runs import config as configs
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series
from hotlap.spaces.reading import GameRules


def begin(plan: Plan, launch: LaunchOptions, out: paths.PathLike | None) -> Turns:
    """One run, or one for each role if the environment turns out to have several."""
    rules = plan.reading.game
    if not (rules and plan.reading.role):
        try:
            return (yield from session.begin(plan, launch, out))
        except HasRoles as found:
            rules = found.rules
    with contextlib.ExitStack() as stack:
        roles = _Roles(launch, stack)
        sessions = {role: roles.session(for_role(plan, rules, role)) for role in rules.roles}
        records = {role: each.prepare_new() for role, each in sessions.items()}
        roles.join()
        yield sessions[rules.roles[0]].runner
        folder = stack.enter_context(RunFolder.new(out, plan.title))
        for role, each in sessions.items():
            own = roles.folders[role] = stack.enter_context(RunFolder.new(folder.path / role, role))
            configs.write_run(own.config, each.plan.as_config(), records[role]())
        with Series.of_roles(folder.path, rules.roles).written():
            return (yield from roles.run(folder))


def for_role(plan: Plan, rules: GameRules, role: str) -> Plan:
    if plan.teacher:
        raise UsageError("--imitate teaches one policy. For that, use --set roles=shared.")
    if plan.run.runner != "sync":
        if plan.given & {"runner", "workers"}:
            raise UsageError(
                f"The roles {', '.join(rules.roles)} train by turns, which the {plan.run.runner} "
                "runner cannot do. Use --runner sync, where --workers shares out the games."
            )
        plan = plan.resolved_with((SetBy.PRESET, {"runner": "sync"}))
    reading = dataclasses.replace(plan.reading, role=role, game=rules, room=None)
    origin = plan.origin and plan.origin.for_role(role)
    return dataclasses.replace(plan, reading=reading, origin=origin)


def go_on(
    request: Request, launch: LaunchOptions, run: paths.PathLike, fork: paths.PathLike | None = None
) -> Turns:
    """Resume a run. If it has roles or is one, all the roles resume."""
    if not (series := Series.with_roles(paths.anchored(run))):
        return (yield from resuming.go_on(request, launch, run, fork))
    with contextlib.ExitStack() as stack:
        destination = resuming.Destination(RunFolder(series.path), series.roles, fork, stack)
        roles, folders = _Roles(launch, stack), list(destination.roles.values())
        saved = zip(folders, _in_common(folders), strict=True)
        resumed = [resuming.Resumption(request, *each, roles.session) for each in saved]
        roles.join()
        for each in resumed:
            each.restore()
        yield resumed[0].session.runner
        target = destination.open()
        roles.folders = destination.roles
        for each, own in zip(resumed, roles.folders.values(), strict=True):
            each.record_in(own, speaks=each is resumed[0])
        return (yield from roles.run(target))


def _in_common(folders: list[RunFolder]) -> list[Checkpoint | None]:
    """The roles' checkpoints of the newest step at which none is damaged."""
    while all(found := [folder.checkpoint_to_resume() for folder in folders]):
        if len(steps := {checkpoint.step for checkpoint in found if checkpoint}) == 1:
            return found
        for folder in folders:
            folder.checkpoints.latest = min(steps)
    return [None] * len(folders)


class _RoleSession(Session):
    monitor: RoleMonitor

    def __init__(self, roles: "_Roles", plan: Plan, launch: LaunchOptions, stack: Any) -> None:
        super().__init__(plan, launch, stack)
        self._roles, self.role = roles, str(plan.reading.role)
        self._envs.facts = {"role": self.role, **self._envs.facts}

    def _monitor_of(self, job: Job, evaluator: Evaluator | None, *rest: Any) -> RoleMonitor:
        def spec() -> Any:
            return getattr(self.runner, "job", job).spec  # Its lists may have grown.

        member = Member(self._roles.league, self.runner, job, self._envs, spec)
        own = evaluator and RoleEvaluator(**vars(evaluator), policy_of=self._roles.policy)
        return RoleMonitor(member, own, *rest)


class _Roles:
    def __init__(self, launch: LaunchOptions, stack: contextlib.ExitStack) -> None:
        self._launch, self._stack, self.league = launch, stack, League()
        self._sessions, self.folders = dict[str, _RoleSession](), dict[str, RunFolder]()

    def session(self, plan: Plan) -> Session:
        own = _RoleSession(self, plan, self._launch, self._stack)
        return self._sessions.setdefault(own.role, own)

    def join(self) -> None:
        """Connect the roles. Call it after all are prepared, and before any is restored."""
        self.league.seat()
        first, *_ = sessions = self._sessions.values()
        for each in sessions:
            assert each.spec.reading.game
            leader = self._sessions[each.spec.reading.game.team_of(each.role)[0]]
            each.monitor.join(each.role, first.monitor, leader.monitor, self._launch.quiet)

    def policy(self, role: str, step: int | None) -> Policy:
        return self._sessions[role].monitor.policy(step, self.folders[role])

    def run(self, folder: RunFolder) -> Turns:
        first, *_ = sessions = self._sessions.values()
        monitors = sorted((each.monitor for each in sessions), key=lambda each: each.follows)
        curve = notebook.LiveCurve(folder.path, self._launch.quiet)
        with contextlib.ExitStack() as watching:
            for each in sessions:
                watching.enter_context(each.watching(self.folders[each.role]))
            while not any(monitor.finished for monitor in monitors):
                yield first.runner
                for monitor in monitors:
                    monitor.advance()
                RoleMonitor.save_together(monitors)
                curve.refresh(any(monitor.finished for monitor in monitors))
        RoleMonitor.save_together(monitors)
        folder.require_in_place()
        for own in folder, *self.folders.values():
            session.leave_curve(own.path)
        if (number := first.monitor.signal) is not None:
            raise Interrupted(number, folder.path)
        return _joined(folder.path, {x.role: x.conclude(self.folders[x.role]) for x in sessions})


def _joined(out: Path, runs: Mapping[str, Run]) -> Run:
    """The `Run` of all the roles. It has no score, since a mean over rivals would say nothing."""
    first, *_ = each = runs.values()
    counts: Any = {"updates": sum(run.updates for run in each), "eval_mean": None, "score": None}
    counts["episodes_cut"] = sum(run.episodes_cut for run in each)
    is_cut = any(run.cut_short for run in each)
    return dataclasses.replace(first, out=out, cut_short=is_cut, roles=dict(runs), **counts)
