"""`hotlap.train`."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hotlap.api import curriculum
from hotlap.api.code import AlgoLike, NetworkLike
from hotlap.api.plan import make_plan
from hotlap.api.session import Run, Session
from hotlap.core.errors import UsageError
from hotlap.envs.source import EnvLike
from hotlap.runs import config as configs
from hotlap.runs.folder import PathLike, RunFolder


def train(
    env: EnvLike | Sequence[EnvLike] | None = None,
    algo: AlgoLike | None = None,
    *,
    runner: str | None = None,
    steps: int | float | str | None = None,
    seed: int | str | None = None,
    envs: int | str | None = None,
    workers: int | str | None = None,
    address: str | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    eval_env_args: Mapping[str, Any] | None = None,
    metrics: str | Sequence[str] | None = None,
    backend: str | None = None,
    network: NetworkLike | None = None,
    init_from: PathLike | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train a policy, and keep it in a new run folder.

    `env` is a Gymnasium id, a class, a factory or a vector environment. `algo` as a name takes
    the environment's preset; as an object it is used as given. Any setting of the algorithm or
    the run can be a keyword or an entry of `set`. Defaults give way to the preset, that to the
    `config` file, and that to the arguments. `address` is that of a Ray cluster to train on.

    A list of environments is a curriculum: a run for each, from the weights of the one before.

    Raises `UsageError`, before any folder is made, for input that cannot be obeyed.
    """
    started = time.perf_counter()
    if address and "runner" not in (set or {}):
        runner = runner or "ray"
    flags = {"runner": runner, "steps": steps, "seed": seed, "envs": envs, "workers": workers}
    flags |= {"backend": backend, "device": device}
    settings = merge_settings({**flags, "metrics": metrics}, set, settings)
    stages = list(env) if isinstance(env, Sequence) and not isinstance(env, str) else None
    if stages == []:
        raise UsageError("The list of environments is empty. Name at least one.")
    file = configs.read(Path(config).expanduser()) if config else configs.Config()
    home = Path(config).expanduser().parent if config else None
    plan = make_plan(
        file,
        home if home and (home / "checkpoints").is_dir() else None,
        env=stages[0] if stages else env,  # type: ignore[arg-type]
        algo=algo,
        network=network,
        preset=preset,
        settings=settings,
        env_args=env_args,
        eval_env_args=eval_env_args,
    )
    if stages:
        curriculum.require_alike(plan, stages)
        return curriculum.start(
            train, stages, out, algo=algo, address=address, preset=preset, config=config,
            set=settings, env_args=env_args, eval_env_args=eval_env_args, network=network,
            init_from=init_from, quiet=quiet,
        )  # fmt: skip
    if out is not None:
        RunFolder(out).require_free()
    parent = RunFolder.existing(init_from) if init_from else None
    weights = parent.checkpoints.open() if parent else None

    with contextlib.ExitStack() as stack:
        session = Session(plan, address, stack, quiet)
        plan = session.plan
        if parent:
            require_same_meaning(parent, session)
        spans = dict.fromkeys(plan.algo.rates(), (0, plan.run.steps))
        session.prepare(spans, weights, 0)
        record = configs.Record(
            spec=session.spec,
            spans=spans,
            platform=session.platform(),
            init_from=str(weights.path.resolve()) if weights else None,
        )
        name = f"{plan.source.label}-{type(plan.algo).__name__}"
        folder = RunFolder.unused(name) if out is None else RunFolder(out)
        if out is None or not folder.path.exists():
            stack.callback(folder.remove_if_empty)
        stack.enter_context(folder.created())
        configs.write_run(folder.config, session.plan.as_config(), record)
        return session.run(folder, started)


def merge_settings(flags: Mapping[str, Any], *tables: Mapping[str, Any] | None) -> dict[str, Any]:
    """The flags that were given, and the settings. None may be given twice."""
    merged = {name: value for name, value in flags.items() if value is not None}
    for table in tables:
        for name, value in (table or {}).items():
            if name in merged and merged[name] != value:
                raise UsageError(
                    f"{name} is given twice: {merged[name]!r} and {value!r}. Keep one."
                )
            merged[name] = value
    return merged


def require_same_meaning(parent: RunFolder, session: Session) -> None:
    """Refuse weights that have the right shapes, but would compute something else here."""
    config, record = configs.read_run(parent.config)
    record.spec.require(session.spec, str(parent.path), session.plan.source.label)
    plan = session.plan
    ours, theirs = plan.algo.as_dict(), config.settings
    if theirs.get("activation_fn") != ours.get("activation_fn"):
        raise UsageError(
            f"The weights of {parent.path} need their own activation. "
            f"Add --set activation_fn={theirs.get('activation_fn')}."
        )
    if theirs.get("log_std_init") != ours.get("log_std_init"):
        plan.algo.refuse_unused(plan.given, "log_std_init", "on weights from --init-from")
