"""Any algorithm's exploration noise, correlated in time.

`noise_repeat` applies to all environments. `sparse_noise_repeat` applies to those that are
searching: their rewards have given nothing to learn from yet. With dense rewards it would do harm,
since a run of steps counts as one sample of the policy gradient, and biases it towards less noise.

`last` is the state between rollouts. An environment's row has its phase, the steps left in its
current run of repeated noise, and then that run's noise.
"""

import math
from typing import Any

import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.envs.base import Rollout
from hotlap.nets.noise import Rng, library_of

FIRST_ROLLOUT, SEARCHING, LEARNING = range(3)
_DENSE_CORRELATION = 0.3
"""Rewards with more autocorrelation are dense. Locomotion has 0.5, and a cliff's penalties 0.2."""


def start(algo: Algorithm, model: Any, envs: int) -> Any:
    """The initial `last`, or None if no noise is repeated."""
    if not algo.rates().keys() & {"noise_repeat", "sparse_noise_repeat"}:
        return None
    one = algo.noise(np.random.default_rng(0), model, algo.final_rates(), 1)
    return np.zeros((envs, 2 + one.size), np.float32)


def draw(algo: Algorithm, rng: Rng, model: Any, rates: Rates, last: Any, *batch: int) -> Any:
    """The algorithm's `noise`, and the next `last`."""
    if "noise_repeat" not in rates and "sparse_noise_repeat" not in rates:
        return algo.noise(rng, model, rates, *batch), last
    xp, phase, runs = library_of(rng), last[:, :1], last[:, 1:]
    sparse = (phase == SEARCHING) * rates.get("sparse_noise_repeat", 1)
    longest = xp.maximum(sparse, rates.get("noise_repeat", 1))
    noise = algo.noise(rng, model, rates, math.prod(batch[:-1]), batch[-1])
    if xp is not np or longest.max() >= 2 or runs[:, 0].any():
        noise, runs = repeated(rng, noise, runs, longest[..., None])
    return noise.reshape(*batch, *noise.shape[2:]), xp.concatenate([phase, runs], 1)


def after(rollout: Rollout, rates: Rates, last: Any, xp: Any = np) -> Any:
    """`last`, with each environment's phase for the next rollout."""
    if "sparse_noise_repeat" not in rates or (xp is np and (last[:, 0] == LEARNING).all()):
        return last
    reward, phase = xp.where(rollout.valid, rollout.reward, 0), last[:, 0]
    # Only the first rollout can tell: later, a cost of actions would be correlated too.
    is_dense = autocorrelation(reward, xp) > _DENSE_CORRELATION
    if rollout.action.dtype.kind == "f":
        is_dense = is_dense | is_more_than_a_cost(reward, rollout.action, xp)
    learns = (phase == LEARNING) | has_event(reward, rollout.terminated, rollout.valid)
    learns = learns | ((phase == FIRST_ROLLOUT) & is_dense)
    phase = xp.where(learns, LEARNING, SEARCHING)
    return xp.concatenate([phase[:, None], last[:, 1:]], 1, dtype=np.float32)


def autocorrelation(reward: Any, xp: Any = np) -> Any:
    """The lag-1 autocorrelation of rewards, which is near 0 unless they depend on the state.

    An untrained policy's actions are nearly independent, so an action cost does not raise it.
    """
    centred = _centred(reward.ravel(), xp).reshape(reward.shape)
    return (centred[1:] * centred[:-1]).sum() / xp.maximum((centred**2).sum(), 1e-30)


def is_more_than_a_cost(reward: Any, action: Any, xp: Any = np) -> Any:
    """Whether each environment's reward changes at most steps, and not mainly by its action's size.

    That finds dense rewards whose state is drawn anew at each step, or that are mostly noise.
    """
    x, y = _centred(reward, xp), _centred((action.clip(-1, 1) ** 2).sum(-1), xp)
    is_a_cost = (x * y).sum(0) ** 2 >= (x**2).sum(0) * (y**2).sum(0) / 2
    return ((reward[1:] != reward[:-1]).sum(0) > len(reward) / 2) & ~is_a_cost


def _centred(x: Any, xp: Any) -> Any:
    """Centre along the first axis, and rescale so that squares neither overflow nor underflow."""
    change = x - x[0]
    change = change / xp.maximum(abs(change).max(0), 1e-30)
    return change - change.mean(0)


def has_event(reward: Any, terminated: Any, valid: Any) -> Any:
    """Whether each environment had a reward that ended its episode, or was followed by none."""
    stops = (reward[:-1] != 0) & (reward[1:] == 0) & valid[1:]
    return stops.any(0) | ((reward != 0) & terminated).any(0)


def run_lengths(uniform: Any, longest: Any) -> Any:
    """From 1 to `longest`, with the chance of n in proportion to 1 / (n (n + 1)).

    Short runs are the most common, but about as many steps fall in runs of 2 to 4 as in runs of
    20 to 40. So no time scale has to be chosen, as with pink noise (Eberhard et al., 2023).
    """
    return (1 // (1 - uniform * longest / (longest + 1))).clip(max=longest // 1)


def repeated(rng: Rng, noise: Any, last: Any, longest: Any) -> tuple[Any, Any]:
    """Noise of (time, environment, ...) in which each draw lasts for a run of steps.

    Each step's noise keeps its distribution, whichever that is. Epsilon-greedy becomes the
    temporally extended kind of Dabney et al. (2021). This `last` is without the phase.
    """
    xp, (steps, envs) = library_of(rng), noise.shape[:2]
    lengths = run_lengths(rng.random((envs, steps, 1), np.float32), longest)
    fresh = xp.concatenate([lengths, noise.reshape(steps, envs, -1).swapaxes(0, 1)], -1)
    runs = xp.concatenate([last[:, None], fresh], 1, dtype=np.float32)
    ends = runs[..., 0].cumsum(1)
    # With the environments' times laid end to end, one search finds the run of every step.
    starts = np.arange(envs) * steps
    in_order = (xp.minimum(ends, steps).astype(np.int32) + starts[:, None]).ravel()
    index = xp.searchsorted(in_order, starts + np.arange(steps)[:, None], side="right")
    draws = runs.reshape(ends.size, -1)[index, 1:]
    left = ends.ravel()[index[-1], None] - steps
    return draws.reshape(noise.shape).astype(noise.dtype), xp.concatenate([left, draws[-1]], -1)
