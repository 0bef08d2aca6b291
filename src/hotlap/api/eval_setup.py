"""What `evaluate` and `play` share: who plays, in which environment, and by what rules."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from hotlap.api.agent import Agent
from hotlap.api.eval_roles import assign_roles, partners_of, role_of, roles_in
from hotlap.api.load import load, require_role
from hotlap.config import arguments, trust
from hotlap.core import limits, paths, seeds, terminal, usercode
from hotlap.core.errors import UsageError
from hotlap.core.paths import PathLike
from hotlap.core.settings import counted, declared, tagged
from hotlap.envs.base import Envs, HasRoles
from hotlap.envs.copies import TooManyCopies
from hotlap.envs.source import Source
from hotlap.envs.wrappers import Wrappers
from hotlap.launch import environments
from hotlap.policy.episodes import (
    Cuts,
    FunctionPlayer,
    OpponentPlayer,
    Player,
    PolicyPlayer,
    RandomPlayer,
    play,
)
from hotlap.policy.openings import RandomOpening, opening_moves
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores
from hotlap.runs import agent_file
from hotlap.runs import config as configs
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series
from hotlap.runs.settings import RunSettings
from hotlap.spaces.reading import SpaceOptions

Function = Callable[..., Any]
PolicyLike = Policy | Agent | Function | Literal["random"] | PathLike
OpponentLike = PolicyLike | Mapping[str, PolicyLike]

_OF_THE_RUN = {"runner", "envs", "workers"} | tagged("score", RunSettings) - {"best_by"}
_EPISODES_AT_ONCE: Any = 10


class EvalSetup:
    """The policy, environment and settings of an evaluation: a run's own, overridden by `given`.

    `given` holds the arguments of `evaluate` or `play`, by name.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        policy, file, path = as_policy(given["policy"]), configs.Config(), None
        opening = {name: given[name] for name in ("checkpoint", "algo", "network")}
        if isinstance(policy, str | os.PathLike) and policy != "random":
            path, file = open_stored(policy, given["role"])
        elif any(value is not None for value in opening.values()):
            raise UsageError("checkpoint, algo and network are for opening a run folder.")
        if given["env"] is None and file.env is None:
            raise UsageError("Name an environment to play in, with --env (env= in Python).")
        source = trust.environment(given["env"], file, given["trust"])
        if source.name == file.env:
            source = arguments.on_backend(source, file.settings)
        file = arguments.for_source(file, source)
        recorded = {**file.env_args, **file.eval_env_args}
        self.subject: Any = policy
        self._role, self._partners = given["role"], dict[str, Policy]()
        if path:
            self.subject = load(path, device=given["device"], **opening)
            own_code = {name: given[name] for name in ("algo", "network", "device")}
            like = functools.partial(load, **own_code)
            self._partners = partners_of(self.subject, path, given["checkpoint"], like)
        elif isinstance(policy, Policy) and source.arguments:
            about = declared(source.arguments)
            recorded = {k: v for k, v in policy.env_args.items() if k in about and about[k].fixed}
        if isinstance(self.subject, Policy):
            require_role(self.subject.spec, self._role, str(path or "The policy"))
        source = arguments.applied(source, recorded, given["env_args"])
        self._trust, self._recorded = given["trust"], _wrappers_of(self.subject) or Wrappers()
        asked = given.get("wrapper"), given.get("wrapper_args")
        source = arguments.wrapped(source, self._recorded, *asked, self._trust)
        self.opponent = _load_opponents(given["opponent"], file, given)
        if isinstance(self.opponent, dict) and not roles_in(given["opponent"]):
            self._partners = {k: x for k, x in self._partners.items() if k not in self.opponent}
        self._opponents = (
            [*self.opponent.values()] if isinstance(self.opponent, dict) else [self.opponent]
        )
        if any(
            _wrappers_of(x) not in (None, self._recorded, source.wrappers) for x in self._opponents
        ):
            raise UsageError(
                "The opponent was trained with other wrappers, and both have to play in one game."
            )
        if given["sample"] and not isinstance(self.subject, Policy):
            raise UsageError("sample is for a trained policy. Leave it out.")

        chosen = {k: v for k, v in file.settings.items() if k in _OF_THE_RUN}
        chosen |= {"workers": 0} if source.backend == "envpool" else {}
        chosen["metrics"] = self.subject.metrics if isinstance(self.subject, Policy) else ()
        chosen |= RunSettings.among({**given, "eval_sample": given["sample"]})
        chosen["metrics"] = arguments.metrics_of(source, chosen["metrics"])
        self.settings = run = RunSettings(**{"envs": _EPISODES_AT_ONCE} | chosen)
        self.episodes = counted("episodes", given["episodes"], limits.COUNT)
        self.source = dataclasses.replace(source, max_episode_steps=run.max_episode_steps)
        self.opening_moves = 0

    def score(self, who: Any, prefix: str) -> Scores:
        run, scores = self.settings, self.play(who, self.player(who))
        count = f"{prefix}{len(scores.cut)} of {self.episodes} episodes"
        if scores.cut and run.eval_max_repeats:
            terminal.say(
                f"{count} were cut short, after {run.eval_max_repeats:,} equal actions in a row or "
                "at the cap on steps."
            )
        elif scores.cut:
            terminal.say(
                f"{count} had not ended after {max(scores.lengths):,} steps, and were cut there. "
                "--eval-max-steps changes that."
            )
        return scores

    def play(self, who: Any, player: Player, turn: int = 0, **watch: Any) -> Scores:
        """Each `turn` plays different episodes. With `watch=`, the environment is rendered."""
        run, given = self.settings, [self.player(x, 1) for x in self._opponents if x is not None]
        # A function may keep a state of its own, so it sees one episode at a time.
        has_function = any(isinstance(each, FunctionPlayer) for each in (player, *given))
        size = 1 if has_function or watch else min(self.episodes, run.envs)
        episodes = seeds.env_seeds(run.seed, "test", self.episodes, turn * self.episodes)
        cuts = Cuts(run.eval_max_steps, run.eval_max_repeats)

        def opening(one: Player, side: int) -> Player:
            moves = self.opening_moves
            return RandomOpening(one, moves, run.seed, side) if given and moves else one

        def once(envs: Envs) -> Scores:
            opponent, roles = assign_roles(envs, who, self.opponent, self._partners)
            rival = None if opponent is None else opening(self.player(opponent, 1), 1)
            others = {
                role: opening(self.player(each, 1, place), 2 + place)
                for place, (role, each) in enumerate(roles.items())
                if not (each == "random" and envs.other_roles[role])
            }
            seated = {"opponent": rival, "others": others, **watch}
            return play(opening(player, 0), envs, episodes, run.episode_metrics, cuts, **seated)

        with self._open(who, size, renders=bool(watch)) as envs:
            scores = once(envs)
            has_policy = any(isinstance(each, Policy) for each in (who, *self._opponents))
            may_vary = (
                given and envs.has_rivals and has_policy and who is self.subject and not watch
            )
            if not (may_vary and not self.opening_moves and envs.has_repeated_itself()):
                return scores
            self.opening_moves = opening_moves(scores)
            terminal.say("The players repeated the same games, so each now gets a random opening.")
            return once(envs)

    def _open(self, who: Any, size: int, renders: bool) -> Envs:
        run = self.settings
        spec = next((p.spec for p in (who, self.subject) if isinstance(p, Policy)), None)
        # A baseline is not limited to the range of actions in the policy's dataset.
        if spec and not isinstance(who, Policy):
            spec = dataclasses.replace(spec, reading=dataclasses.replace(spec.reading, logged=None))
        if run.max_entities != "auto":
            if spec is None:
                raise UsageError("max_entities is for a trained policy. Leave it out.")
            reading = dataclasses.replace(spec.reading, max_entities=run.max_entities)
            spec = dataclasses.replace(spec, reading=reading)
        source = dataclasses.replace(self._source_for(who), renders=renders)
        rest: Any = run.episode_metrics, 0 if renders else run.env_workers
        if spec is None:
            trained = (each.spec.reading for each in self._opponents if isinstance(each, Policy))
            like = next(trained, SpaceOptions(roles=("auto",)))
            rules = like.game if like.role else None
            rest = *rest, SpaceOptions(roles=like.roles, game=rules, role=self._role)
        try:
            return environments.open_like(spec, source, size, *rest)
        except HasRoles as found:
            roles = ", ".join(found.rules.roles)
            raise UsageError(
                f"{found.name} has the roles {roles}. Choose one with --role."
            ) from None
        except TooManyCopies:
            return environments.open_like(spec, source, 1, *rest)

    def _source_for(self, who: Any) -> Source:
        """The environment for a player. One that was trained with other wrappers gets those."""
        own = _wrappers_of(who)
        if own is None or own in (self._recorded, self.source.wrappers):
            return self.source
        terminal.say(
            "The two were trained with different wrappers, and each plays through its own. "
            "If those change the rewards, the returns cannot be compared."
        )
        bare = dataclasses.replace(self.source, wrappers=None)
        return arguments.wrapped(bare, own, None, None, self._trust)

    def player(self, who: Any, *branch: int) -> Player:
        settings = self.settings
        if isinstance(who, Policy):
            kind = OpponentPlayer if branch else PolicyPlayer
            return kind(who, settings.seed, settings.eval_sample, *branch)
        if who == "random":
            return RandomPlayer(seeds.generator(settings.seed, "baseline", *branch))
        function = usercode.load(who) if isinstance(who, str) and ":" in who else who
        if not callable(function):
            raise UsageError(f"{who!r} cannot play. Give random, or a run, or FILE.py:function.")
        return FunctionPlayer(function)


