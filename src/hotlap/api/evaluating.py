"""`hotlap.evaluate`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from hotlap.agents.episodes import FunctionPlayer, Player, play
from hotlap.agents.policy import Policy
from hotlap.agents.scores import Scores
from hotlap.api import code
from hotlap.api.match import Function, Match, PolicyLike
from hotlap.core import terminal
from hotlap.envs.source import EnvLike


def evaluate(
    policy: PolicyLike,
    env: EnvLike | None = None,
    *,
    episodes: int | str = 20,
    seed: int | str = 0,
    sample: bool | None = None,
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
    its own environment and evaluation settings, `sample` among them. `baseline` plays the same
    episodes: a policy, a function, "random" or "FILE.py:function". An episode is cut at
    `eval_max_steps`: by default the environment's time limit, or 10,000 steps if it has none.
    """
    given = {"episodes": episodes, "seed": seed, "sample": sample, "metrics": metrics}
    given |= {"max_episode_steps": max_episode_steps, "eval_max_steps": eval_max_steps}
    match = Match(policy, env, env_args, checkpoint, algo, network, **given)
    rival = None if baseline is None else match.player(baseline)
    scores = _score(match, match.subject, match.player(match.subject))
    if rival is None:
        return scores
    return dataclasses.replace(scores, baseline=_score(match, baseline, rival))


def _score(match: Match, who: Any, player: Player) -> Scores:
    terms = match.terms
    # A function may keep a memory of its own, so it sees one episode at a time.
    size = 1 if isinstance(player, FunctionPlayer) else min(terms.episodes, terms.envs)
    with match.open(who, size) as envs:
        scores = play(player, envs, match.seeds(), match.metrics, terms.eval_max_steps)
    if scores.cut:
        terminal.say(
            f"{len(scores.cut)} of {terms.episodes} episodes had not ended after "
            f"{max(scores.lengths):,} steps, and were cut there."
        )
    return scores
