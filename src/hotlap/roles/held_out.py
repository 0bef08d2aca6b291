"""Metrics of a model on held-out episodes of a dataset. None of them is a measured return."""

from typing import Any, cast

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Replay
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.roles.actor import Actor
from hotlap.roles.cloning import nearness
from hotlap.roles.datasets import transitions
from hotlap.roles.state import Packs
from hotlap.spaces.spec import Spec

_BATCHES = 8


class HeldOut:
    """Evaluates the same few batches each time, and the first and last step of every episode."""

    def __init__(
        self,
        algo: Algorithm,
        spec: Spec,
        model: Any,
        dataset: Demonstrations,
        episodes: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._actor, self._spec, self._dataset = Actor(algo, model, rng), spec, dataset
        self._data = data = cast(Replay, algo.data())
        self._numbers = rng.permutation(dataset.numbers(episodes))[: _BATCHES * data.batch_size]
        self._first, lengths = dataset.starts[episodes], dataset.lengths[episodes]
        self._last, whole = self._first + lengths - 1, list(dataset.episodes(episodes))
        returns = [x.reward @ data.gamma ** np.arange(len(x.reward)) for x in whole]
        self._returns = np.array(returns)
        self._rest = np.where([x.terminated for x in whole], 0, data.gamma**lengths)

    def metrics(self, weights: Packs) -> dict[str, float]:
        """Where a time limit cut an episode, the value of what would have followed is added."""
        self._actor.use(weights)
        steps, first, last = map(self._look, (self._numbers, self._first, self._last))
        return nearness(self._spec, steps["choice"], self._dataset.action[self._numbers]) | {
            "td_error": float(np.abs(steps["td_error"]).mean()),
            "start_value": float(first["value"].mean()),
            "logged_return": float((self._returns + self._rest * last["later"]).mean()),
        }

    def _look(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """In batches of one size, so that each program is compiled once."""
        ask, size, found = self._actor.ask, self._data.batch_size, []
        for batch in np.resize(numbers, (-(-len(numbers) // size), size)):
            x = transitions(self._dataset, batch, self._data)
            later = np.array(ask("value", x.next_observation, x.next_mask, None))
            found.append(
                {
                    "choice": np.array(ask("act", x.observation, x.mask, None, None)[0]),
                    "value": np.array(ask("value", x.observation, x.mask, None)),
                    "later": later,
                    "td_error": x.reward
                    + x.discount * later
                    - ask("q_values", x.observation, x.action),
                }
            )
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(numbers)], *found)
