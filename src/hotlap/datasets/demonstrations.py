"""Episodes to imitate, as a run stores observations and actions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.envs.base import Step, join
from hotlap.spaces.actions import Actions
from hotlap.spaces.fields import BadData
from hotlap.spaces.observations import Observation
from hotlap.spaces.spec import Spec


class Demonstration(NamedTuple):
    """One episode. Its observations and masks include the last, in which no action was taken."""

    observation: Observation
    mask: np.ndarray | None
    action: np.ndarray
    reward: np.ndarray
    terminated: bool
    clipped: int = 0
    """How many of its actions were beyond the limits of a Box."""

    def checked(self, spec: Spec) -> "Demonstration":
        """Every action is legal. A pick from an empty list becomes the one that a policy makes."""
        actions, action = spec.actions, self.action.copy()
        if fault := spec.observations.first_non_finite(self.observation):
            raise BadData(f"at step {fault[0]:,}, {fault[1]}")
        if (legal := actions.legal(self.observation, self.mask)) is None:
            return self
        if actions.picks:
            empty = self.observation[actions.picks[1]][:-1, 0, 0] == 0
            action[empty, actions.picks[0]] = legal[:-1][empty, actions.picked_entries].argmax(1)
        starts = np.cumsum([0, *actions.choices[:-1]])
        entries = action[:, : len(starts)].astype(int) + starts
        for step in np.flatnonzero(~np.take_along_axis(legal[:-1], entries, 1).all(1)):
            taken = actions.first(actions.decode(action[step : step + 1]))
            why = "is masked" + ", or picks beyond the list's end" * bool(actions.picks)
            raise BadData(f"at step {step:,}, the action {taken} {why}")
        return self._replace(action=action)


def encoded(actions: Actions, action: Any) -> tuple[np.ndarray, bool]:
    """A teacher's action as an algorithm's batch of one, and whether it had to be clipped."""
    try:
        return actions.encode(action), False
    except BadData:
        return actions.encode(actions.clipped(action)), True


class Demonstrations:
    """Several episodes end to end. `starts` has the number of each one's first step."""

    def __init__(self, episodes: Sequence[Demonstration]) -> None:
        self._observation, self._mask, self.action, self._reward = (
            join(parts) for parts in list(zip(*episodes, strict=True))[:4]
        )
        self.lengths = lengths = np.array([len(episode.reward) for episode in episodes])
        self.starts = np.cumsum(lengths) - lengths
        self._places = np.arange(len(self)) + np.repeat(np.arange(len(lengths)), lengths)
        self._terminated, self._truncated = np.zeros((2, len(self)), bool)
        terminated, ends = np.array([e.terminated for e in episodes]), self.starts + lengths - 1
        self._terminated[ends], self._truncated[ends] = terminated, ~terminated

    def __len__(self) -> int:
        return len(self._reward)

    @property
    def mean_return(self) -> float:
        return float(self._reward.sum(dtype=float) / len(self.starts))

    def alone(self, number: int) -> Demonstration:
        """One step, as an episode of its own."""
        one, both = slice(number, number + 1), self._places[number] + np.arange(2)
        seen = tuple(x[both] for x in self._observation)
        mask, ends = None if self._mask is None else self._mask[both], self._terminated[number]
        return Demonstration(seen, mask, self.action[one], self._reward[one], bool(ends))

    def steps(self, numbers: np.ndarray) -> Step:
        """In the shape of `numbers`."""
        now = self._places[numbers]
        before, after = (tuple(x[at] for x in self._observation) for at in (now, now + 1))
        mask, next_mask = (None if self._mask is None else self._mask[at] for at in (now, now + 1))
        return Step(
            before, mask, self._reward[numbers], self._terminated[numbers],
            self._truncated[numbers], after, next_mask, np.ones(numbers.shape, bool), [],
        )  # fmt: skip
