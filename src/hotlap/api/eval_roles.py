"""Which players control a game's other roles while one role is evaluated or played."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hotlap.core import paths
from hotlap.core.errors import UsageError, choose
from hotlap.envs.base import Envs
from hotlap.policy.policy import Policy
from hotlap.runs.folder import RunFolder
from hotlap.runs.series import Series


def role_of(who: Any) -> str | None:
    return who.spec.reading.role if isinstance(who, Policy) else None


def roles_in(who: Any) -> list[str]:
    """The roles of a run that has several, or of a folder of such runs' seeds; else empty."""
    series = Series.at(paths.anchored(who)) if isinstance(who, str | os.PathLike) else None
    return series.roles or roles_in(series.begun[0]) if series and series.begun else []


def partners_of(
    policy: Policy, path: Path, checkpoint: Any, load: Callable[[Path, int], Policy]
) -> dict[str, Policy]:
    """The policies of the role's teammates, loaded from the sibling folders at the same step."""
    role, rules = role_of(policy), policy.spec.reading.game
    if not (role and rules and Series.with_roles(path)):
        return {}
    step = RunFolder.existing(path).checkpoints.open(checkpoint).step
    return {x: load(path.resolve().parent / x, step) for x in rules.team_of(role) if x != role}


def assign_roles(
    envs: Envs, who: Any, opponent: Any, partners: Mapping[str, Policy]
) -> tuple[Any, dict[str, Any]]:
    """The opponent for the role's own other seats, if any, and a player for each other role.

    The `opponent` takes the rivals' seats, or the partners' if there are no rivals. As a dict by
    role, it also takes those of any partner that is not among the `partners`.
    """
    named = opponent if isinstance(opponent, Mapping) else None
    if not (others := envs.other_roles):
        if named is not None:
            raise UsageError(f"The opponent has roles, and {envs.name} is played with one policy.")
        return opponent, {}
    own = str(envs.role)
    rivals = [role for role in others if others[role]] + [own] * envs.has_rivals_within
    offered = {} if opponent is None else dict.fromkeys(rivals or others, opponent)
    if named is not None:
        offered = {choose(str(role), [own, *others], "role"): x for role, x in named.items()}
        if not offered.keys() & {*rivals, *others}:
            raise UsageError(
                f"The opponent plays {own}, which is the role that is scored. "
                f"Score {' or '.join(others)}, with --role."
            )
    players: dict[str, Any] = dict.fromkeys(
        (role for role in others if others[role] or who == "random"), "random"
    )
    players |= {**offered, **partners} if rivals else {**partners, **offered}
    for role in (role for role in others if role not in players):
        raise UsageError(
            f"{own} has a partner, {role}, and there is no policy for it. Name the run that "
            f"holds both, with --role; or in Python give opponent={{{role!r}: ...}}."
        )
    return offered.get(own) if own in rivals else None, {role: players[role] for role in others}
