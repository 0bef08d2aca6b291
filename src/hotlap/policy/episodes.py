"""Playing whole episodes, with a policy, the user's function or random actions."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.core import terminal
from hotlap.core.errors import RunError, UsageError, no_exit
from hotlap.core.seeds import generator
from hotlap.envs.base import Envs, Step
from hotlap.envs.episodes import Episode, Metric
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.nets.heads import for_actions
from hotlap.policy.inputs import read_seats
from hotlap.policy.policy import Policy
from hotlap.policy.scores import Scores
from hotlap.roles.actor import Actor
from hotlap.roles.playthrough import Playthrough
from hotlap.spaces import masks
from hotlap.spaces.fields import BadData

DEFAULT_CAP = 10_000
"""The steps after which an episode is cut, in an environment with no known time limit."""


class Cuts(NamedTuple):
    """An episode is cut after this many steps, or after this many equal actions in a row."""

    steps: int | None
    repeats: int | None

    def steps_in(self, envs: Envs) -> int:
        return self.steps or envs.time_limit or DEFAULT_CAP


Ends = Iterable[tuple[Episode, bool]]
"""Each episode of a round, and whether it was cut."""


class Player(abc.ABC):
    def begin(self, envs: Envs) -> None:  # noqa: B027
        """Called after every environment has been reset."""

    @abc.abstractmethod
    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        """A legal action for every environment. Only those that are `playing` matter."""

    def observe(self, step: Step) -> None:  # noqa: B027
        """Called with the step that the actions led to."""

    def forget(self, row: int) -> None:  # noqa: B027
        """Called when a new episode begins in that row, to reset any recurrent state."""

    def play_unwatched(self, envs: Envs, seeds: Sequence[int], cuts: Cuts) -> Ends:
        """Play a round that is not rendered, which a subclass may do faster."""
        return _play_round(self, envs, seeds, cuts, lambda envs: None)


def play(
    player: Player,
    envs: Envs,
    seeds: Sequence[int],
    metrics: Sequence[Metric],
    cuts: Cuts,
    watch: Callable[[Envs], None] | None = None,
    opponent: Player | None = None,
    others: Mapping[str, Player] = {},
) -> Scores:
    """Play one episode for each seed. `watch` is called after each reset and each step.

    Each round gives every environment one episode, so short episodes are not over-counted. In a
    game, the `opponent` takes the other seats. Without one, rivals play at random and partners are
    played by `player`. `others` has a player for each other role.
    """

    def round_from(first: int) -> list[tuple[Episode, bool]]:
        if opponent:
            envs.seat_opponents(opponent, are_rivals=True)
        else:
            envs.seat_partners(player)
        envs.seat_roles(others)
        own = envs, seeds[first : first + envs.size], cuts
        ends = _play_round(player, *own, watch) if watch else player.play_unwatched(*own)
        return sorted(ends, key=lambda end: end[0].env)

    episodes: list[Episode] = []
    cut: list[int] = []
    for first in range(0, len(seeds), envs.size):
        for episode, was_cut in envs.with_room(functools.partial(round_from, first)):
            episodes.append(episode)
            cut += [first + episode.env] * was_cut
    if blow_ups := [episode.blow_up for episode in episodes if episode.blow_up]:
        said = f"{blow_ups[0]} Such numbers ended {len(blow_ups)} of {len(episodes)} episodes"
        if 2 * len(blow_ups) > len(episodes):
            raise RunError(f"{said}.")
        terminal.say(f"{said}, which are scored up to there.")
    returns, lengths = [x.score for x in episodes], [x.length for x in episodes]
    outcomes = [x.outcome for x in episodes if x.outcome is not None]
    columns = {metric.name: metric.column(episodes) for metric in metrics}
    return Scores(returns, lengths, columns, cut, outcomes=outcomes)


def _play_round(
    player: Player, envs: Envs, seeds: Sequence[int], cuts: Cuts, watch: Callable[[Envs], None]
) -> Ends:
    def ending(episodes: Iterable[Episode], among: Any, cut: bool) -> list[tuple[Episode, bool]]:
        found = [episode for episode in episodes if among[episode.env]]
        playing[[episode.env for episode in found]] = False
        return [(episode, cut) for episode in found]

    envs.reset(seeds)
    player.begin(envs)
    watch(envs)
    playing, last, repeats = np.arange(envs.size) < len(seeds), None, np.zeros(envs.size, int)
    for _ in range(cuts.steps_in(envs)):
        actions = player.act(envs, playing)
        if cuts.repeats:
            same = last is not None and (actions == last).reshape(envs.size, -1).all(1)
            last, repeats = actions.copy(), repeats * same + 1
        player.observe(step := envs.step(actions))
        yield from ending(step.episodes, playing, cut=False)
        if cuts.repeats and (stuck := playing & (repeats >= cuts.repeats)).any():
            yield from ending(envs.unfinished(), stuck, cut=True)
        watch(envs)
        if not playing.any():
            return
    yield from ending(envs.unfinished(), playing, cut=True)


class PolicyPlayer(Player):
    """Plays a trained policy, without changing that policy's own recurrent state."""

    def __init__(self, policy: Policy, seed: int, sample: bool, *branch: int) -> None:
        self._policy, self._rng = policy, generator(seed, "evaluate", *branch)
        self._rates = policy.algo.final_rates() if sample else None

    def begin(self, envs: Envs) -> None:
        self._actor = self._policy._new_actor(Actor, self._model_for(envs), self._rng, envs.size)

    def play_unwatched(self, envs: Envs, seeds: Sequence[int], cuts: Cuts) -> Ends:
        if not (isinstance(envs, JaxEnvs) and envs.plays_through):
            return super().play_unwatched(envs, seeds, cuts)
        actor = self._policy._new_actor(Playthrough, self._model_for(envs), self._rng, envs.size)
        return actor.play(envs, seeds, self._rates, cuts.steps_in(envs), cuts.repeats)

    def _model_for(self, envs: Envs) -> Any:
        self._policy.spec.require(envs.spec, "the policy", envs.name)
        return for_actions(self._policy._model, envs.spec.actions)

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        actions = self._actor.act(envs.observation, envs.mask, self._rates, playing)
        return envs.spec.actions.decode(actions)

    def forget(self, row: int) -> None:
        self._actor.forget(row)

    def observe(self, step: Step) -> None:
        self._actor.observe(step)


