"""What an environment does under random play, as the trainer sees it."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hotlap.core.errors import RunError
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import COMMON, Episode
from hotlap.spaces.entities import LEAST_ROOM, ListTooLong
from hotlap.spaces.spec import Spec

_MOST_STEPS = 20_000
_STEPS_TO_COMPARE, _STEPS_TO_MEASURE = 300, 2000


def wander(envs: Envs, seed: int, seconds: float, most: int) -> Iterator[Step]:
    """Step with random legal actions, for at most `seconds` and `most` steps."""
    rng, deadline = np.random.default_rng(seed), time.perf_counter() + seconds
    for _ in range(most):
        yield envs.step(envs.random_actions(rng))
        if time.perf_counter() > deadline:
            return


class Lists(NamedTuple):
    """The most entities seen in each list under random play, and any error that ended the play."""

    longest: dict[int, int]
    error: Exception | None

    @classmethod
    def of(cls, envs: Envs) -> "Lists":
        longest = dict.fromkeys(envs.spec.observations.lists, 0)
        steps = wander(envs, 0, np.inf, -(-_STEPS_TO_MEASURE // envs.size))
        try:
            for seen in itertools.chain([envs.observation], (x.next_observation for x in steps)):
                for place, most in longest.items():
                    longest[place] = max(most, int(seen[place][..., 0].sum(1).max()))
        except Exception as error:
            return cls(longest, error)
        return cls(longest, None)

    def room(self, spec: Spec) -> int:
        """The room for `max_entities=auto`: twice the longest list that is not picked from."""
        if isinstance(self.error, ListTooLong):
            return self.error.room
        if self.error:
            raise self.error
        free = (n for place, n in self.longest.items() if not spec.observations.lists[place].picked)
        return max(2 * max(free), LEAST_ROOM)


@dataclasses.dataclass
class Survey:
    seconds: float = 0.0
    rewards: list[float] = dataclasses.field(default_factory=list)
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    truncated: int = 0
    legal_share: list[float] = dataclasses.field(default_factory=list)
    observation_changes: bool = False

    @classmethod
    def of(cls, envs: Envs, seconds: float) -> "Survey":
        survey, start = cls(), time.perf_counter()
        first = envs.observation
        for step in wander(envs, 0, seconds, _MOST_STEPS):
            survey.seconds += time.perf_counter() - start
            survey.rewards += step.reward[step.valid].tolist()
            survey.episodes += step.episodes
            survey.truncated += int(np.count_nonzero(step.truncated & ~step.terminated))
            if step.mask is not None:
                survey.legal_share.append(float(step.mask.mean()))
            for was, now, after in zip(first, step.observation, step.next_observation, strict=True):
                survey.observation_changes |= bool((was != now).any() or (was != after).any())
            start = time.perf_counter()
        if len(survey.blow_ups) > COMMON * (len(survey.episodes) + envs.size - 1):
            raise RunError(survey.blow_ups[0])
        return survey

    @property
    def blow_ups(self) -> list[str]:
        return [episode.blow_up for episode in self.episodes if episode.blow_up]


def repeats(envs: Envs, seeds: list[int], seconds: float) -> bool:
    """Whether one seed and the same actions give the same steps twice."""
    envs.reset(seeds)
    first = list(map(_digest, wander(envs, 1, seconds, _STEPS_TO_COMPARE)))
    envs.reset(seeds)
    return first == list(map(_digest, wander(envs, 1, np.inf, len(first))))


def _digest(step: Step) -> int:
    parts = *step.observation, *step.next_observation, step.reward, step.terminated, step.truncated
    return hash(tuple(part.tobytes() for part in parts))
