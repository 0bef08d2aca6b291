"""The random generators that an environment and its wrappers hold, besides `np_random`."""

import random
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core import seeds

_KINDS = np.random.Generator, np.random.RandomState, random.Random


class Generators:
    """Those that are attributes now. An environment may replace one with another later."""

    def __init__(self, env: gym.Env) -> None:
        layers = [env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        self._places = {
            f"{depth}.{name}": (layer, name)
            for depth, layer in enumerate(reversed(layers))
            for name, value in getattr(layer, "__dict__", {}).items()
            if isinstance(value, _KINDS) and name != "_np_random"
        }

    def save(self) -> dict[str, Any]:
        return {key: seeds.state_of(getattr(*place)) for key, place in self._places.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        for key in saved.keys() & self._places.keys():
            seeds.set_state(getattr(*self._places[key]), saved[key])
