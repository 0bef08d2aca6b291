"""Larger batches for environments in JAX on a GPU, as far as a run's steps allow.

A GPU takes about as long for a batch of thousands as for a batch of ten. But learning needs enough
updates, so each rule keeps a minimum of them, and a short run keeps its CPU settings.
"""

from collections.abc import Mapping, Set
from typing import Any

from hotlap.core import schedules

Values = Mapping[str, Any]

_MOST_ENVS, _ROLLOUT_LENGTH, _EPOCHS, _MINIBATCHES = 4096, 32, 4, 8
_LEAST_ROLLOUTS, _LEAST_SINGLE_UPDATES, _LEAST_REPLAY_UPDATES = 200, 10_000, 200_000
_STEPS_EACH_IN_REPLAY, _WARM_UP_EACH = 4000, 64


def scaled(algorithm: str, now: Values, tuned: Set[str], chosen: Set[str]) -> Values:
    """The settings to change. `now` has those for a CPU.

    `chosen` names the settings that the user set, and `tuned` also those that a preset set.
    """
    if algorithm in ("ppo", "pqn"):
        return _with_epochs(now, tuned, chosen)
    if algorithm in ("dqn", "td3", "sac"):
        return _from_replay(now, tuned)
    return _with_one_update(now) if algorithm == "a3c" else {}


def _with_epochs(now: Values, tuned: Set[str], chosen: Set[str]) -> Values:
    """More environments, shorter rollouts, fewer and larger minibatches, and twice the rate."""
    rate = schedules.parse(now["learning_rate"])
    new: dict[str, Any] = {
        "n_steps": min(now["n_steps"], _ROLLOUT_LENGTH),
        "n_epochs": min(now["n_epochs"], _EPOCHS),
        "learning_rate": str(rate._replace(start=2 * rate.start, end=2 * rate.end)),
    }
    new = {} if "batch_size" in tuned else {k: v for k, v in new.items() if k not in tuned}
    length = {**now, **new}["n_steps"]
    most = _power_of_two(now["steps"] / _LEAST_ROLLOUTS / length)
    envs = now["envs"] if "envs" in chosen else max(now["envs"], min(most, _MOST_ENVS))
    size = min(envs, most) * length // _MINIBATCHES
    return new | {"envs": envs, "batch_size": size} if size > now["batch_size"] else {}


def _with_one_update(now: Values) -> Values:
    most = _power_of_two(now["steps"] / _LEAST_SINGLE_UPDATES / now["n_steps"])
    return {} if now["whole_episodes"] else {"envs": max(now["envs"], min(most, _MOST_ENVS))}


def _from_replay(now: Values, tuned: Set[str]) -> Values:
    """More environments for the same updates. A long run also gets fewer, larger batches."""
    most = _power_of_two(min(now["steps"], now["buffer_size"]) / _STEPS_EACH_IN_REPLAY)
    envs = now["envs"] if "envs" in tuned else max(now["envs"], min(most, _MOST_ENVS))
    new = {
        "envs": envs,
        "learning_starts": max(now["learning_starts"], _WARM_UP_EACH * min(envs, most)),
    }
    updates = now["steps"] * now["gradient_steps"] / now["train_freq"]
    fewer = _power_of_two(min(updates / _LEAST_REPLAY_UPDATES, envs / now["train_freq"]))
    if fewer > 1 and not tuned & {"train_freq", "gradient_steps"}:
        factors = {"train_freq": fewer, "target_update_interval": fewer, "batch_size": 2}
        new |= {name: now[name] * factors[name] for name in factors.keys() & now.keys()}
    return {name: value for name, value in new.items() if name not in tuned}


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)