def _wrappers_of(who: Any) -> Wrappers | None:
    return who.wrappers if isinstance(who, Policy) else None


def as_policy(who: Any) -> Any:
    return who.policy if isinstance(who, Agent) else who


def open_stored(run: PathLike, role: str | None = None) -> tuple[Path, configs.Config]:
    """The path and the config of a run folder, or of an Agent's file."""
    if (path := paths.anchored(run)).is_file():
        return path, agent_file.read_config(path)
    folder = RunFolder.existing(run, role)
    return folder.path, configs.read_run(folder.config)[0]


def _load_opponents(opponent: Any, file: configs.Config, given: Mapping[str, Any]) -> Any:
    """Load the opponent, with the user's `algo` and `network` if it shares them with `file`.

    An opponent that has one role or several is returned as a dict of players by role.
    """
    series = isinstance(opponent, str | os.PathLike) and Series.at(paths.anchored(opponent))
    if series and series.roles:
        opponent = dict(zip(series.roles, series.folders, strict=True))
    if isinstance(opponent, Mapping):
        return {role: _load_opponent(each, file, given, role) for role, each in opponent.items()}
    one = _load_opponent(opponent, file, given, None)
    return {role_of(one): one} if role_of(one) else one


def _load_opponent(
    opponent: Any, file: configs.Config, given: Mapping[str, Any], role: str | None
) -> Any:
    if not isinstance(opponent, str | os.PathLike) or opponent == "random":
        return as_policy(opponent)
    if ":" in str(opponent) and not paths.anchored(opponent).exists():
        return opponent
    path, theirs = open_stored(opponent, role)
    shared = {k: given[k] for k in ("algo", "network") if getattr(theirs, k) == getattr(file, k)}
    checkpoint = given["checkpoint"] if given.get("is_own_opponent") else None
    return load(path, checkpoint, device=given["device"], **shared)
