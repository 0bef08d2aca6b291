"""The step record, and the interface of every back end."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np

from hotlap.core.errors import RunError, UsageError, described
from hotlap.envs.check.notices import Notice
from hotlap.envs.episodes import Episode, Metric
from hotlap.envs.kinds import refuse_wrong_step
from hotlap.envs.rendering import Clip
from hotlap.spaces import masks
from hotlap.spaces.entities import ListTooLong
from hotlap.spaces.fields import BadData
from hotlap.spaces.observations import Observation
from hotlap.spaces.reading import USUAL, GameRules, SpaceOptions
from hotlap.spaces.spec import Spec

T = TypeVar("T")

GAMES_TO_JUDGE = 100
"""The default `eval_episodes` of a game with rivals."""


class Step(NamedTuple):
    """One step of a batch of environments.

    `next_observation` is what the action led to, also when the episode ended there. Where `valid`
    is false, the environment was resetting or idle, or its simulation blew up. A step that blew up
    is also truncated, and its next observation is its own observation.
    """

    observation: Observation
    mask: np.ndarray | None
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: Observation
    next_mask: np.ndarray | None
    valid: np.ndarray
    episodes: list[Episode]

    @classmethod
    def blank(cls, spec: Spec, *batch: int) -> "Step":
        """An empty record to write into, in which no episode has ended."""
        before, after = spec.observations.zeros(*batch), spec.observations.zeros(*batch)
        return cls(
            before, spec.all_legal(*batch), np.zeros(batch, np.float32), np.zeros(batch, bool),
            np.zeros(batch, bool), after, spec.all_legal(*batch), np.ones(batch, bool), [],
        )  # fmt: skip


class Rollout(NamedTuple):
    """Consecutive steps, as (time, environment, ...). `carry` is that of the first step."""

    observation: Any
    mask: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Any
    valid: Any
    action: Any
    held_noise: Any
    carry: Any
    notes: Any = None
    next_mask: Any = None
    bonus: Any = None
    """What the learner adds to each normalised reward."""

    @property
    def goes_on(self) -> Any:
        return goes_on(self)


def goes_on(steps: Any) -> Any:
    """Whether each step's episode continues in the next, for a `Step` or a batch of them."""
    return steps.valid & ~(steps.terminated | steps.truncated)


def blew_up(steps: Any) -> Any:
    return steps.truncated & ~steps.valid


def without_blow_ups(rollout: Rollout) -> Rollout:
    """Replace each episode that blew up with padding, since its last numbers may be huge.

    It takes NumPy's arrays or JAX's.
    """
    xp, count = rollout.valid.__array_namespace__(), len(rollout.valid)

    def time_of_next(flags: Any) -> Any:
        times = xp.where(flags, np.arange(count, dtype=np.int32)[:, None], count)
        return xp.minimum.accumulate(times[::-1], axis=0)[::-1]

    blow_up = time_of_next(blew_up(rollout))
    lost = (blow_up < count) & (blow_up == time_of_next(rollout.terminated | rollout.truncated))

    def cleared(x: Any) -> Any:
        return xp.where(lost.reshape(*lost.shape, *[1] * (x.ndim - 2)), xp.zeros_like(x), x)

    return rollout._replace(
        observation=tuple(map(cleared, rollout.observation)),
        next_observation=tuple(map(cleared, rollout.next_observation)),
        reward=cleared(rollout.reward),
        notes=None if rollout.notes is None else cleared(rollout.notes),
        valid=rollout.valid & ~lost,
        truncated=rollout.truncated | lost,
    )


def join(parts: Sequence[Any]) -> Any:
    """Concatenate several batches of arrays, lists or observations."""
    match parts[0]:
        case None:
            return None
        case tuple():
            return tuple([np.concatenate(leaves) for leaves in zip(*parts, strict=True)])
        case list():
            return [item for part in parts for item in part]
    return np.concatenate(parts)


@dataclasses.dataclass(frozen=True)
class Options:
    """How to read an environment. Without `autoreset`, each plays one episode for each reset.

    `last_masks` says that the algorithm needs the mask at the end of a truncated episode.
    """

    mask: str = "auto"
    metrics: tuple[Metric, ...] = ()
    autoreset: bool = True
    reading: SpaceOptions = USUAL
    last_masks: bool = False
    pool_size: int = 0

    def spec(self, spaces: Any, first: Any, has_method: Any, stacked: bool = False) -> Spec:
        """For these two spaces, with any mask that the `first` observation and info show."""

        def find(actions: Any) -> masks.MaskSource | None:
            return masks.find_mask(self.mask, actions, first.observation, first.info, has_method)

        return Spec.of(spaces[0], spaces[1], self.reading, find, stacked)


class HasRoles(UsageError):
    """A game has several roles, and none was chosen. The code that trains them all catches it."""

    def __init__(self, name: str, rules: GameRules) -> None:
        super().__init__(name, rules)
        self.name, self.rules = name, rules

    def __str__(self) -> str:
        return (
            f"{self.name} has the roles {', '.join(self.rules.roles)}, and a search or a "
            "curriculum is for one policy. If their spaces are the same, use --set roles=shared."
        )


