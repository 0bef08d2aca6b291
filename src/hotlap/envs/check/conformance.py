"""Gymnasium's own checks of an environment, one by one, so that each fault is reported."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import env_checker, passive_env_checker

from hotlap.spaces import masks
from hotlap.spaces.spec import Spec

_SPACES = "Make the values and the declared space agree, in shape, type and limits."
_SEEDS = "Call super().reset(seed=seed) first in reset(), and draw only from self.np_random."
_STEPS = 50


def _some_steps(env: gym.Env) -> None:
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(_STEPS):
        _, _, terminated, truncated, _ = passive_env_checker.env_step_passive_checker(
            env, env.action_space.sample()
        )
        if terminated or truncated:
            env.reset()


_CHECKS: dict[Callable[[Any], object], str] = {
    passive_env_checker.env_reset_passive_checker: _SPACES,
    _some_steps: _SPACES,
    env_checker.check_reset_seed_determinism: _SEEDS,
    env_checker.check_step_determinism: _SEEDS,
}


class _LegalActions(gym.Wrapper):
    """Replaces each action with a legal one, since Gymnasium's checks ignore masks and picks."""

    def __init__(self, env: gym.Env, spec: Spec) -> None:
        super().__init__(env)
        self._own_spec = spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._last = self.env.reset(seed=seed, options=options)
        return self._last

    def step(self, action: Any) -> Any:
        actions, source = self._own_spec.actions, self._own_spec.mask
        seen, mask = self._own_spec.observations.stack(self._last[:1]), None
        if source:
            given = source.fetch(
                *self._last, lambda name: masks.of_attribute(self.env.get_wrapper_attr(name))
            )
            mask = self._own_spec.read_mask(given, seen, 0)[None]
        legal = self._own_spec.random(np.random.default_rng(0), seen, mask)
        result = self.env.step(actions.first(actions.decode(legal)))
        self._last = result[0], result[4]
        return result


def faults(env: gym.Env, spec: Spec) -> Iterator[tuple[str, str]]:
    """Each warning or error from Gymnasium's checks, with a remedy."""
    checked, reported = _LegalActions(env, spec) if spec.mask or spec.actions.picks else env, set()
    checked.reset(seed=0)  # As the trainer does first.
    for check, remedy in _CHECKS.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                check(checked)
                raised = []
            except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
                raised = [str(error) or f"{check.__name__} failed."]
        warned = [str(w.message) for w in caught if "WARN: " in str(w.message)]
        for text in (*warned, *raised):
            text = " ".join(re.sub(r"\x1b\[\d+m|WARN: ", "", text).split())[:300]
            if text not in reported:
                reported.add(text)
                yield text, remedy
