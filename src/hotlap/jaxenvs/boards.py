"""pgx's interface. A step is one move by any player, with the reward of the learning seat."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from hotlap.envs.source import Source
from hotlap.jaxenvs.interfaces import KEY, Functions, Outcome
from hotlap.spaces.reading import MIN_GRID_SIDE, Board

OUTCOME = "outcome"
"""An info key: 1 if the learning seat has the highest score, -1 if another has, 0 for a tie."""

MOST_WAITED = 10_000
"""A game is truncated if the opponents make more moves than this in a row."""

_MASK = "legal_action_mask"


class SeatedGame(NamedTuple):
    """`seat` is the id of the player who learns. `scores` are all the players', by id."""

    game: Any
    seat: Any
    scores: Any
    waited: Any


class Pgx(Functions):
    """Observations are of the player to move. The last of a game is the learning seat's."""

    cannot_draw = (
        "A game of pgx is drawn from its to_svg(), unless that has text or images in it. "
        "To see such a game, play it with hotlap.load, and call pgx.save_svg_animation."
    )

    def __init__(self, env: Any, source: Source) -> None:
        super().__init__(env, source)
        self.seats, self._is_minatar = int(env.num_players), str(env.id).startswith("minatar-")
        self.frame_rate = 10 if self._is_minatar else 2
        with self.own_options():
            first = self.traced[0].eval_shape(KEY)
        self.observation_space = _space_like(first.observation)
        self.action_space = gym.spaces.Discrete(first.info[_MASK].size)

    def reset(self, key: Any) -> Outcome:
        """Count seats from the first mover, whose id is random.

        A first key's last word is the seed.
        """
        game = self.env.init(key)
        seat = (game.current_player + (key[-1] % self.seats).astype(np.int32)) % self.seats
        seated = SeatedGame(game, seat, jnp.zeros(self.seats, np.float32), np.int32(0))
        return Outcome(seated, game.observation, {_MASK: game.legal_action_mask})

    def step(self, key: Any, state: Any, action: Any, length: Any) -> Outcome:
        game, seat = self.env.step(state.game, action, key), state.seat
        waited = jnp.where(game.current_player == seat, 0, state.waited + 1)
        game = game.replace(truncated=game.truncated | (waited > MOST_WAITED))
        scores = state.scores + game.rewards
        best = jnp.where(np.arange(self.seats) == seat, -np.inf, scores).max()
        outcome = jnp.where(jnp.isclose(scores[seat], best, 1e-6), 0, jnp.sign(scores[seat] - best))
        seen, is_early = game.observation, _is_over(game) & (game.current_player != seat)
        if self.seats > 1:  # pgx has deprecated the player's id in its public `observe`.
            own = self.env._observe(game, seat)
            seen = jax.tree.map(lambda a, b: jnp.where(is_early, a, b), own, seen)
        info = {_MASK: game.legal_action_mask | is_early, OUTCOME: outcome}
        ends = game.terminated, game.truncated & ~game.terminated
        return Outcome(
            SeatedGame(game, seat, scores, waited), seen, info, game.rewards[seat], *ends
        )

    def is_own_turn(self, state: Any) -> Any:
        return (state.game.current_player == state.seat) & ~_is_over(state.game)

    def mover(self, state: Any, xp: Any = jnp) -> Any:
        """Which of the other seats is to move, counted from 0. It is -1 if none is."""
        other = (state.game.current_player - state.seat) % self.seats - 1
        return xp.where(_is_over(state.game), -1, other).astype(np.int32)

    def random_game(self, rng: np.random.Generator, seed: int) -> Iterator[tuple[Any, int]]:
        """Each seat's score after every random move, as a `rivalry.RandomGame`."""
        reset, step = self.traced
        seated = reset(np.array([0, seed], np.uint32)).state
        first = int(seated.game.current_player)
        while not (seated.game.terminated or seated.game.truncated):
            action = np.int32(rng.choice(np.flatnonzero(np.asarray(seated.game.legal_action_mask))))
            seated = step(rng.integers(2**32, size=2, dtype=np.uint32), seated, action, 0).state
            yield dict(enumerate(np.roll(np.asarray(seated.scores), -first).tolist())), 1

    def draw(self, state: Any) -> Any:
        import pygame  # These are slow to import.
        from matplotlib import colormaps

        if self._is_minatar:  # A colour for each channel.
            seen = np.asarray(state.game.observation)
            kinds = (seen * np.arange(1, 1 + seen.shape[-1])).max(-1).repeat(30, 0).repeat(30, 1)
            return colormaps["cubehelix"](kinds / seen.shape[-1], bytes=True)
        svg = state.game.to_svg()
        if "<text" in svg or "<image" in svg:  # pygame would silently leave them out.
            return None
        picture = pygame.image.load(io.BytesIO(svg.encode()), "svg")
        return pygame.surfarray.array3d(picture).swapaxes(0, 1)


def _is_over(game: Any) -> Any:
    return game.terminated | game.truncated


def _space_like(seen: Any) -> gym.Space:
    if isinstance(seen, Mapping):
        return gym.spaces.Dict({key: _space_like(part) for key, part in seen.items()})
    has_cells = seen.ndim == 3 or (seen.ndim == 2 and seen.dtype.kind != "f")
    kind: Any = Board if has_cells and min(seen.shape[:2]) >= MIN_GRID_SIDE else gym.spaces.Box
    return kind(0, 1, seen.shape, bool) if seen.dtype == bool else kind(-np.inf, np.inf, seen.shape)
