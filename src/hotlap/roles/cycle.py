"""One cycle of training on environments written in JAX, as a pure function.

It acts and steps, adds to the buffer, and makes the updates that are due. A loop of it is a whole
run, and a vmap of it is several seeds.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Across, State
from hotlap.envs.base import Rollout
from hotlap.jaxenvs.batch import Batch, Report, Running
from hotlap.nets.cells import masked_carry
from hotlap.nets.noise import KeyedGenerator
from hotlap.roles import exploration
from hotlap.roles.device_buffers import DeviceBuffer
from hotlap.roles.device_opponents import Pool, seated

MOST_UPDATES = 2
"""The most updates in one cycle. Fewer fall due on average, so no backlog can grow."""


class Acting(NamedTuple):
    envs: Running
    carry: Any
    pool: Pool | None


class TrainState(NamedTuple):
    learner: State
    acting: Acting
    buffer: Any
    key: Any
    last_noise: Any


class Hyper(NamedTuple):
    """A cycle's inputs that depend only on the step count, and so are the same for all seeds.

    `step` is two 32-bit halves. `rates` has a row for each update, of which the first also acts.
    """

    step: Any
    at_random: Any
    updates: Any
    rates: Any


def collect(
    algo: Algorithm,
    model: Any,
    batch: Batch,
    acting: Acting,
    noise: Any,
    held: Any,
    branching: bool,
    warm_up: tuple[Any, Array] | None = None,
) -> tuple[Acting, Rollout, Report]:
    """A step for each row of `noise`. `warm_up` is whether to act at random, and draws for it."""
    pool, advance = seated(algo, model, batch, acting.envs, acting.pool, branching)

    def step(acting: Acting, drawn: Any) -> Any:
        (running, carry, pool), (noise, draws) = acting, drawn
        seen, mask = batch.look(running.episode)
        noise = noise if held is None else (noise, held)
        action, carry, notes = algo.act_and_note(model, seen, mask, carry, noise)
        if warm_up:
            space = batch.spec.actions
            action = jnp.where(warm_up[0], space.from_draws(draws, space.legal(seen, mask)), action)
        running, pool, stepped = advance(running, pool, batch.decode(action))
        carry = masked_carry(carry, ~stepped.report.ended)
        return Acting(running, carry, pool), (seen, mask, action, notes, stepped)

    drawn = noise, warm_up and warm_up[1]
    after, (seen, mask, action, notes, stepped) = jax.lax.scan(
        step, acting._replace(pool=pool), drawn
    )
    rollout = Rollout(
        observation=seen,
        mask=mask,
        reward=stepped.reward,
        terminated=stepped.terminated,
        truncated=stepped.truncated,
        next_observation=stepped.next_observation,
        valid=stepped.valid,
        action=action,
        held_noise=None if held is None else jnp.broadcast_to(held, (len(action), *held.shape)),
        carry=acting.carry,
        notes=notes,
        next_mask=stepped.next_mask if algo.data().next_masks else None,
    )
    return after, rollout, stepped.report


@dataclasses.dataclass(frozen=True)
class Cycle:
    """`length` steps of each environment. `size` is that of the algorithm's `update_noise`."""

    batch: Batch
    buffer: DeviceBuffer
    length: int
    size: int
    rate_names: tuple[str, ...]
    branching: bool
    across: Across

    def __call__(self, algo: Algorithm, state: TrainState, hyper: Hyper) -> Any:
        """The next state, a report of each step, and each metric with a value for each update."""
        key = jax.random.fold_in(jax.random.fold_in(state.key, hyper.step[0]), hyper.step[1])
        rng, model, data = KeyedGenerator(key), state.learner.model, algo.data()
        shape = self.length, self.batch.size
        held = algo.held_noise(rng, model, self.batch.size)
        rates = self._rates(hyper, 0)
        noise, last = exploration.draw(algo, rng, model, rates, state.last_noise, *shape)
        draws = rng.random((*shape, self.batch.spec.actions.width))
        warm_up = (hyper.at_random, draws) if data.warm_up else None
        acting = Acting._make((*self.across.split(state.acting[:2]), state.acting.pool))
        acting, rollout, report = collect(
            algo, model, self.batch, acting, noise, held, self.branching, warm_up
        )
        last = exploration.after(rollout, rates, last, jnp)
        stored = self.buffer.add(data, state.buffer, rollout)

        @jax.jit  # So that one trace serves both the metrics' names and the loop.
        def learn(number: Array, learner: State, stored: Any) -> Any:
            rng, rates = (
                KeyedGenerator(jax.random.fold_in(key, ~number)),
                self._rates(hyper, number),
            )
            batch, slots = self.buffer.sample(data, stored, rollout, rng, rates)
            noise = algo.update_noise(rng, learner.model, self.size)
            learner, count, metrics, errors = algo.update(learner, batch, noise, rates, self.across)
            stored = self.buffer.learned(data, stored, slots, errors)
            return learner, stored, {**metrics, "updates": count}

        def update(number: Array, loop: Any) -> Any:
            *after, metrics = learn(number, *loop[:2])
            return *after, jax.tree.map(lambda x, new: x.at[number].set(new), loop[2], metrics)

        names = learn.eval_shape(hyper.updates, state.learner, stored)[2]
        first = state.learner, stored, dict.fromkeys(names, jnp.zeros(MOST_UPDATES))
        # On-policy, the count is a constant 1. A variable count makes a GPU wait for the host.
        count = 1 if stored is None else hyper.updates
        learner, stored, metrics = jax.lax.fori_loop(0, count, update, first)
        return TrainState(learner, acting, stored, state.key, last), report, metrics

    def _rates(self, hyper: Hyper, update: Any) -> dict[str, Array]:
        return dict(zip(self.rate_names, hyper.rates[update], strict=True))
