"""Runs that learn from logged episodes, and need only an environment's spaces, or none."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import gymnasium as gym
import numpy as np

from hotlap.config.plan import Plan
from hotlap.core import seeds, terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import npz, reading
from hotlap.envs.base import Envs
from hotlap.envs.kinds import kind_of, time_limit
from hotlap.envs.local import spaces_of, stacks_frames
from hotlap.envs.source import Source
from hotlap.spaces.entities import ListTooLong
from hotlap.spaces.spec import Spec

_TO_READ_SPACES = (
    "To use only the environment's spaces, set eval_episodes=0, and with --imitate also --steps 0."
)


def can_step(plan: Plan, envs: Envs) -> bool:
    """Try one step now, if the run learns from logged episodes before it needs one.

    False if the environment does not implement `reset` or `step`. Any other error is raised.
    """
    has_log = plan.dataset or (plan.teacher and plan.teacher.kind == "logged")
    if not has_log or envs.backend == "jax" or not (plan.run.eval_episodes or plan.teacher):
        return True
    try:
        with contextlib.suppress(ListTooLong):
            envs.reset(seeds.env_seeds(plan.run.seed, "train", envs.size))
            envs.step(envs.random_actions(np.random.default_rng(0)))
    except Exception as error:
        if isinstance(error, NotImplementedError) or _lacks_step(plan.source):
            return False
        error.add_note(_TO_READ_SPACES)
        raise
    return True


def _lacks_step(source: Source) -> bool:
    """A class that inherits Gymnasium's own methods fails earlier, since that reset gives None."""
    with contextlib.suppress(UsageError), contextlib.closing(source.build()) as env:
        return type(env.unwrapped).step is gym.Env.step
    return False


def without_evaluation(plan: Plan) -> Plan:
    """For an environment that cannot step. A run that needs it to is refused."""
    cause = f"{plan.source.label} does not implement both reset() and step()"
    is_asked = plan.asked["eval_episodes"] != "auto" or (plan.teacher and plan.run.steps)
    if is_asked or not plan.run.eval_episodes:
        raise UsageError(f"{cause}, so it cannot play episodes. {_TO_READ_SPACES}")
    terminal.say(f"{cause}, so only its spaces are used, and the run is not evaluated.")
    return plan.resolved_with(defaults={**plan.facts.defaults, "eval_episodes": 0})


class SpacesOnly(Envs):
    """Stands in for environments that the run never resets or steps. It has only a spec."""

    def __init__(self, plan: Plan, spec: Spec, limit: int | None) -> None:
        self.name, self.size, self.defaults = plan.source.label, plan.run.envs, plan.facts.defaults
        self.spec, self.time_limit = spec, limit
        self.reset([])

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """None if the run plays episodes, or if its back end needs a reset to show its spaces."""
        source, run, teacher = plan.source, plan.run, plan.teacher
        only_clones = teacher and teacher.kind == "logged" and not run.steps
        name = teacher.name if teacher and only_clones else plan.dataset
        if not name or run.eval_episodes or source.is_instance or source.backend != "gymnasium":
            return None
        if teacher:
            teacher.require_named()
        if source.maker is None:
            return cls(plan, reading.spec_of(name, plan.options), run.limit or npz.UNKNOWN)
        if (kind := kind_of(env := source.build())) == "jax":
            return None
        with contextlib.closing(env):
            if kind != "gymnasium":
                return None
            spaces = spaces_of(env, source.label)
            spec = reading.spec_of(name, plan.options, spaces, stacks_frames(env))
            return cls(plan, spec, time_limit(env))

    def reset(self, seeds: Sequence[int]) -> None:
        self.observation = self.spec.observations.zeros(self.size)
        self.mask = self.spec.all_legal(self.size)

    def make_room(self, room: int) -> None:
        self.spec = self.spec.grown(room)

    def close(self) -> None:
        pass

    def _never(self, *_: Any) -> NoReturn:
        raise NotImplementedError

    step = native_observations = unfinished = render = _never  # type: ignore[assignment]
