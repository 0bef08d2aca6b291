"""How much evaluation a run can afford, where the user has not said how much there should be."""

from typing import NamedTuple

from hotlap.monitor.history import History
from hotlap.runs.settings import RunSettings

_SHARE = 10
"""Evaluations get one step for this many of training. The closing score gets as much again."""

_GROWTH = 4
"""Evaluation's episodes are taken to be at most this many times as long as training's."""

_WANTED, _LEAST_SHARE, _MOST_AT_THE_CLOSE = 5, 0.3, 100


class Allowance(NamedTuple):
    episodes: int
    steps_each: int


def during_the_run(
    run: RunSettings, history: History, longest: int, times: int, is_last: bool
) -> Allowance | None:
    """The allowance of the evaluation that is due, or None to skip it.

    `longest` is the most steps in an episode, and an evaluation plays its allowance `times` times.
    Every evaluation has as many episodes as the first, so that their scores compare. They are
    spread over the run, with steps reserved for the last. A clone, at step 0, is always evaluated,
    or training could make it worse unnoticed.
    """
    whole, most = run.steps // _SHARE // times, int(run.eval_episodes)
    spent = -(-history.eval_steps // times)
    length = min(longest, round(_GROWTH * history.episode_length) or longest)
    fitting = min(max(whole // (_WANTED * length), round(_LEAST_SHARE * most)), most)
    episodes = history.eval_episodes or fitting
    if is_last:
        left = whole - spent
        fits = history.eval_episodes > 0 and left >= episodes
    elif history.step:
        left = int((whole - episodes * length) * (history.step / run.steps)) - spent
        fits = left >= episodes * length
    else:
        return Allowance(episodes, longest)
    return Allowance(episodes, min(longest, left // episodes)) if fits else None


def at_the_close(steps: int, mean_length: float) -> int:
    """How many episodes the closing score can afford, after a run of these steps."""
    return min(int(steps / _SHARE / max(mean_length, 1)), _MOST_AT_THE_CLOSE)
