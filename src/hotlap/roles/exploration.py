"""Any algorithm's exploration noise, correlated in time by `noise_repeat`."""

import math
from typing import Any

import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Rates
from hotlap.nets.noise import Rng, library_of


def draw(algo: Algorithm, rng: Rng, model: Any, rates: Rates, last: Any, *batch: int) -> Any:
    """The algorithm's `noise`, and the next call's `last`."""
    if "noise_repeat" not in rates:
        return algo.noise(rng, model, rates, *batch), last
    noise = algo.noise(rng, model, rates, math.prod(batch[:-1]), batch[-1])
    noise, last = repeated(rng, noise, last, rates["noise_repeat"])
    return noise.reshape(*batch, *noise.shape[2:]), last


def start(algo: Algorithm, model: Any, envs: int) -> Any:
    """The first call's `last`."""
    if algo.noise_repeat is None:
        return None
    one = algo.noise(np.random.default_rng(0), model, algo.final_rates(), 1)
    return np.zeros((envs, 1 + one.size), np.float32)


def run_lengths(uniform: Any, longest: Any) -> Any:
    """From 1 to `longest`, with the chance of n in proportion to 1 / (n (n + 1)).

    Short runs are the most common, but about as many steps fall in runs of 2 to 4 as in runs of
    20 to 40. So no time scale has to be chosen, as with pink noise (Eberhard et al., 2023).
    """
    return (1 // (1 - uniform * longest / (longest + 1))).clip(max=longest // 1)


def repeated(rng: Rng, noise: Any, last: Any, longest: Any) -> tuple[Any, Any]:
    """Noise of (time, environment, ...) in which each draw lasts for a run of steps.

    Each step's noise keeps its distribution, whichever that is. Epsilon-greedy becomes the
    temporally extended kind of Dabney et al. (2021). `last` goes from one call to the next. For
    each environment it has the steps that are left of the present run, and then that run's draw.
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
