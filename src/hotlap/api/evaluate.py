"""`hotlap.evaluate`."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hotlap.api.eval_roles import role_of, roles_in
from hotlap.api.eval_setup import EvalSetup, OpponentLike, PolicyLike, as_policy, open_stored
from hotlap.api.load import load
from hotlap.config import code
from hotlap.core import paths, terminal
from hotlap.core.errors import UsageError, choose
from hotlap.core.settings import declared
from hotlap.envs.source import EnvLike
from hotlap.envs.wrappers import WrapperLike
from hotlap.launch.entry import public
from hotlap.policy.comparison import TOO_FEW, Comparison, Contender
from hotlap.runs import config as configs
from hotlap.runs import curves, files
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series

_LIMITS = "max_episode_steps", "eval_max_steps", "eval_max_repeats"


@public
def evaluate(
    policy: PolicyLike | Sequence[PolicyLike],
    env: EnvLike | None = None,
    *,
    episodes: int | str = 20,
    seed: int | str = 0,
    sample: bool | None = None,
    baseline: PolicyLike | None = None,
    opponent: OpponentLike | None = None,
    role: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    wrapper: WrapperLike | None = None,
    wrapper_args: Mapping[str, Any] | None = None,
    metrics: str | Sequence[str] | None = None,
    max_episode_steps: int | str | None = None,
    eval_max_steps: int | str | None = None,
    eval_max_repeats: int | str | None = None,
    max_entities: int | str | None = None,
    checkpoint: str | int | None = None,
    algo: code.AlgoLike | None = None,
    network: code.NetworkLike | None = None,
    device: str = "cpu",
    trust: bool = False,
) -> Any:
    """Play whole episodes. With one `seed`, episode i starts the same for every policy.

    `policy` is a Policy, an Agent or its file, a function of the observation, "random", or a run
    folder, which brings its own environment and evaluation settings, `sample` among them.
    `baseline` plays the same episodes: any of those, or "FILE.py:function". The result is `Scores`.
    With a list of policies, or a folder of seeds on either side, it is a `Comparison`.

    An episode is cut at `eval_max_steps`: by default the environment's time limit, or else 10,000.
    It is also cut after `eval_max_repeats` equal actions in a row, if that is given.

    In a game, `opponent` takes the other seats: a run folder, or anything that a baseline may be.
    `role` is the role to score. Without it, a run with roles gives a dict of results by role.

    A trained policy brings its wrappers and its `frame_stack`; `wrapper` replaces the wrappers.
    `max_entities` allows longer lists. `device` is where a run folder's policy runs. `trust` lets a
    run that you did not train import the environment and the wrappers that it names.
    """
    given, is_list = dict(locals()), isinstance(policy, list | tuple)
    named: list[Any] = [*policy] if is_list else [policy]  # type: ignore[misc]
    if not named:
        raise UsageError("The list of policies is empty. Name at least one.")
    if role is None and (roles := roles_in(named[0])):
        return {each: functools.partial(evaluate, **given)(role=each) for each in roles}
    named += [] if baseline is None else [baseline]
    folders = [_seeds_in(each, role) for each in named]
    groups = [seeds or [each] for each, seeds in zip(named, folders, strict=True)]
    titles = [_name(each, place) for place, each in enumerate(named)]
    names = [
        [str(paths.relative(seed)) for seed in seeds] or [title]
        for title, seeds in zip(titles, folders, strict=True)
    ]
    scores = iter(_play([*itertools.chain(*groups)], [*itertools.chain(*names)], given))
    if not (is_list or any(folders)):
        return dataclasses.replace(next(scores), baseline=next(scores, None))
    rows = [
        Contender(title, [next(scores) for _ in own], own)
        for title, own in zip(titles, names, strict=True)
    ]
    found = Comparison(rows) if baseline is None else Comparison(rows[:-1], rows[-1])
    if rows[1:] and not found.is_enough:
        terminal.say(TOO_FEW)
    return found


def _play(players: Sequence[Any], names: Sequence[str], given: Mapping[str, Any]) -> list[Any]:
    """Score each player: a run folder with its own setup, and any other with the first's."""
    first = EvalSetup(
        _arguments_for(players[0], given) if players[1:] else {**given, "policy": players[0]}
    )
    turns = [(first, first.subject)]
    for who in players[1:]:
        if _is_stored(who) and paths.anchored(who).is_file():  # An Agent's file has no environment.
            own_code = _arguments_for(who, given)
            opening = {name: own_code[name] for name in ("algo", "network", "device")}
            turns.append((first, load(who, **opening)))
        elif _is_stored(who):
            turns.append((own := EvalSetup(_arguments_for(who, given)), own.subject))
            _require_same_task(first, own, f"{_name(players[0], 0)} and {_name(who, 0)}")
        else:
            turns.append((first, as_policy(who)))
            first.player(turns[-1][1])  # Refuse an invalid player before any episode is played.
    if any(own.source.wrappers != first.source.wrappers for own, _ in turns):
        terminal.say("Their wrappers differ. If those change rewards, the returns do not compare.")
    scorers = [
        functools.partial(own.score, who, f"{name}: " if turns[1:] else "")
        for (own, who), name in zip(turns, names, strict=True)
    ]
    played = [(score(), own.opening_moves) for score, (own, _) in zip(scorers, turns, strict=True)]
    moves = max(opening for _, opening in played)  # If one game needs a random opening, all get it.
    for own, _ in turns:
        own.opening_moves = moves
    pairs = zip(scorers, played, strict=True)
    return [scores if had == moves else again() for again, (scores, had) in pairs]


