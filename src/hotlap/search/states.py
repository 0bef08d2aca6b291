"""An environment's whole state: its own, that of the wrappers around it, and its generators'."""

import collections
import contextlib
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core import seeds
from hotlap.core.errors import UsageError
from hotlap.envs.episodes import RunningEpisode
from hotlap.envs.local import generator_places
from hotlap.envs.source import layers

_DATA = int, float, np.generic, np.ndarray, list, collections.deque
"""What a wrapper keeps of an episode, such as a time limit's count or a stack of frames."""


class SavedStates:
    """Of an environment that has been reset. A state is bytes, which it cannot change later."""

    def __init__(self, env: gym.Env) -> None:
        every = layers(env)
        depth = next(i for i, layer in enumerate(every) if hasattr(layer, "get_state"))
        self._wrappers, self._owner = every[:depth], every[depth]
        self._generators = [(env.unwrapped, "np_random"), *generator_places(env).values()]

    def save(self, episode: RunningEpisode) -> bytes:
        data = [{k: x for k, x in vars(w).items() if isinstance(x, _DATA)} for w in self._wrappers]
        whole = self._owner.get_state(), data, self._randomness(), episode
        try:
            return zlib.compress(pickle.dumps(whole, pickle.HIGHEST_PROTOCOL), 1)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"The search keeps copies of get_state() and info, and cannot pickle them: {error}."
            ) from None

    def load(self, saved: bytes) -> RunningEpisode:
        """The same actions then lead to the same steps."""
        state, data, randomness, episode = pickle.loads(zlib.decompress(saved))
        self._owner.set_state(state)
        for wrapper, own in zip(self._wrappers, data, strict=True):
            vars(wrapper).update(own)
        self._set_randomness(randomness)
        return episode

    @contextlib.contextmanager
    def keeping_randomness(self) -> Iterator[None]:
        """So that episodes from one state differ as the environment's own do."""
        randomness = self._randomness()
        yield
        self._set_randomness(randomness)

    def _randomness(self) -> list[Any]:
        return [seeds.state_of(getattr(*place)) for place in self._generators]

    def _set_randomness(self, states: list[Any]) -> None:
        for place, state in zip(self._generators, states, strict=True):
            seeds.set_state(getattr(*place), state)
