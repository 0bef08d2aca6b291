"""From a collector's steps to rollouts: of one length, or of whole episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.algos.base import OnPolicy, Rollout
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode
from hotlap.runners.collector import Collector

_FROM_STEPS = [name for name in Rollout._fields if name in Step._fields]


class Gathered(NamedTuple):
    rollout: Rollout
    steps: int
    episodes: list[Episode]


class Rollouts:
    """The same number of steps from every environment."""

    def __init__(self, algo: OnPolicy, collector: Collector, envs: Envs) -> None:
        self.collector, self._length, self._envs = collector, algo.rollout_length, envs

    def blank(self) -> Rollout:
        """A rollout of the right shapes, in which no step counts."""
        spec, shape = self._envs.spec, (self._length, self._envs.size)
        held, carry = self.collector.held_noise, self.collector.carry
        notes = self.collector.example_notes
        return Rollout(
            observation=spec.observations.zeros(*shape),
            mask=spec.all_legal(*shape),
            reward=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.ones(shape, bool),
            next_observation=spec.observations.zeros(*shape),
            valid=np.zeros(shape, bool),
            action=spec.actions.zeros(*shape),
            held_noise=None if held is None else np.zeros((self._length, *held.shape), held.dtype),
            carry=None if carry is None else np.zeros_like(carry),
            notes=None if notes is None else np.zeros((self._length, *notes.shape), notes.dtype),
        )

    def gather(self, rates: Mapping[str, float]) -> Gathered:
        carry = self.collector.carry
        steps, actions, notes = zip(*self.collector.collect(self._length, rates), strict=True)
        columns = dict(zip(Step._fields, zip(*steps, strict=True), strict=True))
        rollout = Rollout(
            **{name: _stack(columns[name]) for name in _FROM_STEPS},
            action=np.array(actions),
            held_noise=_stack((self.collector.held_noise,) * self._length),
            carry=carry,
            notes=_stack(notes),
        )
        episodes = [episode for step in steps for episode in step.episodes]
        return Gathered(rollout, int(np.count_nonzero(rollout.valid)), episodes)

    def save(self) -> dict[str, Any]:
        return self.collector.save()

    def restore(self, saved: dict[str, Any], step: int) -> np.ndarray:
        """Returns which episodes could not be brought back, and start anew."""
        return self.collector.restore(saved, step)


class WholeEpisodes(Rollouts):
    """As many finished episodes as there are environments, each in a column of its own.

    An episode that is longer than a column is cut there, as if by a time limit, and goes on in
    another. One that is still under way at an update waits for the next.
    """

    def __init__(self, algo: OnPolicy, collector: Collector, envs: Envs) -> None:
        super().__init__(algo, collector, envs)
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(self.blank()._replace(carry=None))
        self._growing: list[dict[str, Any] | None] = [None] * envs.size
        self._finished: list[dict[str, Any]] = []

    def blank(self) -> Rollout:
        # An episode may outlast the weights that it began with, whose notes would be stale.
        return super().blank()._replace(notes=None)

    def gather(self, rates: Mapping[str, float]) -> Gathered:
        collector, size = self.collector, self._envs.size
        count, episodes = 0, []
        while len(self._finished) < size:
            carry = collector.carry
            for step, action, _ in collector.collect(self._length, rates):
                self._write(step, action, carry)
                count, carry = count + int(np.count_nonzero(step.valid)), collector.carry
                episodes += step.episodes
                if len(self._finished) >= size:
                    break
        taken, self._finished = self._finished[:size], self._finished[size:]
        leaves = zip(*(column["leaves"] for column in taken), strict=True)
        rollout = self._structure.unflatten([np.stack(parts, axis=1) for parts in leaves])
        rollout.truncated[-1] = True
        carries = _stack(tuple(column["carry"] for column in taken))
        return Gathered(rollout._replace(carry=carries), count, episodes)

    def save(self) -> dict[str, Any]:
        columns = {"length": self._length, "growing": self._growing, "finished": self._finished}
        return super().save() | columns

    def restore(self, saved: dict[str, Any], step: int) -> np.ndarray:
        restarted = super().restore(saved, step)
        if saved["length"] == self._length:
            pairs = zip(saved["growing"], restarted, strict=True)
            self._growing = [None if anew else column for column, anew in pairs]
            self._finished = saved["finished"]
        return restarted

    def _write(self, step: Step, action: np.ndarray, carry: np.ndarray | None) -> None:
        parts = {name: getattr(step, name) for name in _FROM_STEPS}
        now = Rollout(**parts, action=action, held_noise=self.collector.held_noise, carry=None)
        values = jax.tree.leaves(now)
        for env in np.flatnonzero(step.valid).tolist():
            self._growing[env] = column = self._growing[env] or {
                "leaves": [leaf[:, 0].copy() for leaf in self._leaves],
                "carry": None if carry is None else carry[env],
                "length": 0,
            }
            for leaf, value in zip(column["leaves"], values, strict=True):
                leaf[column["length"]] = value[env]
            column["length"] += 1
            if step.terminated[env] or step.truncated[env] or column["length"] == self._length:
                self._finished.append(column)
                self._growing[env] = None


def open_rollouts(algo: OnPolicy, model: Any, envs: Envs, seed: int, *branch: int) -> Rollouts:
    kind = WholeEpisodes if algo.waits_for_episodes else Rollouts
    return kind(algo, Collector(algo, model, envs, seed, *branch), envs)


def _stack(column: tuple[Any, ...]) -> Any:
    if isinstance(column[0], tuple):
        return tuple(np.array(leaves) for leaves in zip(*column, strict=True))
    return None if column[0] is None else np.array(column)
