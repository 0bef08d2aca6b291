"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from later in the episode.

An episode is relabelled when it ends, in its environment's process. The results are ordinary
transitions, so storage, priorities and checkpoints need not know about goals. Nothing is saved
here: a resume replays the current episode's actions, and so records it again.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hotlap.core import terminal
from hotlap.core.errors import UsageError, described
from hotlap.envs.base import Envs
from hotlap.envs.episodes import RunningEpisode
from hotlap.envs.goals import ACHIEVED, DESIRED, GoalFunctions
from hotlap.replay.layout import Transitions
from hotlap.replay.windows import rows_of
from hotlap.spaces import masks
from hotlap.spaces.fields import NotFinite
from hotlap.spaces.spec import Spec

GOALS_PER_STEP = 4

_MAX_STEPS = 1000
"""A longer episode is relabelled in parts of this many steps, since it may never end."""


class TimeStep(NamedTuple):
    """An observation, with the action and reward that led to it unless it came from a reset."""

    observation: Any
    info: Any
    mask: Any = None
    action: Any = None
    reward: Any = 0.0
    terminated: bool = False


class Hindsight:
    """Makes the environments record episodes. If `strict`, failing to relabel one is an error."""

    def __init__(self, envs: Envs, n_steps: int, gamma: float, strict: bool) -> None:
        self._envs, self._strict, self._has_warned = envs, strict, False
        envs.record(functools.partial(_Recorder, n_steps=n_steps, gamma=gamma))

    def take(self) -> list[Transitions]:
        """The relabelled steps of the episodes that have ended since the last call."""
        found = self._envs.recorded()
        for fault in (x for x in found if isinstance(x, str)):
            text = f"Hindsight cannot relabel an episode of {self._envs.name} ({fault})."
            remedy = "For one step, compute_reward and compute_terminated must agree with step()."
            if self._strict:
                raise UsageError(f"{text} {remedy} Or set her=false.")
            if not self._has_warned:
                terminal.say(f"Warning: {text} Such episodes keep their own goals. {remedy}")
                self._has_warned = True
        return [x for x in found if not isinstance(x, str)]


class Relabeller:
    """Computes the rewards and terminations of one episode for other goals."""

    def __init__(self, rules: GoalFunctions, episode: Sequence[TimeStep]) -> None:
        self._rules, self._episode = rules, episode
        self._independent = list(map(self._goal_independent, episode, episode[1:]))

    def n_step(self, first: int, goal: Any, n: int, gamma: float) -> tuple[float, float, int]:
        """From the step `first`: the n-step return, its discount, and the index where it ends."""
        total, discount = 0.0, 1.0
        for step in range(first, min(first + n, len(self._independent))):
            after, (penalty, failed) = self._episode[step + 1], self._independent[step]
            arguments = after.observation[ACHIEVED], goal, after.info
            total += discount * (self._rules.reward(*arguments) + penalty)
            if failed or self._rules.terminated(*arguments):
                return total, 0.0, step + 1
            discount *= gamma
        return total, discount, step + 1

    def _goal_independent(self, before: TimeStep, after: TimeStep) -> tuple[float, bool]:
        """A step's reward and termination that no goal would change, such as those of a crash.

        Any other difference from `compute_reward` may depend on the goal, and so is an error.
        """
        rules, achieved, info = self._rules, after.observation[ACHIEVED], after.info
        reward = np.asarray(after.reward).item()
        # An environment may already show a new goal in the step that rewards the old one.
        for goal in after.observation[DESIRED], before.observation[DESIRED]:
            expected = rules.reward(achieved, goal, info)
            ends = rules.terminated(achieved, goal, info)
            failed = bool(after.terminated) and not ends
            agrees = math.isclose(reward, expected, rel_tol=1e-4, abs_tol=1e-6)
            if agrees and ends <= after.terminated:
                return 0.0, failed
        if failed and (rules.can_terminate or expected != rules.reward(achieved, achieved, info)):
            return reward - expected, True
        if ends > after.terminated:
            raise ValueError("compute_terminated is true at a step that did not terminate")
        raise ValueError(f"a step paid {reward:.6g}, where compute_reward gives {expected:.6g}")


