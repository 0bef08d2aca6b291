"""The monitor of one role of a game. The roles are evaluated and saved together."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from hotlap.monitor.budget import Allowance
from hotlap.monitor.display import Display
from hotlap.monitor.evaluator import Evaluator
from hotlap.monitor.monitor import Monitor
from hotlap.monitor.selection import Selection
from hotlap.policy.episodes import OpponentPlayer, Player
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoleEvaluator(Evaluator):
    """Partners play with their weights of `step`, or their current ones. Rivals play at random.

    `policy_of` gives a role's policy at a step, or for None its current policy.
    """

    policy_of: Callable[[str, int | None], Policy]
    step: int | None = None
    has_trained_rivals: bool = False

    plays_a_match = 2

    def at(self, step: int) -> Self:
        return dataclasses.replace(self, step=step)

    def match(
        self, policy: Policy, scores: Scores, best: Policy, step: int, allowance: Allowance
    ) -> Scores:
        """Both policies play the same games against random play and against the current rivals.

        Each outcome says which of the two had the higher return in a game.
        """
        if True not in self.envs().other_roles.values():
            return super().match(policy, scores, best, step, allowance)

        def played(one: Policy, among: Self) -> Scores:
            trained = dataclasses.replace(among, has_trained_rivals=True)
            half = -(-allowance.episodes // 2), allowance.steps_each
            return among.score(one, *half).joined(trained.score(one, *half))

        own, theirs = played(policy, self), played(best, self.at(step))
        outcomes = np.sign(np.subtract(own.returns, theirs.returns)).astype(int).tolist()
        return dataclasses.replace(own.joined(theirs), outcomes=outcomes)

    def others(self, seed: int) -> Mapping[str, Player]:
        def player(role: str, is_rival: bool, place: int) -> Player:
            policy = self.policy_of(role, None if is_rival else self.step)
            return OpponentPlayer(policy, seed, self.run.eval_sample, 1, place)

        return {
            role: player(role, is_rival, place)
            for place, (role, is_rival) in enumerate(self.envs().other_roles.items())
            if self.has_trained_rivals or not is_rival
        }


class _Following(Selection):
    """Partners only work with the weights they trained beside, so they share one best step."""

    def __init__(self, leader: Selection) -> None:
        self._leader, self._settings, self._terms = leader, leader._settings, leader._terms
        self.first = None

    @property
    def best(self) -> Any:
        return self._leader.best

    @best.setter
    def best(self, _: Any) -> None:
        pass

    def consider(self, step: int, means: Mapping[str, float], match: Sequence[int] = ()) -> bool:
        return step == self.step


class RoleMonitor(Monitor):
    """Checkpoints are pruned only once every role has saved, so the roles always share a step."""

    follows = False

    def join(self, role: str, first: "RoleMonitor", leader: "RoleMonitor", quiet: bool) -> None:
        """`first` monitors the game's first role, and `leader` this team's first role."""
        self._display, self._stop = Display(self._settings.steps, quiet, role), first._stop
        if leader is not self:
            self._selection, self.follows = _Following(leader._selection), True

    @staticmethod
    def save_together(monitors: Sequence["RoleMonitor"]) -> None:
        """If one role has saved at this step, save all. Each keeps every role's best step."""
        if any(each._saved_at == each.history.step for each in monitors):
            for each in monitors:
                each._save()
            chosen = [x for each in monitors for x in (each._selection.step, each._selection.first)]
            for each in monitors:
                Monitor._prune(each, *chosen)

    def _prune(self, *others: int | None) -> None:
        pass

    def _match(self, policy: Policy, scores: Scores, allowance: Allowance) -> list[int]:
        return [] if self.follows else super()._match(policy, scores, allowance)
