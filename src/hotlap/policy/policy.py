"""A trained policy that takes the environment's own observations and returns its actions."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.compute.devices import Placement
from hotlap.core.errors import UsageError
from hotlap.envs.wrappers import Wrappers
from hotlap.nets.cells import masked_carry
from hotlap.nets.heads import for_actions
from hotlap.policy.inputs import read
from hotlap.roles.actor import Actor
from hotlap.spaces.spec import Spec
from hotlap.spaces.stacking import FrameStack


class Policy:
    """What `hotlap.load` returns.

    `act` plays one episode at a time and keeps its recurrent state. `act_batch` plays many, and
    leaves their states with the caller.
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
        wrappers: Wrappers | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.env_args, self.wrappers = env_args or {}, wrappers or Wrappers()
        self.algo, self.spec, self.metrics = algo, spec, metrics
        self._model, self._rates = model, algo.final_rates()
        self._carry_size = algo.carry_size(model)
        self._actor = Actor(algo, model, np.random.default_rng(seed), 1, placement)
        self._actors_by_spec: dict[Spec, Actor] = {}

    def stack_frames(self, env: gym.Env) -> gym.Env:
        """`env` with the `frame_stack` that the policy was trained with."""
        size, mask = self.spec.reading.frame_stack, self.spec.mask
        return FrameStack(env, size, mask.key if mask else "none") if size > 1 else env

    def reset(self) -> None:
        """Reset the recurrent state, for a new episode."""
        self._actor.reset()

    def act(self, observation: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for one observation: the best, or else one that is sampled."""
        spec, actor, inputs = self._one(observation, mask)
        action, self._actor.carry = actor.choose(*inputs, None if deterministic else self._rates)
        return spec.actions.first(spec.actions.decode(action))

    def value(self, observation: Any, mask: Any = None) -> float:
        """The expected discounted return, in the units of the training reward.

        DQN's value is that of its best legal action, so give it the mask unless the observation
        holds it.
        """
        _, actor, inputs = self._one(observation, mask, for_value=True)
        return float(actor.ask("value", *inputs)[0])

    def probabilities(self, observation: Any, mask: Any = None) -> np.ndarray:
        """The probability of each discrete choice. Several components are concatenated."""
        _, actor, inputs = self._one(observation, mask)
        return actor.ask("probabilities", *inputs)[0]

    def initial_state(self, n: int) -> np.ndarray:
        """The recurrent state of `n` new episodes, a row for each."""
        return np.zeros((n, self._carry_size), np.float32)

    def act_batch(
        self,
        observations: Any,
        state: np.ndarray | None = None,
        mask: Any = None,
        reset: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, np.ndarray]:
        """The actions and the next state of many episodes. `reset` marks those that begin.

        `observations` is a list of single ones, or is batched as a vector environment's are.
        So are the actions.
        """
        spec, batch, masks = read(self.spec, observations, mask, False, self.wrappers.names)
        size, rates = len(batch[0]), None if deterministic else self._rates
        state = np.array(np.zeros((size, 0)) if state is None else state, np.float32)
        if state.shape != (size, self._carry_size):
            raise UsageError(
                f"The state has shape {state.shape}, but there are {size} observations, "
                f"and each episode's state has {self._carry_size} numbers. "
                f"Start from policy.initial_state({size}), and keep a row for each episode."
            )
        if reset is not None:
            if np.shape(reset) != (size,):
                raise UsageError(f"reset must hold one flag for each of the {size} episodes.")
            state = masked_carry(state, ~np.asarray(reset, bool))
        inputs = batch, masks, state if self._carry_size else None
        # Pad to a power of two, so that a changing number of episodes compiles few programs.
        if extra := (1 << (size - 1).bit_length()) - size:
            inputs = jax.tree.map(lambda x: _pad(x, extra), inputs)
        actions, carry = self._actor_for(spec).choose(*inputs, rates)
        actions = spec.actions.batched(spec.actions.decode(actions[:size]))
        return actions, state if carry is None else carry[:size]

    def _one(self, observation: Any, mask: Any, for_value: bool = False) -> tuple[Spec, Any, Any]:
        masks = None if mask is None else [mask]
        spec, *inputs = read(self.spec, [observation], masks, for_value, self.wrappers.names)
        return spec, self._actor_for(spec), (*inputs, self._actor.carry)

    def _actor_for(self, spec: Spec) -> Actor:
        """An actor for each list capacity. All share the first's recurrent state and RNG."""
        if spec is self.spec:
            return self._actor
        if spec not in self._actors_by_spec:
            model = for_actions(self._model, spec.actions)
            self._actors_by_spec[spec] = self._new_actor(Actor, model, self._actor.rng, 1)
        return self._actors_by_spec[spec]

    def _new_actor(self, kind: type[Actor], model: Any, rng: np.random.Generator, size: int) -> Any:
        """A new actor with this policy's compiler and precision, whatever else uses its GPU."""
        return kind(self.algo, model, rng, size, self._actor.placement)


def _pad(x: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([x, np.ones((rows, *x.shape[1:]), x.dtype)])
