"""`hotlap.evaluate`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from hotlap.agents.episodes import FunctionPlayer, Player, PolicyPlayer, RandomPlayer, play
from hotlap.agents.policy import Policy
from hotlap.agents.scores import Scores
from hotlap.api import code, environments, plan
from hotlap.api.loading import load
from hotlap.core import seeds, terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.core.settings import Settings, setting
from hotlap.envs.episodes import parse_metrics
from hotlap.envs.source import EnvLike
from hotlap.runs import config as configs
from hotlap.runs.folder import PathLike, RunFolder
from hotlap.runs.settings import DISTRIBUTED

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Evaluation(Settings):
    episodes: int = setting(20, "Episodes to play.", minimum=1)
    seed: int = setting(0, "Chooses the episodes.", minimum=0)
    sample: bool = setting(False, "Sample the actions.")
    metrics: tuple[str, ...] = setting((), "Numbers from info.")
    envs: int = setting(environments.EPISODES_AT_ONCE, "Episodes at once.", minimum=1)
    workers: int = setting(0, "Processes that step them.", minimum=0)
    max_episode_steps: int | None = setting(None, "The environment's time limit.", minimum=1)
    eval_max_steps: int | None = setting(None, "The cap on an episode.", minimum=1)


def evaluate(
    policy: Policy | Function | Literal["random"] | PathLike,
    env: EnvLike | None = None,
    *,
    episodes: int | str = 20,
    seed: int | str = 0,
    sample: bool = False,
    baseline: Policy | Function | str | None = None,
    env_args: Mapping[str, Any] | None = None,
    metrics: str | Sequence[str] | None = None,
    max_episode_steps: int | str | None = None,
    eval_max_steps: int | str | None = None,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
) -> Scores:
    """Play whole episodes. With one `seed`, episode i starts the same for every policy.

    `policy` is a Policy, a function of the observation, "random", or a run folder, which brings
    its own environment and evaluation settings. `baseline` plays the same episodes: a policy,
    a function, "random" or "FILE.py:function". An episode is cut at `eval_max_steps`: by
    default the environment's time limit, or 10,000 steps if it has none.
    """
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
    subject: Any = load(folder.path, checkpoint, algo=algo, network=network) if folder else policy
    if sample and not isinstance(subject, Policy):
        raise UsageError("sample is for a trained policy. Leave it out.")

    inherited = ("envs", "workers", "max_episode_steps", "eval_max_steps")
    chosen = {name: file.settings[name] for name in inherited if name in file.settings}
    if file.settings.get("runner") in DISTRIBUTED or source.backend == "envpool":
        chosen.pop("workers", None)
    chosen["metrics"] = subject.metrics if isinstance(subject, Policy) else ()
    given: dict[str, Any] = {
        "episodes": episodes,
        "seed": seed,
        "sample": sample,
        "metrics": metrics,
    }
    given |= {"max_episode_steps": max_episode_steps, "eval_max_steps": eval_max_steps}
    settings = _Evaluation(**chosen | {k: v for k, v in given.items() if v is not None})
    source = dataclasses.replace(
        source, args=arguments, max_episode_steps=settings.max_episode_steps
    )

    def score(who: Policy | Function | str, player: Player) -> Scores:
        spec = next((p.spec for p in (who, subject) if isinstance(p, Policy)), None)
        # A function may keep a memory of its own, so it sees one episode at a time.
        size = 1 if isinstance(player, FunctionPlayer) else min(settings.episodes, settings.envs)
        wanted = parse_metrics(settings.metrics)
        episode_seeds = seeds.env_seeds(settings.seed, "test", settings.episodes)
        with environments.open_like(spec, source, size, wanted, settings.workers) as envs:
            scores = play(player, envs, episode_seeds, wanted, settings.eval_max_steps)
        if scores.cut:
            terminal.say(
                f"{len(scores.cut)} of {settings.episodes} episodes had not ended after "
                f"{max(scores.lengths):,} steps, and were cut there."
            )
        return scores

    rival = None if baseline is None else _player(baseline, settings)
    scores = score(subject, _player(subject, settings))
    if baseline is None or rival is None:
        return scores
    return dataclasses.replace(scores, baseline=score(baseline, rival))


def _player(who: Any, settings: _Evaluation) -> Player:
    if isinstance(who, Policy):
        rng = seeds.generator(settings.seed, "evaluate") if settings.sample else None
        return PolicyPlayer(who, rng)
    if who == "random":
        return RandomPlayer(seeds.generator(settings.seed, "baseline"))
    function = usercode.load(who) if isinstance(who, str) and ":" in who else who
    if not callable(function):
        raise UsageError(f"{who!r} cannot play. Give random, or FILE.py:function.")
    return FunctionPlayer(function)