def _arguments_for(who: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for one of several players. `algo` and `network` go to runs that need them."""
    if not _is_stored(who):
        return {**given, "policy": who}
    file = open_stored(who, given["role"])[1]
    needs = {"algo": file.algo not in code.ALGORITHMS, "network": file.network}
    return {**given, "policy": who} | {name: None for name in needs if not needs[name]}


def _require_same_task(first: EvalSetup, other: EvalSetup, both: str) -> None:
    """Refuse two runs on different tasks. A game's action set and image format may differ."""

    def terms(setup: EvalSetup) -> dict[str, Any]:
        source = setup.source
        about = declared(source.arguments) if source.arguments else {}
        free = {k: x for k, x in source.args.items() if not (k in about and about[k].fixed)}
        found = {f"--env-arg {k}": x for k, x in configs.stored_arguments(free).items()}
        limits = {f"--{name.replace('_', '-')}": getattr(setup.settings, name) for name in _LIMITS}
        return {"--env": source.name, "--role": role_of(setup.subject), **found, **limits}

    mine, theirs = terms(first), terms(other)
    for flag in (flag for flag in mine | theirs if mine.get(flag) != theirs.get(flag)):
        raise UsageError(
            f"{both} would not play the same episodes: {flag} is {mine.get(flag, 'not given')} for "
            f"one, and {theirs.get(flag, 'not given')} for the other. Give that flag to set both."
        )


def _is_stored(who: Any) -> bool:
    if not isinstance(who, str):
        return isinstance(who, os.PathLike)
    return who != "random" and paths.anchored(who).exists()


def _seeds_in(who: Any, role: str | None) -> list[Any]:
    """The runs in a folder of seeds. Empty for anything else, such as a curriculum or a search."""
    if not _is_stored(who) or not (folder := RunFolder(who)).path.is_dir():
        return []
    if folder.config.exists() or (folder.path / files.STUDY).exists():
        return []
    if (series := Series.at(folder.path)) and (series.in_turn or series.roles):
        return []
    found = curves.find([folder.path])
    if role and (roles := {run.role: None for run in found if run.role}):
        found = [run for run in found if run.role == choose(str(role).strip(), roles, "role")]
    (*_, runs), *others = curves.grouped(found)
    if others:
        raise UsageError(
            f"{who} holds runs with different settings, such as {paths.relative(runs[0].path)} and "
            f"{paths.relative(others[0][2][0].path)}. Name each run, or each folder of seeds."
        )
    if len({run.seed for run in runs}) < len(runs):
        raise UsageError(f"Runs in {who} have the same seed. Name each run, or train with --seeds.")
    steps = {run.path: max(RunFolder(run.path).checkpoints.steps(), default=0) for run in runs}
    settings = configs.read_run(RunFolder(runs[0].path).config)[0].settings
    ends_early = any(settings.get(name, "none") != "none" for name in ("stop_at", "max_seconds"))
    least = min(steps, key=steps.__getitem__)
    if steps[least] < 0.9 * max(steps.values()) and not ends_early:
        raise UsageError(
            f"{paths.relative(least)} has taken {steps[least]:,} steps, and another seed "
            f"{max(steps.values()):,}. Resume it, or name the runs to compare."
        )
    return sorted(steps, key=lambda path: (len(path.name), path))


def _name(who: Any, place: int) -> str:
    if isinstance(who, str | os.PathLike):
        return os.fspath(who)
    return f"{getattr(who, '__name__', type(who).__name__)} {place}"