class _Recorder(gym.Wrapper):
    """Records and relabels an environment's episodes. It is applied just after a reset."""

    def __init__(
        self, env: gym.Env, spec: Spec, begun: RunningEpisode, n_steps: int, gamma: float
    ) -> None:
        super().__init__(env)
        self._spec, self._rules = spec, GoalFunctions(env)
        self._n_steps, self._gamma = n_steps, gamma
        self._episode = [self._time_step(begun.observation, begun.info)]
        self._ended = list[list[TimeStep]]()

    def reset(self, **how: Any) -> Any:
        first = self.env.reset(**how)
        self._episode = [self._time_step(*first)]
        return first

    def step(self, action: Any) -> Any:
        taken = _copied(action)
        seen, reward, terminated, truncated, info = result = self.env.step(action)
        self._episode.append(self._time_step(seen, info, taken, reward, bool(terminated)))
        if terminated or truncated or len(self._episode) > _MAX_STEPS:
            self._ended.append(self._episode)
            self._episode = self._episode[-1:]
        return result

    def take(self) -> Iterator[Transitions | str]:
        """For each episode that has ended, its relabelled steps, or why there can be none."""
        while self._ended:
            try:
                yield self._relabelled(self._ended.pop(0))
            except NotFinite:
                continue  # The simulation blew up, which the run reports.
            except Exception as error:
                yield described(error)

    def _time_step(
        self, seen: Any, info: Any, action: Any = None, reward: Any = 0.0, terminated: bool = False
    ) -> TimeStep:
        source, mask = self._spec.mask, None
        if source and not terminated:
            mask = source.fetch(seen, info, lambda x: masks.of_attribute(self.get_wrapper_attr(x)))
        return TimeStep._make(_copied((seen, info, mask, action, reward, terminated)))

    def _relabelled(self, episode: list[TimeStep]) -> Transitions:
        spec, steps = self._spec, len(episode) - 1
        assert spec.goals
        seen = spec.observations.stack([timestep.observation for timestep in episode])
        if spec.observations.first_non_finite(seen) or not np.isfinite(episode[-1].reward):
            raise NotFinite
        actions = np.concatenate([spec.actions.encode(timestep.action) for timestep in episode[1:]])
        legal: Any = spec.all_legal(steps + 1)
        for row, timestep in enumerate(episode):
            if timestep.mask is not None:
                legal[row] = spec.read_mask(timestep.mask, seen, row)

        # The seed is a hash of the episode, so that there is no random state to save.
        rng = np.random.default_rng([zlib.crc32(x.tobytes()) for x in (*seen, actions)])
        first = np.arange(steps).repeat(GOALS_PER_STEP)
        later = rng.integers(first + 1, steps, endpoint=True)
        achieved = [timestep.observation[ACHIEVED] for timestep in episode]
        n_step, how = Relabeller(self._rules, episode).n_step, (self._n_steps, self._gamma)
        pairs = zip(first.tolist(), later.tolist(), strict=True)
        reward, discount, last = np.array([n_step(t, achieved[at], *how) for t, at in pairs]).T

        place, last = spec.goals.place, last.astype(int)
        field = spec.observations.fields[place]
        goals = np.array([field.convert(goal) for goal in achieved], field.dtype)[later]
        before, after = (
            tuple(goals if i == place else x[rows] for i, x in enumerate(seen))
            for rows in (first, last)
        )
        mask, next_mask = rows_of(legal, first), rows_of(legal, last)
        return Transitions(before, actions[first], reward, discount, after, next_mask, None, mask)


def _copied(value: Any) -> Any:
    """An environment may write over its arrays and dicts. Other objects may not allow a copy."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value
