"""A trained policy, in the environment's own terms."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.core.errors import UsageError
from hotlap.envs.masks import read_mask
from hotlap.envs.observations import BadData, Observation
from hotlap.envs.spec import Spec
from hotlap.roles.actor import Actor


class Policy:
    """What `hotlap.load` returns.

    `act` plays one episode at a time and keeps its memory. `act_batch` plays many, and leaves
    their memory with the caller.
    """

    def __init__(
        self,
        algo: Algorithm,
        spec: Spec,
        model: Any,
        *,
        metrics: tuple[str, ...] = (),
        seed: int | None = None,
        env_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.env_args = env_args or {}
        self.algo, self.spec, self.metrics = algo, spec, metrics
        self._model, self._rates = model, algo.final_rates()
        self._carry_size = algo.carry_size(model)
        self._actor = Actor(algo, model, np.random.default_rng(seed))

    def reset(self) -> None:
        """Forget the episode so far."""
        self._actor.reset()

    def act(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation: the best, or else one that is sampled."""
        action = self._actor.act(
            *self._one(observation, mask), None if deterministic else self._rates
        )
        return self.spec.actions.first(self.spec.actions.decode(action))

    def value(self, observation: Any, mask: Any = None) -> float:
        """The expected discounted return, in the units of the training reward.

        DQN's is that of its best action, so give it the mask unless the observation holds it.
        """
        inputs = self._one(observation, mask, need_mask=False)
        return float(self._actor.ask("value", *inputs, self._actor.carry)[0])

    def probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        """The probability of each discrete choice. Those of several components are end to end."""
        inputs = self._one(observation, mask)
        return self._actor.ask("probabilities", *inputs, self._actor.carry)[0]

    def initial_state(self, n: int) -> np.ndarray:
        """The memory of `n` new episodes, a row for each."""
        return np.zeros((n, self._carry_size), np.float32)

    def act_batch(
        self,
        observations: Any,
        state: np.ndarray | None = None,
        mask: Any = None,
        reset: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions and the next state of many episodes. `reset` marks those that begin.

        `observations` is a list of single ones, or is batched as a vector environment's are.
        """
        batch = self._batch(observations)
        size = len(batch[0])
        state = np.zeros((size, 0)) if state is None else np.asarray(state)
        if state.shape != (size, self._carry_size):
            raise UsageError(
                f"The state has shape {state.shape}, but there are {size} observations, "
                f"and each episode's memory has {self._carry_size} numbers. "
                f"Start from policy.initial_state({size}), and keep a row for each episode."
            )
        if reset is not None:
            if np.shape(reset) != (size,):
                raise UsageError(f"reset must hold one flag for each of the {size} episodes.")
            state = np.where(np.asarray(reset, bool)[:, None], 0, state)
        masks = self._masks(batch, mask, need_mask=True)
        state = np.array(state, np.float32)
        noise = None if deterministic else self._actor.noise(self._rates, size)
        inputs = batch, masks, state if self._carry_size else None, noise
        # Only powers of two are compiled, however the number of episodes changes.
        if extra := (1 << (size - 1).bit_length()) - size:
            inputs = jax.tree.map(lambda x: _pad(x, extra), inputs)
        actions, carry = self._actor.ask("act", *inputs)
        return self.spec.actions.decode(actions[:size]), state if carry is None else carry[:size]

    def _one(
        self, observation: Any, mask: Any, need_mask: bool = True
    ) -> tuple[Observation, np.ndarray | None]:
        batch = self._batch([observation])
        return batch, self._masks(batch, None if mask is None else [mask], need_mask)

    def _batch(self, observations: Any) -> Observation:
        layout = self.spec.observations
        first = layout.fields[0]
        try:
            if isinstance(observations, list):
                batch = layout.stack(observations)
            else:
                sizes = np.shape(first.pick(observations))
                batch = layout.copy(observations, sizes[0] if sizes else 1)
            if fault := layout.first_non_finite(batch):
                raise BadData(fault[1])
        except BadData as error:
            raise UsageError(f"The policy reads {layout}, but the {error}.") from None
        return batch

    def _masks(self, batch: Observation, masks: Any, need_mask: bool) -> np.ndarray | None:
        spec, size = self.spec, len(batch[0])
        if masks is None and spec.mask and spec.mask.place == "observation":
            pairs = zip(spec.observations.fields, batch, strict=True)
            parts = [x for field, x in pairs if field.path[0] == spec.mask.key]
            # A terminal state's mask may allow nothing, and it still has a value.
            masks = list(zip(*parts, strict=True)) if need_mask or all(map(np.any, parts)) else None
        if masks is None:
            if spec.mask and need_mask:
                raise UsageError(
                    "This policy was trained with action masks, and needs one to act. "
                    f"Pass mask= with the environment's {spec.mask}."
                )
            return None
        if len(masks) != size:
            raise UsageError(f"There are {len(masks)} masks for {size} observations.")
        legal = np.zeros((size, sum(spec.actions.choices)), bool)
        for row, mask in enumerate(masks):
            try:
                legal[row] = read_mask(mask, spec.actions)
            except BadData as error:
                raise UsageError(f"For observation {row}, {error}.") from None
        return legal


def _pad(x: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([x, np.ones((rows, *x.shape[1:]), x.dtype)])
