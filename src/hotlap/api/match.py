"""Who plays, and in what: all that `evaluate` and `play` have in common."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from hotlap.agents.episodes import FunctionPlayer, Player, PolicyPlayer, RandomPlayer
from hotlap.agents.policy import Policy
from hotlap.api import code, environments, plan
from hotlap.api.loading import load
from hotlap.core import seeds, usercode
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings, declared, setting
from hotlap.envs.base import Envs
from hotlap.envs.episodes import Metric, parse_metrics
from hotlap.envs.source import EnvLike
from hotlap.runs import config as configs
from hotlap.runs.folder import PathLike, RunFolder
from hotlap.runs.settings import DISTRIBUTED

Function = Callable[..., Any]
PolicyLike = Policy | Function | Literal["random"] | PathLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Terms(Settings):
    episodes: int = setting(20, "Episodes to play.", minimum=1)
    seed: int = setting(0, "Chooses the episodes.", minimum=0)
    sample: bool = setting(False, "Sample the actions.")
    metrics: tuple[str, ...] = setting((), "Numbers from info.")
    envs: int = setting(environments.EPISODES_AT_ONCE, "Episodes at once.", minimum=1)
    workers: int = setting(0, "Processes that step them.", minimum=0)
    max_episode_steps: int | None = setting(None, "The environment's time limit.", minimum=1)
    eval_max_steps: int | None = setting(None, "The cap on an episode.", minimum=1)


class Match:
    """A run folder brings its policy, its environment and its terms. `given` overrides those."""

    def __init__(
        self,
        policy: PolicyLike,
        env: EnvLike | None,
        env_args: Mapping[str, Any] | None,
        checkpoint: str | int | None,
        algo: code.AlgoLike | None,
        network: code.NetworkLike | None,
        **given: Any,
    ) -> None:
        file, folder = configs.Config(), None
        if isinstance(policy, str | os.PathLike) and policy != "random":
            folder = RunFolder.existing(policy)
            file, _ = configs.read_run(folder.config)
        elif checkpoint is not None or algo is not None or network is not None:
            raise UsageError("checkpoint, algo and network are for opening a run folder.")
        source = plan.source_of(env, file, folder.path if folder else None)
        if source.name == file.env:
            source = source.on_backend(file.settings["backend"])
        file = plan.for_source(file, source)
        arguments = plan.arguments({**file.env_args, **file.eval_env_args}, env_args, "--env-arg")
        self.subject: Any = policy
        if folder:
            self.subject = load(folder.path, checkpoint, algo=algo, network=network)
        elif isinstance(policy, Policy) and source.arguments:
            about = declared(source.arguments)
            own = {k: v for k, v in policy.env_args.items() if k in about and about[k].fixed}
            arguments = own | arguments
        if given.get("sample") and not isinstance(self.subject, Policy):
            raise UsageError("sample is for a trained policy. Leave it out.")

        inherited = ("envs", "workers", "max_episode_steps", "eval_max_steps")
        chosen = {name: file.settings[name] for name in inherited if name in file.settings}
        if file.settings.get("runner") in DISTRIBUTED or source.backend == "envpool":
            chosen.pop("workers", None)
        chosen["sample"] = file.settings.get("eval_sample", False)
        chosen["metrics"] = self.subject.metrics if isinstance(self.subject, Policy) else ()
        chosen |= {name: value for name, value in given.items() if value is not None}
        chosen["metrics"] = plan.metrics_of(source, chosen["metrics"])
        self.terms = Terms(**chosen)
        self.source = dataclasses.replace(
            source.with_args(arguments), max_episode_steps=self.terms.max_episode_steps
        )

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return parse_metrics(self.terms.metrics)

    def seeds(self, skip: int = 0) -> list[int]:
        return seeds.env_seeds(self.terms.seed, "test", self.terms.episodes, skip)

    def open(self, who: Any, size: int, renders: bool = False) -> Envs:
        spec = next((p.spec for p in (who, self.subject) if isinstance(p, Policy)), None)
        source = dataclasses.replace(self.source, renders=renders)
        workers = 0 if renders else self.terms.workers
        return environments.open_like(spec, source, size, self.metrics, workers)

    def player(self, who: Any) -> Player:
        terms = self.terms
        if isinstance(who, Policy):
            rng = seeds.generator(terms.seed, "evaluate") if terms.sample else None
            return PolicyPlayer(who, rng)
        if who == "random":
            return RandomPlayer(seeds.generator(terms.seed, "baseline"))
        function = usercode.load(who) if isinstance(who, str) and ":" in who else who
        if not callable(function):
            raise UsageError(f"{who!r} cannot play. Give random, or FILE.py:function.")
        return FunctionPlayer(function)
