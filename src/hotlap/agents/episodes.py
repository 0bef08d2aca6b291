"""Playing whole episodes, with a policy, the user's function or random actions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hotlap.agents.policy import Policy
from hotlap.agents.scores import Scores
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.envs.episodes import Episode, Metric
from hotlap.envs.observations import BadData

DEFAULT_CAP = 10_000
"""The steps after which an episode is cut, in an environment with no known time limit."""


class Player(Protocol):
    def begin(self, envs: Envs) -> None:
        """Every environment has just been reset."""

    def choose(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        """An action for each environment. Only those that are `playing` matter."""


def play(
    player: Player,
    envs: Envs,
    seeds: Sequence[int],
    metrics: Sequence[Metric],
    cap: int | None,
    watch: Callable[[Envs], None] = lambda envs: None,
) -> Scores:
    """Play one episode for each seed. `watch` is called after each reset and each step.

    Each round gives every environment one episode, so short episodes are not over-counted.
    """
    episodes: dict[int, Episode] = {}
    cut = []
    for first in range(0, len(seeds), envs.size):
        round_seeds = seeds[first : first + envs.size]
        envs.reset(round_seeds)
        player.begin(envs)
        watch(envs)
        playing = np.arange(envs.size) < len(round_seeds)
        for _ in range(cap or envs.time_limit or DEFAULT_CAP):
            for episode in envs.step(player.choose(envs, playing)).episodes:
                episodes[first + episode.env] = episode
                playing[episode.env] = False
            watch(envs)
            if not playing.any():
                break
        for episode in envs.unfinished():
            episodes[first + episode.env] = episode
            cut.append(first + episode.env)
    return Scores.of([episodes[index] for index in range(len(seeds))], metrics, cut)


class PolicyPlayer:
    """Samples its actions if it has a generator. It leaves the policy's own memory alone."""

    def __init__(self, policy: Policy, rng: np.random.Generator | None) -> None:
        self._policy, self._rng = policy, rng

    def begin(self, envs: Envs) -> None:
        self._policy.spec.require(envs.spec, "the policy", envs.name)
        self._state = self._policy.initial_state(envs.size)

    def choose(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        choose = self._policy._choose
        actions, self._state = choose(envs.observation, envs.mask, self._state, self._rng)
        return actions


class RandomPlayer:
    """Uniform over the legal actions, or over the limits of continuous ones."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def begin(self, envs: Envs) -> None:
        pass

    def choose(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        actions = envs.spec.actions
        return actions.decode(actions.random(self._rng, envs.size, envs.mask))


class FunctionPlayer:
    """Calls `function(observation)`, with `mask=` too if it has a parameter of that name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_mask = "mask" in inspect.signature(function).parameters
        self._filler = RandomPlayer(np.random.default_rng(0))

    def begin(self, envs: Envs) -> None:
        pass

    def choose(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        space = envs.spec.actions
        # A vector environment steps its finished members too, and they need a legal action.
        actions = self._filler.choose(envs, playing)
        observations = envs.native_observations()
        for row in np.flatnonzero(playing):
            mask = None if envs.mask is None else envs.mask[row].copy()
            extra = {"mask": mask} if self._takes_mask else {}
            action = self._function(observations[row], **extra)
            try:
                actions[row] = space.check(action)
            except BadData as error:
                name = getattr(self._function, "__name__", "the function")
                raise UsageError(f"From {name}, {error}.") from None
        return actions
