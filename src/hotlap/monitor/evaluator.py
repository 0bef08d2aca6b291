"""Scoring a run's model, on environments that training does not use."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from hotlap.core.seeds import Purpose, env_seeds
from hotlap.envs.base import Envs
from hotlap.media.video import open_video
from hotlap.monitor import budget
from hotlap.monitor.budget import Allowance
from hotlap.monitor.history import History
from hotlap.policy.episodes import Cuts, Player, PolicyPlayer, play
from hotlap.policy.openings import RandomOpening, opening_moves
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores
from hotlap.runs.settings import RunSettings

_SEED_WITH_A_BUDGET = 4999
"""With a budget the closing score can help choose the best, so it avoids `eval`'s default seed."""


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """`envs` gives the evaluation environments, and `rendering` is the one for videos, if any.

    With `has_budget`, the size of an evaluation follows from the run's steps. With `plays_on`, the
    closing score has more episodes if they are cheap. `closing` chooses the seeds of that score.
    """

    run: RunSettings
    envs: Callable[[], Envs]
    rendering: Envs | None
    has_budget: bool
    plays_on: bool
    closing: Purpose = "test"

    plays_a_match = 1
    """The episodes of a match, as a multiple of an evaluation's."""

    def at(self, step: int) -> Self:
        """The evaluator for the weights of an earlier step."""
        return self

    def others(self, seed: int) -> Mapping[str, Player]:
        """The players of a game's other roles."""
        return {}

    @property
    def has_matches(self) -> bool:
        """Among rivals, the return against random play soon stops telling checkpoints apart."""
        return self.run.best_by == "return" and self.envs().has_rivals

    @property
    def longest(self) -> int:
        return Cuts(self.run.eval_max_steps, None).steps_in(self.envs())

    def allowance(self, history: History, is_last: bool) -> Allowance | None:
        """The allowance of the evaluation that is due, or None to skip it."""
        if self.has_budget:
            times = 1 + self.has_matches * self.plays_a_match
            return budget.during_the_run(self.run, history, self.longest, times, is_last)
        return Allowance(int(self.run.eval_episodes), self.longest)

    def score(self, policy: Policy, episodes: int, steps_each: int | None = None) -> Scores:
        """Play the episodes that choose the best checkpoint."""
        seeds = env_seeds(self.run.seed, "select", episodes)
        return self._play(policy, self.run.seed, self.envs(), seeds, steps_each)

    def match(
        self, policy: Policy, scores: Scores, best: Policy, step: int, allowance: Allowance
    ) -> Scores:
        """Play `policy` against the `best`, saved at `step`, with random openings.

        `scores` are the policy's last evaluation, whose game lengths set the length of the
        openings.
        """
        opening = opening_moves(scores)
        run, seeds = self.run, env_seeds(self.run.seed, "select", allowance.episodes)
        own, other = (
            RandomOpening(PolicyPlayer(x, run.seed, run.eval_sample, side), opening, run.seed, side)
            for side, x in enumerate((policy, best))
        )
        cuts = Cuts(allowance.steps_each, run.eval_max_repeats)
        return play(own, self.envs(), seeds, (), cuts, opponent=other, others=self.others(run.seed))

    def closing_score(self, policy: Policy, steps: int) -> Scores:
        """Score the final weights: on the first episodes of a seed of `eval`, unless in a trial."""
        envs, least = self.envs(), int(self.run.eval_episodes)
        seed = _SEED_WITH_A_BUDGET if self.has_budget else 0
        scores = self._play(policy, seed, envs, env_seeds(seed, self.closing, least))
        cheap = budget.at_the_close(steps, scores.means()["length"]) * self.plays_on
        if further := env_seeds(seed, self.closing, cheap - least, skip=least):
            return scores.joined(self._play(policy, seed + 1, envs, further))
        return scores

    def film(self, policy: Policy, stem: Path) -> None:
        """Record a video of the first evaluation episode."""
        if self.rendering is not None:
            first = env_seeds(self.run.seed, "select", 1)
            with open_video(stem.with_suffix(f".{self.run.record_best}")) as video:
                self._play(policy, self.run.seed, self.rendering, first, None, video.watch)

    def _play(
        self,
        policy: Policy,
        seed: int,
        envs: Envs,
        seeds: list[int],
        steps_each: int | None = None,
        watch: Any = None,
    ) -> Scores:
        player, run = PolicyPlayer(policy, seed, self.run.eval_sample), self.run
        cuts = Cuts(steps_each or run.eval_max_steps, run.eval_max_repeats)
        metrics = () if watch else run.episode_metrics
        return play(player, envs, seeds, metrics, cuts, watch, others=self.others(seed))
