"""Records the episodes that the user's function plays, as demonstrations."""

from collections.abc import Iterator

import numpy as np

from hotlap.datasets.demonstrations import Demonstration
from hotlap.envs.base import Envs, Step, join
from hotlap.policy.episodes import FunctionPlayer
from hotlap.replay.windows import rows_of
from hotlap.spaces.spec import Spec


class Recorder(FunctionPlayer):
    """Plays the function, and records the steps of the first environment."""

    def begin(self, envs: Envs) -> None:
        self._steps: list[Step] = []
        self._actions: list[tuple[np.ndarray, int]] = []

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        actions, space = super().act(envs, playing), envs.spec.actions
        self._actions.append(space.encode_clipped(space.nest(space.split(actions[:1]))))
        return actions

    def observe(self, step: Step) -> None:
        first = np.zeros(1, int)
        self._steps.append(Step(*(rows_of(part, first) for part in step[:-1]), []))  # type: ignore[call-arg]

    def take(self, spec: Spec) -> Iterator[Demonstration]:
        """The steps since the last reset, split at each termination, such as a lost life."""
        steps, actions, start = self._steps, self._actions, 0
        for stop, last in enumerate(steps, 1):
            if last.terminated[0] or stop == len(steps):
                own = steps[start:stop]
                yield Demonstration(
                    join([*(step.observation for step in own), last.next_observation]),
                    join([*(step.mask for step in own), last.next_mask]),
                    join([action for action, _ in actions[start:stop]]),
                    join([step.reward for step in own]),
                    bool(last.terminated[0]),
                    sum(is_beyond for _, is_beyond in actions[start:stop]),
                ).checked(spec)
                start = stop
