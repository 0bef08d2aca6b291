"""An environment's whole state within an episode: its own, its wrappers' and its generators'."""

import collections
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from hotlap.core import seeds
from hotlap.core.errors import UsageError
from hotlap.envs.episodes import RunningEpisode
from hotlap.envs.kinds import layers
from hotlap.envs.local import generator_places

_DATA = int | float | str | tuple | list | set | dict | collections.deque | np.generic | np.ndarray
"""The types of a wrapper's episode state, such as a time limit's count or a stack of frames."""
_OF_GYMNASIUM = "_saved_kwargs", "_metadata", "_cached_spec", "_action_space", "_observation_space"


def save(env: gym.Env, episode: RunningEpisode) -> bytes:
    """The state as bytes, which the environment cannot change later."""
    data = [
        {k: x for k, x in own.items() if isinstance(x, _DATA | None) and k not in _OF_GYMNASIUM}
        for own in _attributes_of_wrappers(env)
    ]
    whole = env.get_wrapper_attr("get_state")(), data, _randomness(env), episode
    try:
        return pickle.dumps(whole, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The search cannot pickle get_state(), info or a wrapper's data: {error}."
        ) from None


def load(env: gym.Env, saved: bytes) -> RunningEpisode:
    """Call it after a reset with the episode's seed. The same actions then give the same steps."""
    state, data, randomness, episode = pickle.loads(saved)
    env.get_wrapper_attr("set_state")(state)
    for attributes, own in zip(_attributes_of_wrappers(env), data, strict=True):
        attributes.update(own)
    _set_randomness(env, randomness)
    return episode


@contextlib.contextmanager
def keeping_randomness(env: gym.Env) -> Iterator[None]:
    """Restore the generators afterwards, so that episodes from one saved state still differ."""
    randomness = _randomness(env)
    yield
    _set_randomness(env, randomness)


def _attributes_of_wrappers(env: gym.Env) -> list[dict[str, Any]]:
    """They are looked up each time, since `set_state` may replace the wrappers' objects."""
    return [vars(layer) for layer in layers(env)[:-1] if not hasattr(layer, "set_state")]


def _generators(env: gym.Env) -> dict[str, Any]:
    others = {key: getattr(*place) for key, place in generator_places(env).items()}
    return {"": env.unwrapped.np_random, **others}


def _randomness(env: gym.Env) -> dict[str, Any]:
    return {key: seeds.state_of(generator) for key, generator in _generators(env).items()}


def _set_randomness(env: gym.Env, states: dict[str, Any]) -> None:
    for key, generator in _generators(env).items():
        if key in states:
            seeds.set_state(generator, states[key])
