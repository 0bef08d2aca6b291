"""Self-play opponents: the current policy, and a pool of its earlier versions."""

import math
from typing import Any

import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.envs.base import Envs
from hotlap.roles.actor import Actor, Collector
from hotlap.roles.mirror import Mirror
from hotlap.roles.mirrored_actor import MirroredCollector
from hotlap.roles.state import Packs

_GROUPS = 4
"""Each group of seats has one version at a time, so that it acts as one batch."""

PRESENT = -1
FIRST_INTERVAL, STEPS_BETWEEN_DRAWS = 4096, 256


def groups_of(size: int, room: int) -> list[slice]:
    each = math.ceil(size / (_GROUPS if room else 1))
    return [slice(start, min(start + each, size)) for start in range(0, size, each)]


class Opponents:
    """Each group plays the current policy half of the time, or always if the pool has no room.

    A full pool drops every second version, and takes new ones half as often, so that its versions
    stay evenly spread over the whole run.
    """

    def __init__(self, algo: Algorithm, model: Any, rng: np.random.Generator, room: int) -> None:
        self._algo, self._model, self._rng, self._room = algo, model, rng, room
        self._rates, self._versions = algo.final_rates(), list[list[np.ndarray]]()
        self._interval, self._kept_at, self._drawn_at = FIRST_INTERVAL, 0, 0

    def begin(self, envs: Any) -> None:
        self._rows = groups_of(envs.size, self._room)
        self._each = self._rows[0].stop
        self._actors = [
            Actor(self._algo, self._model, self._rng, x.stop - x.start) for x in self._rows
        ]
        self._playing = [PRESENT] * len(self._actors)

    def act(self, envs: Any, playing: np.ndarray) -> np.ndarray:
        actions = envs.spec.actions.zeros(envs.size)
        for actor, rows in zip(self._actors, self._rows, strict=True):
            if playing[rows].any():
                seen = tuple([array[rows] for array in envs.observation])
                mask = None if envs.mask is None else envs.mask[rows]
                actions[rows] = actor.act(seen, mask, self._rates, playing[rows])
        return envs.spec.actions.decode(actions)

    def forget(self, row: int) -> None:
        self._actors[row // self._each].forget(row % self._each)

    def use(self, weights: Packs, steps: int) -> None:
        """Take the learner's weights after `steps` steps, and draw new opponents if that is due."""
        self._present, before = weights, self._playing
        if self._room and steps >= self._drawn_at + STEPS_BETWEEN_DRAWS:
            if steps >= self._kept_at + self._interval:
                self._keep(weights, steps)
            count = len(self._versions)
            draws = self._rng.integers(-max(count, 1), count, len(self._actors))
            self._playing, self._drawn_at = np.maximum(draws, PRESENT).tolist(), steps
        self._load(everyone=self._playing is not before)

    def save(self) -> dict[str, Any]:
        counts = [self._interval, self._kept_at, self._drawn_at]
        carries = [actor.carry for actor in self._actors]
        pool = {"versions": list(self._versions), "playing": np.array(self._playing)}
        return pool | {"counts": counts, "carries": carries}

    def restore(self, saved: dict[str, Any]) -> None:
        self._interval, self._kept_at, self._drawn_at = saved["counts"]
        self._versions, self._playing = saved["versions"], saved["playing"].tolist()
        for actor, carry in zip(self._actors, saved["carries"], strict=True):
            actor.carry = None if carry is None else carry.copy()
        self._load(everyone=True)

    def _keep(self, weights: Packs, steps: int) -> None:
        self._versions.append(list(map(np.array, weights)))
        self._kept_at = steps
        while len(self._versions) > self._room:
            self._versions, self._interval = self._versions[1::2], 2 * self._interval

    def _load(self, everyone: bool) -> None:
        for actor, version in zip(self._actors, self._playing, strict=True):
            if version == PRESENT:
                actor.use(self._present)
            elif everyone:
                actor.use(self._versions[version])


class SelfPlayer(Collector):
    """A collector that also acts for the opponents, whose steps are not in its batch."""

    def __init__(self, algo: Algorithm, model: Any, envs: Envs, *rest: int, **named: Any) -> None:
        super().__init__(algo, model, envs, *rest, **named)
        self._opponents = Opponents(algo, model, self.rng, envs.pool_size)
        envs.seat_opponents(self._opponents)

    def use(self, weights: Packs) -> None:
        super().use(weights)
        self._opponents.use(weights, self.envs.moves)

    def save(self) -> dict[str, Any]:
        return super().save() | {"opponents": self._opponents.save()}

    def restore(self, saved: dict[str, Any] | None, step: int) -> np.ndarray:
        if saved:
            self._opponents.restore(saved["opponents"])
        return super().restore(saved, step)


class MirroredSelfPlayer(SelfPlayer, MirroredCollector):
    """Only the learner's own frames are kept on the device, and not the opponents'."""


def collector(
    algo: Algorithm, model: Any, envs: Envs, *rest: int, mirror: Mirror | None = None
) -> Any:
    if mirror:
        kind = MirroredSelfPlayer if envs.opponent_seats else MirroredCollector
        return kind(algo, model, envs, *rest, mirror=mirror)
    return (SelfPlayer if envs.opponent_seats else Collector)(algo, model, envs, *rest)
