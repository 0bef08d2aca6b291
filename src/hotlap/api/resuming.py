"""`hotlap.resume`."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotlap.api import code, curriculum
from hotlap.api.plan import Plan, make_plan, split_settings
from hotlap.api.session import Run, Session
from hotlap.api.training import merge_settings, train
from hotlap.core import schedules, terminal
from hotlap.core.errors import UsageError
from hotlap.core.settings import declared
from hotlap.envs.source import EnvLike
from hotlap.runs import config as configs
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import PathLike, RunFolder
from hotlap.runs.logs import METRICS
from hotlap.runs.series import Series
from hotlap.runs.settings import RunSettings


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
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Go on from a run's last checkpoint, to its own length or to `steps` in total.

    Settings change from here on, and are recorded with their step. With `out`, a copy goes on
    and the run itself stays as it is. `env`, `algo` and `network` name the user's own code again.
    """
    started = time.perf_counter()
    changes = merge_settings({"steps": steps}, set, settings)
    if series := Series.at(RunFolder(run).path):
        return curriculum.go_on(
            train, resume, series, set=changes, out=out, address=address, env=env,
            env_args=env_args, eval_env_args=eval_env_args, algo=algo, network=network, quiet=quiet,
        )  # fmt: skip
    folder = RunFolder.existing(run)
    fork = None if out is None else RunFolder(out)
    if fork:
        fork.require_free()
        if fork.path.resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"A run cannot be copied into itself. Choose --out beside {run}.")

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as original:
        original.enter_context(folder.locked())
        file, record = configs.read_run(folder.config)
        checkpoint = _starting_point(folder)
        step = checkpoint.step if checkpoint else 0
        cls = code.recorded_class(algo, file)
        old_algo, old_run = split_settings(cls, file.settings)
        before = old_run.as_dict() | old_algo.as_dict()
        plan = make_plan(
            file,
            folder.path,
            env=env,
            algo=cls,
            network=network,
            preset="none",
            settings=changes,
            env_args=env_args,
            eval_env_args=eval_env_args,
        )
        plan = dataclasses.replace(plan, preset=file.preset or "none")
        _refuse_fixed(plan, before)
        session = Session(plan, address, stack, quiet)
        # The same command, repeated after each pre-emption, must not start a schedule again.
        rates = session.plan.algo.rates()
        kept = {
            name: span for name, span in record.spans.items() if rates.get(name) == before[name]
        }
        spans = _spans(session.plan, before["steps"], kept, step)
        record.spec.require(session.spec, str(folder.path), plan.source.label)
        if (record.spec.mask is None) != (session.spec.mask is None):
            raise UsageError(f"Only one of {folder.path} and {plan.source.label} has action masks.")
        monitor = session.prepare(spans, checkpoint or _first_weights(record), step)
        if checkpoint:
            monitor.restore(checkpoint)
        if doubts := session.doubts(record.platform):
            terminal.say(
                f"This may not repeat bit for bit what one run would: {'; '.join(doubts)}."
            )

        config = session.plan.as_config()
        made = _changes(dataclasses.replace(file, settings=before), config, step)
        record = dataclasses.replace(
            record, spans=spans, platform=session.platform(), changes=(*record.changes, *made)
        )
        if fork:
            stack.enter_context(fork.created())
            folder.copy_to(fork)
            original.close()
        target = fork or folder
        configs.write_run(target.config, config, record)
        if monitor.has_reached_target:
            terminal.say(f"The run has reached {plan.run.stop_at}. --set stop_at=none goes on.")
        elif step >= plan.run.steps:
            terminal.say(f"The run has taken all its {plan.run.steps:,} steps. --steps extends it.")
        return session.run(target, started)


def _starting_point(folder: RunFolder) -> Checkpoint | None:
    """None for a run that was killed before its first checkpoint, and so has learned nothing."""
    log = folder.path / METRICS
    if folder.checkpoints.steps() or (log.is_file() and log.stat().st_size):
        return folder.checkpoints.to_resume()
    return None


def _first_weights(record: configs.Record) -> Checkpoint | None:
    if record.init_from is None:
        return None
    path = Path(record.init_from)
    return RunFolder.existing(path.parent.parent).checkpoints.open(path.name)


def _refuse_fixed(plan: Plan, before: Mapping[str, Any]) -> None:
    about = declared(RunSettings) | declared(type(plan.algo))
    for name, value in plan.settings.items():
        # Where episodes always start anew, nothing that is saved depends on how many there are.
        free = name == "envs" and plan.run.is_distributed
        if about[name].fixed and value != before[name] and not free:
            raise UsageError(
                f"{name} cannot change from {before[name]} on resume: the saved state depends on "
                "it. Start a new run, with --init-from if the weights still fit."
            )


def _spans(
    plan: Plan, old_total: int, kept: Mapping[str, schedules.Span], step: int
) -> dict[str, schedules.Span]:
    """A schedule keeps the span that it was given. A new one runs from here to the end."""
    total = plan.run.steps
    if total < step and total != old_total:
        raise UsageError(f"--steps is the total, and the run is at step {step:,}. Give more.")
    new_spans = {}
    for name, rate in plan.algo.rates().items():
        new_spans[name] = span = kept.get(name, (step, total))
        if name in plan.algo.stalling() and total > span[1]:
            raise UsageError(
                f"{name} is {rate}, which is zero from step {span[1]:,} on: nothing would be "
                f"learned after that. Give another with --set {name}=VALUE."
            )
    return new_spans


def _changes(old: configs.Config, new: configs.Config, step: int) -> list[dict[str, Any]]:
    def flat(config: configs.Config) -> dict[str, Any]:
        values = {"env": config.env, **config.settings}
        for table in ("env_args", "eval_env_args"):
            stored = configs.stored_arguments(getattr(config, table))
            values |= {f"{table}.{key}": value for key, value in stored.items()}
        return values

    was = flat(old)
    return [
        {"step": step, "setting": name, "from": was.get(name), "to": value}
        for name, value in flat(new).items()
        if value != was.get(name) and name not in new.automatic
    ]
