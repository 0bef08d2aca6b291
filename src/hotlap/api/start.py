"""From a plan to a new run."""

import contextlib
from typing import NamedTuple, Self

from hotlap.api.plan import Plan
from hotlap.api.session import LaunchOptions, Run, Session
from hotlap.core.errors import UsageError
from hotlap.runs import config as configs
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.folder import PathLike, RunFolder


class Origin(NamedTuple):
    """The run that `--init-from` names, read whole, so that it can go to another machine."""

    name: str
    config: configs.Config
    record: configs.Record
    weights: Checkpoint
    recorded_as: str

    @classmethod
    def of(cls, run: PathLike, checkpoint: str | None = None) -> Self:
        folder = RunFolder.existing(run)
        weights = folder.checkpoints.open(checkpoint)
        config, record = configs.read_run(folder.config)
        return cls(str(folder.path), config, record, weights, str(weights.path.resolve()))

    @classmethod
    def recorded_in(cls, record: configs.Record) -> Self | None:
        if record.init_from is None:
            return None
        path = RunFolder(record.init_from).path
        return cls.of(path.parent.parent, path.name)

    def require_same_meaning(self, session: Session) -> None:
        """Refuse weights that have the right shapes, but would compute something else here."""
        plan = session.plan
        self.record.spec.require(session.spec, self.name, plan.source.label)
        ours, theirs = plan.algo.as_dict(), self.config.settings
        if theirs.get("activation_fn") != ours.get("activation_fn"):
            raise UsageError(
                f"The weights of {self.name} need their own activation. "
                f"Add --set activation_fn={theirs.get('activation_fn')}."
            )
        if theirs.get("log_std_init") != ours.get("log_std_init"):
            plan.algo.refuse_unused(plan.given, "log_std_init", "on weights from --init-from")


def begin(
    plan: Plan, origin: Origin | None, launch: LaunchOptions, out: PathLike | None, started: float
) -> Run:
    with contextlib.ExitStack() as stack:
        session = Session(plan, launch, stack)
        plan = session.plan
        if origin:
            origin.require_same_meaning(session)
        spans = dict.fromkeys(plan.algo.rates(), (0, plan.run.steps))
        session.prepare(spans, origin.weights if origin else None, 0)
        record = configs.Record(
            spec=session.spec,
            spans=spans,
            platform=session.platform(),
            init_from=origin.recorded_as if origin else None,
        )
        folder = stack.enter_context(RunFolder.new(out, plan.title))
        configs.write_run(folder.config, session.plan.as_config(), record)
        return session.run(folder, started)
