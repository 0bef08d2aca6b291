"""Whole episodes of a policy on environments in JAX, as one compiled call on the model's device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.compute.arrays import Packing
from hotlap.compute.programs import CompiledCall
from hotlap.envs.episodes import Episode
from hotlap.jaxenvs.batch import Batch, Report
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.roles.actor import Actor
from hotlap.roles.state import Packs

_STEPS_A_CALL, _STEPS_A_CALL_WITH_NOISE = 1000, 100
"""Longer episodes take several calls, so that Ctrl-C works and the noise arrays stay small."""


class _Episodes(NamedTuple):
    """An episode's `report` is frozen once it stops `playing`."""

    playing: Any
    report: Report
    carry: Any
    last_action: Any
    repeats: Any


class _Play(NamedTuple):
    """Its state is the weights' packs, then the environments'. It also returns the step count."""

    batch: Batch
    packing: Packing

    def __call__(
        self, algo: Algorithm, state: Packs, episodes: _Episodes, noise: Any, cuts: Any
    ) -> Any:
        start, batch, (most_steps, most_repeats) = len(self.packing.groups), self.batch, cuts
        model = self.packing.unpack(state[:start])

        def step(loop: Any) -> Any:
            number, running, (playing, report, carry, last, repeats) = loop
            drawn = jax.tree.map(lambda x: x[number], noise)
            action, carry = algo.act(model, *batch.look(running.episode), carry, drawn)
            running, stepped = batch.step(running, action := batch.decode(action), False)
            report = jax.tree.map(lambda a, b: jnp.where(playing, a, b), stepped.report, report)
            action = _as_rows(action)
            same = [(a == b).all(1) for a, b in zip(action, last, strict=True)]
            repeats = repeats * jnp.stack(same).all(0) + 1
            playing &= ~report.ended & (repeats != most_repeats)
            return number + 1, running, _Episodes(playing, report, carry, action, repeats)

        first = np.int32(0), batch.packing.unpack(state[start:]), episodes
        steps, running, episodes = jax.lax.while_loop(
            lambda loop: (loop[0] < most_steps) & loop[2].playing.any(), step, first
        )
        return dict(enumerate(batch.packing.pack(running, jnp), start)), (steps, episodes)


def _as_rows(actions: Any) -> list[Any]:
    return [x.reshape(len(x), -1) for x in jax.tree.leaves(actions)]


class Playthrough(Actor):
    """Plays whole episodes in compiled calls, with the same noise that an `Actor` would draw."""

    def play(
        self, envs: JaxEnvs, seeds: Any, rates: Rates | None, steps: int, repeats: int | None
    ) -> list[tuple[Episode, bool]]:
        """An episode for each seed, and whether it was cut, after `steps` or `repeats`."""
        envs.place(placement := envs.batch.placed(self.placement))
        envs.reset(seeds)
        batch, call, wanted = envs.batch, None, np.arange(envs.size) < len(seeds)
        last = jax.eval_shape(
            lambda x: _as_rows(batch.decode(x)), envs.spec.actions.zeros(envs.size)
        )
        last = [np.zeros(x.shape, x.dtype) for x in last]
        episodes = _Episodes(
            wanted, Report.blank(batch), self.carry, last, np.zeros(envs.size, np.int32)
        )
        most = _STEPS_A_CALL if rates is None else _STEPS_A_CALL_WITH_NOISE
        function, state = _Play(batch, self._packing), [*self._weights, *envs.packs]
        while steps and episodes.playing.any():
            before = self.save_noise()
            cuts = np.array([min(steps, most), min(repeats or 0, 2**31 - 1)], np.int32)
            arguments = episodes, self._draw(rates, most), cuts
            call = call or CompiledCall(function, self._algo, state, arguments, placement)
            taken, episodes = call(*arguments)
            steps -= int(taken)
            self.restore_noise(before)
            self._draw(rates, int(taken))
        ends = envs.episodes(episodes.report._replace(ended=wanted))
        return [(episode, not episodes.report.ended[episode.env]) for episode in ends]

    def _draw(self, rates: Rates | None, steps: int) -> Any:
        if rates is None:
            return None
        rows = [self.noise(rates, self._size) for _ in range(steps)]
        return jax.tree.map(lambda *own: np.stack(own), *rows)
