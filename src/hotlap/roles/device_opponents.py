"""The opponents of `opponents.py` as arrays and pure functions, for a compiled rollout."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.envs.base import Envs
from hotlap.jaxenvs.batch import Batch, Running, Stepped, any_of, where_rows
from hotlap.jaxenvs.turns import GameEnvs, Turn, move
from hotlap.nets.noise import KeyedGenerator
from hotlap.roles.actor import Explorer
from hotlap.roles.opponents import FIRST_INTERVAL, PRESENT, STEPS_BETWEEN_DRAWS, groups_of
from hotlap.roles.state import packing_of

_OWN_KEY = np.uint32(2**32 - 2)
"""Folded into the first game's key. No step of that game has this number."""

_LONGEST_INTERVAL = 2**30


class Pool(NamedTuple):
    """Past versions of the weights. Each pack of `versions` has a row for each, which never moves.

    `order` lists the rows: the `count` saved versions, oldest first, and then the current weights.
    `playing` is each group's index into that list. `counts` are the interval between versions, and
    the steps since the last save and the last draw. `carry` is the recurrent state of each game's
    opponents, and `rates` are their exploration rates.
    """

    versions: Any
    order: Any
    count: Any
    playing: Any
    counts: Any
    carry: Any
    rates: Any


Advance = Callable[[Running, Any, Any], tuple[Running, Any, Stepped]]
"""A step of a batch, from its state, its pool and the actions."""


def seated(
    algo: Algorithm, model: Any, batch: Batch, running: Running, pool: Pool | None, branching: bool
) -> tuple[Pool | None, Advance]:
    """Update the pool before a rollout. Also returns a step function that plays its opponents."""
    if pool is None:

        def alone(running: Running, _: None, actions: Any) -> Any:
            running, stepped = batch.step(running, actions, branching)
            return running, None, stepped

        return None, alone

    packing = packing_of(model, algo.independent_part, "model")
    pool, rows = _drawn(pool, packing.pack(model, jnp), KeyedGenerator(_key(running, 0)))
    weights, groups, rates = [pack[rows] for pack in pool.versions], len(rows), pool.rates
    each = math.ceil(batch.size / groups)
    blank = batch.spec.actions.zeros(each)

    def in_groups(x: Any) -> Any:
        whole = jnp.concatenate([x, *[x[:1]] * (groups * each - batch.size)])
        return whole.reshape(groups, each, *x.shape[1:])

    def group_acts(given: Any) -> Any:
        packs, key, (moving, seen, mask, carry) = given

        def act() -> Any:
            noise = algo.noise(KeyedGenerator(key), model, rates, each)
            return algo.act(packing.unpack(packs), seen, mask, carry, noise)

        return jax.lax.cond(any_of(moving), act, lambda: (blank, carry)) if branching else act()

    def others_act(running: Running, turn: Turn, carries: Any, key: Any) -> Any:
        is_asked = turn.moving[:, None] & (
            turn.mover[:, None] == np.arange(batch.functions.seats - 1)
        )
        own = jax.tree.map(lambda x: jnp.where(is_asked[..., None], x, 0).sum(1), carries)
        inputs = jax.tree.map(in_groups, (turn.moving, *batch.look(running.episode), own))
        acted = jax.lax.map(group_acts, (weights, jax.random.split(key, groups), inputs))
        action, own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: batch.size], acted)
        own = jax.tree.map(lambda x: x[:, None], own)
        return batch.decode(action), where_rows(is_asked, own, carries)

    def advance(running: Running, pool: Pool, actions: Any) -> Any:
        key = _key(running, 1)

        def one_move(loop: Any) -> Any:
            """The learner's move is the first iteration, so that the game is compiled only once."""
            number, running, turn, carries = loop
            given = running, turn, carries, jax.random.fold_in(key, number)
            chosen, carries = jax.lax.cond(
                number > 0, others_act, lambda *_: (actions, carries), *given
            )
            running, turn = move(batch, running, turn, chosen, branching)
            carries = where_rows(turn.is_new, jax.tree.map(jnp.zeros_like, carries), carries)
            return number + 1, running, turn, carries

        first = np.int32(0), running, Turn.first(batch), pool.carry
        _, running, turn, carry = jax.lax.while_loop(lambda x: any_of(x[2].moving), one_move, first)
        counts = pool.counts + np.array([0, batch.size, batch.size], np.int32)
        return running, pool._replace(counts=counts, carry=carry), turn.stepped

    return pool, advance


