"""Playing whole episodes, with a policy, the user's function or random actions."""

import abc
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotlap.core.errors import UsageError, no_exit
from hotlap.core.seeds import generator
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode, Metric
from hotlap.envs.observations import BadData
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores
from hotlap.roles.actor import Actor

DEFAULT_CAP = 10_000
"""The steps after which an episode is cut, in an environment with no known time limit."""


class Player(abc.ABC):
    def begin(self, envs: Envs) -> None:  # noqa: B027
        """Every environment has just been reset."""

    @abc.abstractmethod
    def step(self, envs: Envs, playing: np.ndarray) -> Step:
        """Step every environment. Only the actions of those that are `playing` matter."""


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
            for episode in player.step(envs, playing).episodes:
                episodes[first + episode.env] = episode
                playing[episode.env] = False
            watch(envs)
            if not playing.any():
                break
        for episode in envs.unfinished():
            episodes[first + episode.env] = episode
            cut.append(first + episode.env)
    return Scores.of([episodes[index] for index in range(len(seeds))], metrics, cut)


class PolicyPlayer(Player):
    """It leaves the policy's own memory alone."""

    def __init__(self, policy: Policy, seed: int, sample: bool) -> None:
        self._policy, self._rng = policy, generator(seed, "evaluate")
        self._rates = policy.algo.final_rates() if sample else None

    def begin(self, envs: Envs) -> None:
        self._policy.spec.require(envs.spec, "the policy", envs.name)
        self._actor = Actor(self._policy.algo, self._policy._model, self._rng, envs.size)

    def step(self, envs: Envs, playing: np.ndarray) -> Step:
        actions = self._actor.act(envs.observation, envs.mask, self._rates)
        self._actor.observe(step := envs.step(envs.spec.actions.decode(actions)))
        return step


class RandomPlayer(Player):
    """Uniform over the legal actions, or over the limits of continuous ones."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def step(self, envs: Envs, playing: np.ndarray) -> Step:
        return envs.step(envs.random_actions(self._rng))


class FunctionPlayer(Player):
    """Calls `function(observation)`, with `mask=` too if it has a parameter of that name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_mask = "mask" in inspect.signature(function).parameters
        self._rng = np.random.default_rng(0)

    def step(self, envs: Envs, playing: np.ndarray) -> Step:
        space = envs.spec.actions
        # A vector environment steps its finished members too, and they need a legal action.
        actions = envs.random_actions(self._rng)
        observations = envs.native_observations()
        for row in np.flatnonzero(playing):
            mask = None if envs.mask is None else envs.mask[row].copy()
            extra = {"mask": mask} if self._takes_mask else {}
            with no_exit("The function that plays"):
                action = self._function(observations[row], **extra)
            try:
                actions[row] = space.check(action)
            except BadData as error:
                name = getattr(self._function, "__name__", "the function")
                raise UsageError(f"From {name}, {error}.") from None
        return envs.step(actions)
