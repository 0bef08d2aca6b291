"""Recurrent cells. A state is one row of numbers, whose first `size` are the cell's output."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hotlap.nets.layers import Linear, orthogonal

State = Float[Array, "batch state"]


class Cell(eqx.Module):
    """The gates' input projection does not depend on the state, so it runs on all steps at once."""

    gates: ClassVar[int]
    parts: ClassVar[int]

    input: Linear
    recurrent: Any

    def __init__(self, rng: np.random.Generator, inputs: int, size: int) -> None:
        def blocks(rows: int) -> np.ndarray:
            return np.hstack([orthogonal(rng, rows, size, 1.0) for _ in range(self.gates)])

        # The first gate is the forget gate. Its bias starts at 1 (Jozefowicz et al., 2015).
        bias = (np.arange(self.gates * size) < size).astype(np.float32)
        self.input, self.recurrent = Linear(blocks(inputs), bias), blocks(size)

    @property
    def size(self) -> int:
        return self.recurrent.shape[0]

    @property
    def state_size(self) -> int:
        return self.parts * self.size

    @abc.abstractmethod
    def advance(self, from_input: Array, state: State) -> State: ...

    def __call__(self, x: Float[Array, "batch inputs"], state: State) -> State:
        return self.advance(self.input(x), state)

    def unroll(
        self, x: Float[Array, "time*batch inputs"], state: State, goes_on: Bool[Array, "time batch"]
    ) -> Float[Array, "time*batch size"]:
        """The outputs of consecutive steps. The state is zeroed after an episode's last step."""

        def step(state: State, now: tuple[Array, Array]) -> tuple[State, Array]:
            state = self.advance(now[0], state)
            return state * now[1][:, None], state[:, : self.size]

        steps = self.input(x).reshape(*goes_on.shape, -1), goes_on.astype(x.dtype)
        return jax.lax.scan(step, state, steps)[1].reshape(len(x), -1)

    def _split(self, x: Array) -> list[Array]:
        return [x[:, start : start + self.size] for start in range(0, x.shape[1], self.size)]


class LSTM(Cell):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    gates, parts = 4, 2

    def advance(self, from_input: Array, state: State) -> State:
        output, cell = self._split(state)
        total, edge = from_input + output @ self.recurrent, 3 * self.size
        forget_gate, input_gate, output_gate = self._split(jax.nn.sigmoid(total[:, :edge]))
        cell = forget_gate * cell + input_gate * jnp.tanh(total[:, edge:])
        return jnp.concatenate([output_gate * jnp.tanh(cell), cell], axis=-1)


class GRU(Cell):
    """Cho et al. (2014), with the reset gate after the recurrent product."""

    gates, parts = 3, 1

    def advance(self, from_input: Array, state: State) -> State:
        from_state, edge = state @ self.recurrent, 2 * self.size
        keep, reset = self._split(jax.nn.sigmoid(from_input[:, :edge] + from_state[:, :edge]))
        candidate = jnp.tanh(from_input[:, edge:] + reset * from_state[:, edge:])
        return keep * state + (1 - keep) * candidate


CELLS: dict[str, type[Cell]] = {"lstm": LSTM, "gru": GRU}


def masked_carry(carry: Any, goes_on: Any) -> Any:
    """Termination and truncation both clear an episode's recurrent state, in NumPy or in JAX."""
    return None if carry is None else carry.__array_namespace__().where(goes_on[:, None], carry, 0)
