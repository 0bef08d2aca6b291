"""The networks of every algorithm: an actor and its critics, each a torso with a head.

A carry holds the previous action if that is an input, and then the state of each recurrent cell.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from hotlap.nets.cells import Cell
from hotlap.nets.encoders import Encoder
from hotlap.nets.layers import Layers, one_hot, share_noise


class SequenceInfo(NamedTuple):
    """What a recurrent network needs to unroll over consecutive steps."""

    action: Any
    goes_on: Bool[Array, "time batch"]


class Torso(NamedTuple):
    """A network without its head. The fields are in the order in which they run."""

    encoder: Encoder
    cell: Cell | None
    hidden: Layers

    @property
    def state_size(self) -> int:
        return self.cell.state_size if self.cell else 0

    @property
    def previous_size(self) -> int:
        """The width of the previous action, which is joined to the encoder's output."""
        inputs = self.cell.input.weight.shape[0] if self.cell else self.hidden.inputs
        return inputs - self.encoder.size

    def __call__(
        self,
        observation: Any,
        extra: Sequence[Array] = (),
        noise: Any = None,
        state: Any = None,
        sequence: SequenceInfo | None = None,
    ) -> tuple[Array, Any, Any]:
        """Returns the features, the features of each entity that can be picked, and the next state.

        Only the cell runs step by step: an encoder's gradient is slow inside a loop.
        """
        encoder_noise, hidden_noise = share_noise(noise, [self.encoder, self.hidden])
        x, items = self.encoder(observation, encoder_noise)
        x = jnp.concatenate([x, *extra], axis=-1)
        if self.cell and sequence:
            x = self.cell.unroll(x, state, sequence.goes_on)
        elif self.cell:
            x = (state := self.cell(x, state))[:, : self.cell.size]
        return self.hidden(x, hidden_noise), items, state


class Branch(NamedTuple):
    """An actor or a critic. A critic with no torso reads the actor's."""

    torso: Any
    head: Any

    def __call__(self, observation: Any, *extra: Array) -> Array:
        """Only for a branch whose head is a plain layer."""
        return self.head(self.torso(observation, extra)[0])


class Outputs(NamedTuple):
    policy: Any
    value: Array
    states: list[Array]


class Networks(NamedTuple):
    """A Q-learner has no critic, as its head values the actions. TD3 and SAC have a pair."""

    actor: Any
    critic: Any

    @property
    def torsos(self) -> list[Torso]:
        return [branch.torso for branch in self if branch and branch.torso is not None]

    @property
    def carry_size(self) -> int:
        return self.actor.torso.previous_size + sum(torso.state_size for torso in self.torsos)

    def __call__(
        self,
        observation: Any,
        mask: Any,
        carry: Any,
        noise: Any = None,
        sequence: SequenceInfo | None = None,
    ) -> Outputs:
        """One step of a batch. With a `sequence`, all its steps, as one batch in order of time."""
        start = self.actor.torso.previous_size
        previous = [self._previous_actions(carry[:, :start], sequence)] if start else []
        torso_noise, head_noise = share_noise(noise, self.actor)
        results = []
        for torso in self.torsos:
            size = torso.state_size
            state = carry[:, start : (start := start + size)] if size else None
            results.append(torso(observation, previous, torso_noise, state, sequence))
        features, items, states = zip(*results, strict=True)
        legal = self.actor.head.actions.legal(observation, mask)
        policy = self.actor.head(features[0], legal, head_noise, items[0])
        value = self.critic.head(features[-1])[:, 0] if self.critic else policy.best_value()
        return Outputs(policy, value, [state for state in states if state is not None])

    def next_carry(self, outputs: Outputs, action: Array) -> Array | None:
        previous = [self.as_input(action)] if self.actor.torso.previous_size else []
        return jnp.concatenate([*previous, *outputs.states], axis=-1) if self.carry_size else None

    def _previous_actions(self, first: Array, sequence: SequenceInfo | None) -> Array:
        if sequence is None:
            return first
        later = self.as_input(sequence.action) * sequence.goes_on.reshape(-1, 1)
        return jnp.concatenate([first, later[: -len(first)]])

    def as_input(self, action: Array) -> Array:
        """An action as a network's input. A pick is left out: the list changes at each step."""
        actions = self.actor.head.actions
        count, parts = len(actions.choices), []
        if actions.unpicked:
            kept = [i for i in range(count) if (i,) != actions.picks[:1]]
            chosen = action[:, np.array(kept)] if actions.picks else action[:, :count]
            parts.append(one_hot(chosen, actions.unpicked))
        return jnp.concatenate(parts + [action[:, count:]] * bool(actions.dimensions), axis=-1)