def _key(running: Running, purpose: int) -> Any:
    """A key derived from the games' own state, so that a checkpoint needs no other."""
    key = jax.random.fold_in(running.key[0], _OWN_KEY - np.uint32(purpose))
    return jax.random.fold_in(key, running.steps[0])


def _drawn(pool: Pool, weights: list[Any], rng: KeyedGenerator) -> tuple[Pool, Any]:
    """`Opponents.use` as a pure function. It also returns each group's row of `versions`."""
    order, room, (interval, since_kept, since_drawn) = pool.order, len(pool.order) - 1, pool.counts
    present = order[pool.count]
    pairs = zip(pool.versions, weights, strict=True)
    versions = [jax.lax.dynamic_update_index_in_dim(x, new, present, 0) for x, new in pairs]
    draws = (since_drawn >= STEPS_BETWEEN_DRAWS) & (room > 0)
    keeps = draws & (since_kept >= interval)
    is_full = (count := pool.count + keeps) > room
    order = jnp.where(is_full, order[np.r_[1 : room + 1 : 2, 0 : room + 1 : 2]], order)
    count = jnp.where(is_full, count // 2, count)
    interval = jnp.where(is_full & (interval < _LONGEST_INTERVAL), 2 * interval, interval)
    drawn = rng.integers(-jnp.maximum(count, 1), count, len(pool.playing))
    playing = jnp.where(draws, jnp.maximum(drawn, PRESENT), pool.playing)
    counts = jnp.stack([interval, since_kept * ~keeps, since_drawn * ~draws])
    pool = pool._replace(
        versions=versions, order=order, count=count, playing=playing, counts=counts
    )
    return pool, jnp.where(playing == PRESENT, present, order[jnp.maximum(playing, 0)])


class PoolKeeper(Explorer):
    """An explorer with a `pool` of opponents for compiled rollouts, saved as by a `SelfPlayer`."""

    pool: Pool | None = None

    def __init__(self, algo: Algorithm, model: Any, envs: Envs, *seed: int) -> None:
        super().__init__(algo, model, envs, *seed)
        if isinstance(envs, GameEnvs):
            self._seats, self._room = envs.opponent_seats, envs.pool_size
            carries = [
                None if self.carry is None else self.carry.repeat(self._seats // envs.size, 0)
            ]
            self._fill([], np.array([PRESENT]), [FIRST_INTERVAL, 0, 0], carries)

    def save(self) -> dict[str, Any]:
        if self.pool is None:
            return super().save()
        pool, groups = jax.tree.map(np.array, self.pool), groups_of(self._seats, self._room)
        versions = [[pack[row] for pack in pool.versions] for row in pool.order[: pool.count]]
        interval, *since = pool.counts.tolist()
        self.envs.moves = max(since)  # Python has not counted them, and only differences matter.
        carry = None if pool.carry is None else pool.carry.reshape(self._seats, -1)
        return super().save() | {
            "opponents": {
                "versions": versions,
                "playing": np.resize(pool.playing, len(groups)),
                "counts": [interval, *(self.envs.moves - steps for steps in since)],
                "carries": [None if carry is None else carry[rows] for rows in groups],
            }
        }

    def restore(self, saved: dict[str, Any] | None, step: int) -> np.ndarray:
        restarted = super().restore(saved, step)
        if saved and self.pool:
            interval, *when = saved["opponents"]["counts"]
            counts = [interval, *(self.envs.moves - steps for steps in when)]
            self._fill(**saved["opponents"] | {"counts": counts})
        return restarted

    def _fill(self, versions: Any, playing: Any, counts: Any, carries: Any) -> None:
        rows = [*versions, *[self._weights] * (self._room + 1 - len(versions))]
        carry = None if self.carry is None else np.concatenate(carries)
        self.pool = Pool(
            versions=list(map(np.stack, zip(*rows, strict=True))),
            order=np.arange(len(rows), dtype=np.int32),
            count=np.array(len(versions), np.int32),
            playing=np.resize(playing, len(groups_of(self._size, self._room))).astype(np.int32),
            counts=np.minimum(counts, _LONGEST_INTERVAL).astype(np.int32),
            carry=None if carry is None else carry.reshape(self._size, -1, carry.shape[-1]),
            rates={k: np.array(x, np.float32) for k, x in self._algo.final_rates().items()},
        )
