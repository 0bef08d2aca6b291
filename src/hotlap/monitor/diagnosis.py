"""Warnings about the known ways in which a run fails. Each is given once, with a remedy."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hotlap import presets
from hotlap.algos.algorithm import Algorithm
from hotlap.core.terminal import number
from hotlap.envs.base import Envs
from hotlap.envs.episodes import Episode
from hotlap.monitor.runner import FIRST_EPISODES
from hotlap.policy.scores import Estimate
from hotlap.spaces.spec import Spec

_PATIENCE, _SHARE_OF_PATIENCE = 10_000, 0.2
_LARGE_OBSERVATION, _LARGE_VALUE = 1000, 100
_NATS_LOST = 2.5
"""The entropy lost per continuous dimension when its standard deviation falls to a twelfth."""

_ENOUGH_EPISODES, _ENOUGH_TO_BE_EQUAL = FIRST_EPISODES, 5
_ENOUGH_FOR_A_TREND = 5
_SECONDS_TO_JUDGE, _DOMINANT = 5, 0.7
_SPEED_REMEDIES = {
    "environment": "For a slow environment in Python, --workers N steps it on N cores.",
    "acting": "More --envs act in one batch.",
    "update": "Updates would take less time with {}narrower hidden layers.",
}
_FEWER_UPDATES = {"train_freq": "a higher train_freq, or ", "n_epochs": "fewer n_epochs, or "}


def for_equal_returns(envs: Envs, settings: Mapping[str, Any], algorithms: Iterable[str]) -> str:
    """The first remedy that fits and is not in use. `algorithms` are those that fit the spaces."""
    with_replay = (f"--algo {name}" for name in algorithms if name in ("dqn", "sac"))
    hindsight = iter(["--set her=true"]) if "her" in settings else with_replay
    if envs.spec.goals and not settings.get("her") and (flag := next(hindsight, None)):
        remedy = f"It has goals, so try hindsight replay, with {flag}."
    elif envs.can_save_state:
        remedy = "It can save its state, so try --imitate search."
    elif settings.get("exploration_bonus"):
        remedy = "Try a higher exploration_bonus, or more steps."
    else:
        algo = "" if "exploration_bonus" in settings else "--algo ppo "
        remedy = f"Try a bonus for novelty, with {algo}--set 'exploration_bonus=linear(0.1,0)'."
    return f"{remedy} Or reward progress towards the goal, or --imitate a rule that reaches it."


def _for_lost_entropy(settings: Mapping[str, Any]) -> str:
    match settings.get("ent_coef"):
        case None:
            return "Try a lower learning_rate."
        case "auto":
            return "Try a higher target_entropy, or a lower learning_rate."
        case 0:
            return "Try --set ent_coef=0.02, or a lower learning_rate."
    return "Try a higher ent_coef, or a lower learning_rate."


class Diagnosis:
    """Warnings about the whole run are given only if this process started it from new weights."""

    def __init__(
        self,
        algo: Algorithm,
        spec: Spec,
        steps: int,
        has_head_start: bool,
        preset: str = "none",
        for_equal_returns: str = "",
    ) -> None:
        self._preset, self._timed_steps, self._for_equal_returns = preset, 0, for_equal_returns
        self._settings, self._spec, self._is_whole = algo.as_dict(), spec, not has_head_start
        self._patience = max(min(_PATIENCE, steps), _SHARE_OF_PATIENCE * steps)
        self._gamma, self._warned = algo.data().gamma, set[str]()
        self._first, self._latest = list[float](), list[Episode]()
        self.evaluations, self.seconds = list[Estimate](), Counter[str]()
        self._first_entropy: float | None = None
        self._largest_return = self._largest_value = 0.0
        self._returns_vary = False

    def see(self, episodes: Sequence[Episode], extremes: Sequence[float] = ()) -> None:
        self._first += [x.score for x in episodes[: _ENOUGH_EPISODES - len(self._first)]]
        self._latest = [*self._latest, *episodes[-_ENOUGH_EPISODES:]][-_ENOUGH_EPISODES:]
        returns = [*extremes, *(episode.score for episode in episodes)]
        self._largest_return = max([self._largest_return, *map(abs, returns)])
        self._returns_vary = self._returns_vary or any(x != self._first[0] for x in returns)
        for episode in self._latest if self._gamma is not None else ():
            repeats = max(1 / max(1 - (self._gamma or 0), 1e-6) / max(episode.length, 1), 1)
            self._largest_value = max(self._largest_value, abs(episode.score) * repeats)

    def time(self, seconds: Mapping[str, float], steps: int) -> None:
        self.seconds.update(seconds)
        self._timed_steps += steps

    def real_value(self) -> float | None:
        """What Q should be near: a recent step's discounted return, assuming even rewards."""
        gamma, episodes = self._gamma, [x for x in self._latest if x.length]
        if gamma is None or not episodes:
            return None
        scores, lengths = np.array([(x.score, x.length) for x in episodes]).T
        if gamma == 1:
            return float((scores * (lengths + 1) / 2).sum() / lengths.sum())
        ahead = (lengths - gamma * (1 - gamma**lengths) / (1 - gamma)) / (1 - gamma)
        return float((scores / lengths * ahead).sum() / lengths.sum())

    def of_observations(self, batch: Sequence[np.ndarray]) -> Iterator[str]:
        for field, array in zip(self._spec.observations.fields, batch, strict=True):
            is_raw = array.dtype.kind == "f" and not self._settings.get("norm_obs", True)
            if is_raw and (size := float(np.abs(array).max())) > _LARGE_OBSERVATION:
                text = f"{field.name} reaches {number(size)}, and the networks read it unscaled."
                yield from self._once("scale", text, "Try --set norm_obs=true.")

    def of_row(self, step: int, row: Mapping[str, float]) -> Iterator[str]:
        is_enough = step >= self._patience and len(self._first) >= _ENOUGH_TO_BE_EQUAL
        if self._is_whole and is_enough and not self._returns_vary:
            text = (
                f"Every episode in {step:,} steps had a return of {number(self._first[0])}, "
                "so no action has looked better than another."
            )
            yield from self._once("reward", text, self._for_equal_returns)
        if self._is_whole and self._has_collapsed(row.get("train/entropy")) and self._is_stalled():
            text = "The policy's entropy is gone before its return has risen: it does not explore."
            yield from self._once("entropy", text, _for_lost_entropy(self._settings))
        q, bound = row.get("train/q", 0), max(10 * self._largest_value, _LARGE_VALUE)
        if self._gamma is not None and self._latest and abs(q) > bound:
            text = f"The values are diverging: Q is {number(q)}, "
            text += f"but the largest return so far is {number(self._largest_return)}."
            yield from self._once("values", text, "Try a lower learning_rate, or a lower gamma.")

    def at_the_end(self) -> Iterator[str]:
        """Dips during training are usual, so only the last evaluation is compared with the best."""
        if len(self.evaluations) > 1 and self._first:
            best, last, start = max(self.evaluations), self.evaluations[-1], np.mean(self._first)
            if last.high < best.low and best.mean - last.mean > (best.mean - start) / 2 > 0:
                yield (
                    f"Warning: The return ends at {number(last.mean)}, far below its best of "
                    f"{number(best.mean)}. The best checkpoint is kept. "
                    "Try a learning_rate that falls, as in linear(3e-4, 0)."
                )
        if (total := self.seconds.total()) > _SECONDS_TO_JUDGE:
            ((part, most),) = self.seconds.most_common(1)
            fewer = "".join(text for name, text in _FEWER_UPDATES.items() if name in self._settings)
            remedy = f" {_SPEED_REMEDIES[part].format(fewer)}" if most > _DOMINANT * total else ""
            if remedy and part == "environment" and self._preset != presets.SAMPLE_EFFICIENT:
                remedy += f" {presets.advice_on_steps(most / max(self._timed_steps, 1))}"
            yield f"{time_shares(self.seconds)}.{remedy}".rstrip()

    def of_last_step(self, step: int) -> Iterator[str]:
        """Say if the return still rises, by a rule that noise and a plateau seldom meet."""
        if len(found := self.evaluations) < 3:
            return
        third, second, last = found[-3:]
        rises = sorted(found)[-3:] == [third, second, last] and third.high < last.low
        if len(found) < _ENOUGH_FOR_A_TREND:  # So few are often in order by chance.
            rises = rises and third.high < second.low and second.high < last.low
        is_steep = last.mean - second.mean > (last.mean - found[0].mean) / 10
        # Returns that are all equal are usually the highest that there is.
        if rises and is_steep and last.low < last.high:
            means = ", ".join(number(each.mean) for each in (third, second, last))
            yield (
                f"The return was still rising at the end: {means}. Train with more --steps, "
                f"or go on with `hotlap resume RUN --steps {2 * step}`."
            )

    def _has_collapsed(self, entropy: float | None) -> bool:
        if entropy is None:
            return False
        if self._first_entropy is None:
            self._first_entropy = entropy
        first, dimensions = self._first_entropy, self._spec.actions.dimensions
        return entropy < (first - _NATS_LOST * dimensions if dimensions else first / 20)

    def _is_stalled(self) -> bool:
        scores = [episode.score for episode in self._latest]
        if len(scores) < _ENOUGH_EPISODES or any(x.outcome is not None for x in self._latest):
            return False
        error = math.sqrt((np.var(scores) + np.var(self._first)) / _ENOUGH_EPISODES)
        return bool(np.mean(scores) <= np.mean(self._first) + error)

    def _once(self, kind: str, text: str, remedy: str) -> Iterator[str]:
        if kind not in self._warned:
            self._warned.add(kind)
            yield f"Warning: {text} {remedy}"


def time_shares(seconds: Counter[str]) -> str:
    parts = [f"{name} {own / seconds.total():.0%}" for name, own in seconds.items() if own]
    return f"Time: {', '.join(parts)}" if parts else ""
