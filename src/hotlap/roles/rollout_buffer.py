"""Buffers of rollouts: of one length, or of whole episodes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hotlap.envs.base import Rollout, Step
from hotlap.envs.episodes import Episode
from hotlap.roles.actor import Taken
from hotlap.roles.buffer import Buffer


class RolloutBuffer(Buffer):
    """The same number of steps from every environment. `example` is a step that does not count."""

    def __init__(self, length: int, example: Taken) -> None:
        self.turn, self._example = length, example
        self.envs = self.size = len(example[1])

    def example(self) -> Rollout:
        return _rollout([self._example] * self.turn)

    def add(self, taken: Iterable[Taken]) -> list[Episode]:
        steps = list(taken)
        self._rollout, self.is_due = _rollout(steps), True
        self.steps += int(np.count_nonzero(self._rollout.valid))
        return [episode for step in steps for episode in step[0].episodes]

    def take(self, rng: np.random.Generator, rates: Mapping[str, float]) -> Rollout:
        rollout, self.is_due = self._rollout, False
        del self._rollout
        return rollout


class EpisodeBuffer(RolloutBuffer):
    """As many finished episodes as there are environments, each in a column of its own.

    An episode that is longer than a column is cut there, as if by a time limit, and goes on in
    another. One that is still under way at an update waits for the next.
    """

    def __init__(self, length: int, example: Taken) -> None:
        # An episode may outlast the weights that it began with, whose notes would be stale.
        super().__init__(length, (*example[:-1], None))
        self._structure: Any
        self._blank, self._structure = jax.tree.flatten(self.example()._replace(carry=None))
        self._growing: list[dict[str, Any] | None] = [None] * self.envs
        self._finished: list[dict[str, Any]] = []

    def add(self, taken: Iterable[Taken]) -> list[Episode]:
        episodes = []
        for step, action, held_noise, carry, _ in taken:
            values = jax.tree.leaves(_rollout([(step, action, held_noise, None, None)]))
            for env in np.flatnonzero(step.valid).tolist():
                self._write(env, values, carry, step.terminated[env] or step.truncated[env])
            episodes += step.episodes
            if len(self._finished) >= self.envs:
                self.is_due = True
                break
        return episodes

    def take(self, rng: np.random.Generator, rates: Mapping[str, float]) -> Rollout:
        columns, self._finished = self._finished[: self.envs], self._finished[self.envs :]
        leaves = zip(*(column["leaves"] for column in columns), strict=True)
        rollout = self._structure.unflatten([np.stack(parts, axis=1) for parts in leaves])
        rollout.truncated[-1], self.is_due = True, False
        return rollout._replace(carry=_stack([column["carry"] for column in columns]))

    def save(self) -> dict[str, Any]:
        columns = {"length": self.turn, "growing": self._growing, "finished": self._finished}
        return super().save() | columns

    def restore(self, saved: dict[str, Any], restarted: np.ndarray) -> None:
        super().restore(saved, restarted)
        if saved["length"] == self.turn:
            pairs = zip(saved["growing"], restarted, strict=True)
            self._growing = [None if anew else column for column, anew in pairs]
            self._finished = saved["finished"]

    def _write(self, env: int, values: Sequence[np.ndarray], carry: Any, ends: bool) -> None:
        self._growing[env] = column = self._growing[env] or {
            "leaves": [leaf[:, 0].copy() for leaf in self._blank],
            "carry": None if carry is None else carry[env],
            "length": 0,
        }
        for leaf, value in zip(column["leaves"], values, strict=True):
            leaf[column["length"]] = value[0, env]
        column["length"] += 1
        self.steps += 1
        if ends or column["length"] == self.turn:
            self._finished.append(column)
            self._growing[env] = None


def _rollout(taken: Sequence[Taken]) -> Rollout:
    steps, actions, held_noise, carries, notes = zip(*taken, strict=True)
    columns = zip(Step._fields, zip(*steps, strict=True), strict=True)
    stacked = {name: _stack(column) for name, column in columns if name in Rollout._fields}
    chosen = {"action": _stack(actions), "held_noise": _stack(held_noise), "notes": _stack(notes)}
    return Rollout(**stacked, **chosen, carry=carries[0])


def _stack(column: Sequence[Any]) -> Any:
    if isinstance(column[0], tuple):
        return tuple(map(np.array, zip(*column, strict=True)))
    return None if column[0] is None else np.array(column)
