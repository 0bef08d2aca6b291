"""What an environment does under random play, as the trainer sees it."""

import dataclasses
import time
from collections.abc import Iterator

import numpy as np

from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode
from hotlap.envs.observations import Numbers

_MOST_STEPS = 20_000
_STEPS_TO_COMPARE = 300


def wander(envs: Envs, seed: int, seconds: float, most: int) -> Iterator[Step]:
    """Random legal actions, which follow from the seed."""
    rng, deadline = np.random.default_rng(seed), time.perf_counter() + seconds
    for _ in range(most):
        yield envs.step(envs.random_actions(rng))
        if time.perf_counter() > deadline:
            return


@dataclasses.dataclass
class Survey:
    seconds: float = 0.0
    rewards: list[float] = dataclasses.field(default_factory=list)
    episodes: list[Episode] = dataclasses.field(default_factory=list)
    truncated: int = 0
    legal_share: list[float] = dataclasses.field(default_factory=list)
    largest_number: float = 0.0
    """In an observation, apart from images and categories."""
    observation_changes: bool = False

    @classmethod
    def of(cls, envs: Envs, seconds: float) -> "Survey":
        survey, start = cls(), time.perf_counter()
        fields, first = envs.spec.observations.fields, envs.observation
        for step in wander(envs, 0, seconds, _MOST_STEPS):
            survey.seconds += time.perf_counter() - start
            survey.rewards += step.reward[step.valid].tolist()
            survey.episodes += step.episodes
            survey.truncated += int(np.count_nonzero(step.truncated & ~step.terminated))
            if step.mask is not None:
                survey.legal_share.append(float(step.mask.mean()))
            for field, was, now, after in zip(
                fields, first, step.observation, step.next_observation, strict=True
            ):
                survey.observation_changes |= bool((was != now).any() or (was != after).any())
                if isinstance(field, Numbers):
                    largest = float(np.abs(after.astype(float)).max())
                    survey.largest_number = max(survey.largest_number, largest)
            start = time.perf_counter()
        return survey


def repeats(envs: Envs, seeds: list[int], seconds: float) -> bool:
    """Whether one seed and the same actions give the same steps twice."""
    envs.reset(seeds)
    first = list(map(_digest, wander(envs, 1, seconds, _STEPS_TO_COMPARE)))
    envs.reset(seeds)
    return first == list(map(_digest, wander(envs, 1, np.inf, len(first))))


def _digest(step: Step) -> int:
    parts = *step.observation, *step.next_observation, step.reward, step.terminated, step.truncated
    return hash(tuple(part.tobytes() for part in parts))
