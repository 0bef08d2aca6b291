"""Training episodes that begin along the search's routes (after Salimans and Chen, 2018)."""

import collections
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hotlap.core import seeds
from hotlap.envs.local import Curriculum
from hotlap.search import states
from hotlap.search.simulator import Node, cell_of
from hotlap.spaces.spec import Spec

_STRIDE, _NEARLY_ALL = 0.1, 0.97
"""Fractions of a route: how far back each success moves the start, and what counts as its end."""
_RETRY_CHANCE, _MAX_REWIND = 0.75, 16


class Start(NamedTuple):
    """A saved state. `place` is its index among the starts of its route."""

    seed: int
    compressed: bytes
    place: int
    return_to_go: float


def add_progress(progress: dict[Hashable, float], route: Sequence[Node]) -> None:
    """Record for each cell the furthest fraction of a route at which it occurs."""
    for step, node in enumerate(route):
        progress[node.cell] = max(progress.get(node.cell, 0), step / (len(route) - 1))


class Starts:
    """The saved states of all the routes in one list. `before` maps a cell to its latest starts."""

    def __init__(self, spec: Spec, routes: Iterable[Sequence[Node]]) -> None:
        self.spec, self.every, self.routes = spec, list[Start](), list[range]()
        self.before = collections.defaultdict[Hashable, list[int]](list)
        self.progress = dict[Hashable, float]()
        for route in routes:
            add_progress(self.progress, route)
            first = len(self.every)
            for node in route:
                if node.state and node is not route[-1]:
                    return_to_go = route[-1].episode.score - node.episode.score
                    state, place = zlib.compress(node.state, 1), len(self.every) - first
                    self.every.append(Start(node.seed, state, place, return_to_go))
                self.before[node.cell].append(len(self.every) - 1)
            self.routes.append(range(first, len(self.every)))


class AlongRoutes(Curriculum):
    """Episodes begin near a route's end, and further back after each that reaches the end.

    After a failure, the next usually begins a little before the point where it left the routes.
    `progress` holds the fraction of a route to skip, and the index of the start to retry, or -1.
    """

    def __init__(self, starts: Starts, env: gym.Env) -> None:
        super().__init__(env)
        self._starts = starts

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        first = None
        if seed is not None:
            first = self.env.reset(seed=seed, options=options)
            self._rng, self.progress = np.random.default_rng([seed, 1]), [1 - _STRIDE, -1]
        self._start = start = self._starts.every[number := self._choose()]
        self._last, self._earned, self._reached = number, 0.0, 0.0
        if not start.place:
            return first or self.env.reset(options=options)
        with states.keeping_randomness(self.env), seeds.global_generators(start.seed):
            self.env.reset(seed=start.seed)
            episode = states.load(self.env, zlib.decompress(start.compressed))
        return episode.observation, dict(episode.info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        self._earned += np.asarray(reward).item()
        cell = cell_of(self._starts.spec, observation, info)
        if here := self._starts.before.get(cell):
            self._reached = self._starts.progress[cell]
            self._last = here[self._rng.integers(len(here))]
        if terminated or truncated:
            if self._reached >= _NEARLY_ALL or self._earned >= self._start.return_to_go > 0:
                self.progress = [max(self.progress[0] - _STRIDE, 0), -1]
            else:
                self.progress = [self.progress[0], self._last]
        return result

    def _choose(self) -> int:
        share, last, rng = self.progress[0], int(self.progress[1]), self._rng
        if last >= 0 and rng.random() < _RETRY_CHANCE:
            return last - min(int(rng.integers(_MAX_REWIND)), self._starts.every[last].place)
        route = self._starts.routes[rng.integers(len(self._starts.routes))]
        return route[int(max(share - _STRIDE * rng.random(), 0) * len(route))]
