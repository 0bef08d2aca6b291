"""The runners of a game's roles, which train by turns against one another.

Each role has games of its own, in which the other roles' policies take their seats.
"""

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from hotlap.core import seeds
from hotlap.envs.base import Envs
from hotlap.monitor.runner import IsDue, Progress, Runner, RunnerWrapper
from hotlap.policy.inputs import read_seats
from hotlap.roles.opponents import Opponents
from hotlap.roles.state import Packs, packing_of
from hotlap.runners.job import Job
from hotlap.spaces.spec import Spec

_TURN = 256
"""A role trains until it has passed the next multiple of this many steps."""


class League:
    """The league's `step` is that of the role which has taken the fewest steps.

    So the roles are evaluated and saved at the same steps, even if their agents wait or leave.
    """

    def __init__(self) -> None:
        self.members: dict[str, Member] = {}

    @property
    def step(self) -> int:
        return min(member.own_steps for member in self.members.values())

    def seat(self) -> None:
        """Put each role into the others' games. Call it once every role has joined."""
        for member in self.members.values():
            member.seat_others()

    def train(self, is_due: IsDue) -> None:
        before, members = self.step, self.members.values()
        for member in members:
            member.progress = Progress()
        while self.step == before or not is_due(self.step):
            end = (self.step // _TURN + 1) * _TURN
            for member in members:
                member.train_until(end)
        for member in members:
            assert member.progress
            member.progress.steps = self.step - before


class Member(RunnerWrapper):
    """Wraps one role's runner. The first to be advanced trains all, and the rest only report."""

    progress: Progress | None = None

    def __init__(
        self, league: League, runner: Runner, job: Job, envs: Envs, spec: Callable[[], Spec]
    ) -> None:
        self._league, self._runner, self.job, self._envs = league, runner, job, envs
        self.own_steps, self.spec = job.first_step, spec
        self._others: dict[str, _OtherRole] = {}
        self._weights: Packs | None = None
        league.members[str(job.spec.reading.role)] = self

    @property
    def weights(self) -> Packs:
        if self._weights is None:
            model = self.model
            self._weights = packing_of(model, self.job.algo.independent_part, "model").pack(model)
        return self._weights

    def seat_others(self) -> None:
        """Rivals play with current or earlier weights. Partners always play with current ones."""
        run, places = self.job.run, list(self._league.members)
        for role, is_rival in self._envs.other_roles.items():
            pair = places.index(str(self.job.spec.reading.role)), places.index(role)
            rng = seeds.generator(run.seed, "explore", 0, *pair)
            self._others[role] = _OtherRole(
                self._league.members[role], rng, run.pool_size * is_rival
            )
        self._envs.seat_roles(self._others)

    def train_until(self, end: int) -> None:
        while self.own_steps < end:
            for other in self._others.values():
                other.use(other.member.weights, self.own_steps)
            made, whole = self._runner.advance(lambda step: step >= end), self.progress
            assert whole
            self.own_steps, self._weights = self.own_steps + made.steps, None
            whole.updates, whole.warming_up = whole.updates + made.updates, made.warming_up
            whole.episodes += made.episodes
            whole.metrics += made.metrics
            whole.seconds = {k: x + whole.seconds.get(k, 0) for k, x in made.seconds.items()}

    def advance(self, is_due: IsDue) -> Progress:
        if self.progress is None:
            self._league.train(is_due)
        progress, self.progress = self.progress, None
        assert progress
        return progress

    def save(self) -> dict[str, Any]:
        others = {role: other.save() for role, other in self._others.items()}
        return self._runner.save() | {"own_steps": self.own_steps, "roles": others}

    def restore(self, saved: dict[str, Any]) -> int:
        """The other roles are unseated, or replaying games would clear their recurrent state."""
        self._envs.seat_roles({})
        restarted, self.own_steps = self._runner.restore(saved), saved["own_steps"]
        self._envs.seat_roles(self._others)
        for role, other in self._others.items():
            other.restore(saved["roles"][role])
        return restarted


class _OtherRole(Opponents):
    """Another role in this role's games. It reads observations by the spec of its own run."""

    def __init__(self, member: Member, rng: np.random.Generator, room: int) -> None:
        super().__init__(member.job.algo, member.model, rng, room)
        self.member = member

    def begin(self, envs: Any) -> None:
        super().begin(envs)
        self.use(self.member.weights, 0)

    def act(self, envs: Any, playing: np.ndarray) -> np.ndarray:
        spec, seen, mask = read_seats(self.member.spec(), envs, playing)
        mask = mask if spec.mask else None
        seats = types.SimpleNamespace(spec=spec, size=envs.size, observation=seen, mask=mask)
        return super().act(seats, playing)

    def save(self) -> dict[str, Any]:
        noise = [actor.save_noise() for actor in self._actors]
        return super().save() | {"noise": noise}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        for actor, noise in zip(self._actors, saved["noise"], strict=True):
            actor.restore_noise(noise)