class OpponentPlayer(PolicyPlayer):
    """A policy as an opponent. It reads raw observations, as its run may encode them otherwise."""

    def begin(self, envs: Envs) -> None:
        own = self._policy.spec
        own.require(dataclasses.replace(own, actions=envs.spec.actions), "the opponent", envs.name)
        self._actor = self._policy._new_actor(Actor, self._policy._model, self._rng, envs.size)

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        spec, seen, mask = read_seats(self._policy.spec, envs, playing)
        return spec.actions.decode(self._actor.act(seen, mask, self._rates, playing))


class RandomPlayer(Player):
    """Uniform over the legal actions, or over the limits of continuous ones."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        return envs.random_actions(self._rng)


class FunctionPlayer(Player):
    """Calls `function(observation)`, with `mask=` too if it has a parameter of that name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_mask = "mask" in inspect.signature(function).parameters
        self._rng = np.random.default_rng(0)

    def act(self, envs: Envs, playing: np.ndarray) -> np.ndarray:
        space = envs.spec.actions
        # A vector environment steps its finished members too, and they need a legal action.
        actions = envs.random_actions(self._rng)
        observations = envs.native_observations()
        for row in np.flatnonzero(playing):
            mask = None if envs.mask is None else masks.nested(envs.mask[row], space)
            extra = {"mask": mask} if self._takes_mask else {}
            with no_exit("The function that plays"):
                action = self._function(observations[row], **extra)
            try:
                actions[row] = space.check(action)
            except BadData as error:
                name = getattr(self._function, "__name__", "the function")
                raise UsageError(f"From {name}, {error}.") from None
        return actions