class Envs(abc.ABC):
    """A batch of environments.

    `spec`, and the `observation` and `mask` to act on next, exist from the first reset.
    """

    backend = "gymnasium"
    name: str
    size: int
    workers: int = 0
    notices: Sequence[Notice] = ()
    facts: Mapping[str, str] = MappingProxyType({})
    """Further lines for the summary at the start of a run, by label."""
    defaults: Mapping[str, Any] = MappingProxyType({})
    """Defaults of the run's settings that suit these environments better than the general ones."""
    opponent_seats = pool_size = moves = 0
    """Self-play: the opponents' seats, the size of their pool, and the learner's moves so far."""
    has_rivals = False
    """Whether an episode ends in a win, a draw or a loss."""
    role: str | None = None
    other_roles: Mapping[str, bool] = MappingProxyType({})
    """In a game with roles: each role but the learning `role`, and whether it is a rival."""
    has_rivals_within = False
    """Whether the agents of the learning role play against one another."""
    can_save_state = False
    """Whether they have `get_state` and `set_state`, and a search could build more of them."""
    time_limit: int | None
    spec: Spec
    observation: Observation
    mask: np.ndarray | None

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> None:
        """Start an episode for each seed. Any further environments stay idle."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Step with actions in the environment's own units. The caller may keep the record."""

    @abc.abstractmethod
    def native_observations(self) -> list[Any]:
        """The observations to act on next, as the environments gave them, with no `frame_stack`."""

    @abc.abstractmethod
    def unfinished(self) -> list[Episode]:
        """The running episodes, with their totals so far."""

    @abc.abstractmethod
    def render(self) -> Clip:
        """Render the first environment. Its source must have `renders` set."""

    def step_into(self, actions: np.ndarray, record: Step) -> None:
        """Like `step`, but into a `record` that is blank or that this method last wrote."""
        value: Any
        for place, value in zip(record, self.step(actions), strict=True):
            if isinstance(place, tuple):
                for array, leaf in zip(place, value, strict=True):
                    array[...] = leaf
            elif place is not None:
                place[:] = value

    def make_room(self, room: int) -> None:
        """Pad lists to this many entities, from the next reset on."""
        raise NotImplementedError

    def record(self, recorder: Callable[..., Any]) -> None:
        """Wrap each environment in `recorder(env, spec, episode)`. Call it just after a reset."""
        raise NotImplementedError

    def recorded(self) -> list[Any]:
        """Everything that the recorders' `take` gives."""
        raise NotImplementedError

    def with_room(self, attempt: Callable[[], T]) -> T:
        """`attempt` begins with a reset. It is repeated with more room if a list is too long."""
        while True:
            try:
                return attempt()
            except ListTooLong as error:
                self.make_room(error.room)

    def place(self, placement: Any) -> None:  # noqa: B027
        """Move to the training device, if these environments can run there."""

    def refuse_unused(self, chosen: Mapping[str, Any]) -> None:
        """Refuse settings that do not apply here. `chosen` are those that the user changed."""
        if chosen.get("self_play"):
            raise UsageError(f"self_play needs two players or more, and {self.name} has one.")
        if chosen.get("roles", ("shared",)) != ("shared",):
            raise UsageError(f"roles is for PettingZoo's games, and {self.name} is not one.")
        if "teams" in chosen:
            raise UsageError(f"teams is for a game with several roles, and {self.name} has none.")
        if "pool_size" in chosen:
            raise UsageError("pool_size has no effect without self-play. Leave it out.")

    def seat_opponents(self, opponents: Any, are_rivals: bool = False) -> None:
        """Give the `opponent_seats` to a player, which has the methods `begin`, `act` and `forget`.

        Against rivals, an episode has an outcome.
        """
        raise UsageError(f"{self.name} has one player, so there is no seat for an opponent.")

    def seat_partners(self, player: Any) -> None:  # noqa: B027
        """Give any partners' seats to a copy of `player`, to evaluate it with no opponent."""

    def seat_roles(self, players: Mapping[str, Any]) -> None:  # noqa: B027
        """Give each of the `other_roles` to its player, or else to random play."""

    def has_repeated_itself(self) -> bool:
        """Whether an evaluation has only repeated the same game from each seat."""
        return False

    def random_actions(self, rng: np.random.Generator) -> np.ndarray:
        return self.spec.actions.decode(self.spec.random(rng, self.observation, self.mask))

    def save(self) -> list[dict[str, Any] | None]:
        """For each environment, the data that restores its current state, or None."""
        return [None] * self.size

    def restore(self, saved: Sequence[dict[str, Any] | None], seeds: Sequence[int]) -> list[bool]:
        """Restore saved states, and return which worked. The others start anew from `seeds`."""
        self.reset(seeds)
        return [False] * self.size

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _where(self, env: int, step: int) -> str:
        when = f"at step {step} of its episode" if step else "on reset"
        return f"environment {env} of {self.name}, {when}"

    def _blame(self, error: BaseException, env: int, step: int) -> NoReturn:
        """Raise `error` again, with the environment and the step at which it came."""
        refuse_wrong_step(error)
        where = self._where(env, step)
        if isinstance(error, BadData):
            raise RunError(f"In {where}, {error}.") from None
        if isinstance(error, SystemExit):
            raise RunError(f"Hotlap stopped in {where}. {described(error)}") from error
        error.add_note(f"This happened in {where}.")
        raise error
