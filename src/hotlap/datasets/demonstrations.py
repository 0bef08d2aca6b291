"""Episodes to learn from, with observations and actions encoded as a run stores them."""

import collections
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hotlap.core import seeds
from hotlap.envs.base import Step
from hotlap.spaces.fields import BadData
from hotlap.spaces.observations import Observation
from hotlap.spaces.spec import Spec

_MOST_HELD_OUT = 200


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
        """Check that observations are finite and actions legal.

        A pick from an empty list is replaced by the one that a policy would make.
        """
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


class Demonstrations:
    """Several episodes, concatenated. `starts` has the index of each one's first step."""

    def __init__(self, episodes: Iterable[Demonstration]) -> None:
        # A bytearray grows in place, so the episodes are never in RAM twice.
        columns, ends = collections.defaultdict[int, bytearray](bytearray), []
        for episode in episodes:
            arrays: list[Any] = [*episode.observation, episode.mask, episode.action, episode.reward]
            for place, array in enumerate(arrays):
                columns[place] += b"" if array is None else np.ascontiguousarray(array).data
            ends.append((len(episode.reward), episode.terminated))
        whole: list[Any] = [
            x if x is None else np.frombuffer(columns[i], x.dtype).reshape(-1, *x.shape[1:])
            for i, x in enumerate(arrays)
        ]
        *seen, self._mask, self.action, self._reward = whole
        self._observation, (self.lengths, terminated) = tuple(seen), np.array(ends, int).T
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._terminated, self._truncated = np.zeros((2, len(self)), bool)
        last = self.starts + self.lengths - 1
        self._terminated[last], self._truncated[last] = terminated, 1 - terminated

    def __len__(self) -> int:
        return len(self._reward)

    @property
    def mean_return(self) -> float:
        return float(self._reward.sum(dtype=float) / len(self.starts))

    @property
    def truncated(self) -> int:
        return int(self._truncated.sum())

    def digest(self) -> str:
        found, ends = hashlib.sha256(), (self._terminated, self._truncated)
        for array in *self._observation, self._mask, self.action, self._reward, *ends:
            found.update(b"" if array is None else array.data)
        return found.hexdigest()

    def split(self, seed: int, share: float) -> tuple[np.ndarray, int]:
        """The episodes in a random order, and how many of the first to hold out: never all."""
        order = seeds.generator(seed, "clone", 0).permutation(len(self.starts))
        held = max(round(share * len(order)), share > 0)
        return order, min(held, _MOST_HELD_OUT, len(order) - 1)

    def numbers(self, episodes: np.ndarray) -> np.ndarray:
        """The indices of all the steps of these episodes."""
        return np.flatnonzero(
            np.repeat(np.isin(np.arange(len(self.starts)), episodes), self.lengths)
        )

    def episodes(self, chosen: np.ndarray) -> Iterator[Demonstration]:
        return map(self._between, self.starts[chosen], (self.starts + self.lengths)[chosen])

    def alone(self, number: int) -> Demonstration:
        """One step, as an episode of its own."""
        return self._between(number, number + 1)

    def window(self, numbers: np.ndarray, length: int, gamma: float) -> tuple[Any, Any]:
        """The last step and the return of each n-step window, which stops at an episode's end."""
        last, reward = numbers, self._reward[numbers]
        for age in range(1, length):
            last = last + (goes_on := ~(self._terminated[last] | self._truncated[last]))
            reward = reward + np.float32(gamma**age) * self._reward[last] * goes_on
        return last, reward

    def steps(self, numbers: np.ndarray, last: np.ndarray | None = None) -> Step:
        """The steps at these indices. With `last`, each leads to the end of its n-step window."""
        now, last = self._place(numbers), numbers if last is None else last
        places = now, now + (last - numbers) + 1
        before, after = (tuple(x.take(at, 0) for x in self._observation) for at in places)
        mask, next_mask = (None if self._mask is None else self._mask[at] for at in places)
        return Step(
            before, mask, self._reward[numbers], self._terminated[last],
            self._truncated[last], after, next_mask, np.ones(numbers.shape, bool), [],
        )  # fmt: skip

    def _place(self, numbers: Any) -> Any:
        """The index of each step's observation. An episode has one more observation than steps."""
        return numbers + self.starts.searchsorted(numbers, "right") - 1

    def _between(self, start: int, stop: int) -> Demonstration:
        rows = slice(first := self._place(start), first + stop - start + 1)
        seen = tuple(x[rows] for x in self._observation)
        mask, ends = None if self._mask is None else self._mask[rows], self._terminated[stop - 1]
        return Demonstration(
            seen, mask, self.action[start:stop], self._reward[start:stop], bool(ends)
        )
