"""Upgrades of data stored in earlier formats. Formats 1 and 2 have the same state."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from hotlap.runs.upgrade import networks

State = dict[str, Any]


_ADDED = {
    **{"subtract_background": False, "td_loss": "huber", "send_every": 16, "norm_obs": False},
    **{"exchange_every": "minibatch", "max_entities": "auto", "sparse_rewards": False},
    **{"imitate_steps": 20_000, "imitate_updates": 4000, "self_play": "auto", "pool_size": 16},
    **{"compiler": "auto", "policy_lag": 0, "devices": 1, "precision": "auto"},
    **dict.fromkeys(("eval_max_repeats", "train_max_episode_steps", "picks", "imitation"), "none"),
    **{"critic_hidden": "none", "frame_stack": 1, "roles": ["shared"], "held_out": "auto"},
    **{"her": False, "clipped_double_q": 1.0},
    **{"search_steps": 200_000, "search_starts": 1, "search_corrections": 3},
    **{"batch_norm": False, "norm_reward": False, "atoms": "none", "policy_delay": 1},
    **{"ent_coef_init": 1.0, "entropy_per_dimension": -1.0},
    **{"layer_norm": False, "quantiles": "none", "munchausen": "none", "temperature": 0.03},
    **dict.fromkeys(("noise_repeat", "sparse_noise_repeat", "exploration_bonus"), "none"),
    **{name: [] for name in ("ignore", "critic_only", "grids", "teams", "norm_obs_keys")},
}


def of_settings(settings: Mapping[str, Any], known: Container[str] = _ADDED) -> dict[str, Any]:
    """Add the `known` settings that a run is too old to have, with their values of that time."""
    return {**{name: value for name, value in _ADDED.items() if name in known}, **settings}


def of_arguments(env: str | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add the environment's arguments that a run is too old to have, likewise."""
    family = (env or "").partition("/")[0]
    added: dict[str, Any] = {"sticky_actions": 0.0} if family in ("mario", "retro", "mame") else {}
    added |= {"actions": ["all"], "repeat": 1} if family == "football" else {}
    added |= {"impl": "jax"} if family == "playground" and ":" not in (env or "") else {}
    added |= {"mode": "none", "difficulty": "none"} if family == "ALE" else {}
    added |= {"reward": "shaped", "flag_reward": 5.0} if family == "mario" else {}
    return added | dict(arguments)


def of_spaces(spaces: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """Format 3, the first with games, recorded only how the players take turns."""
    return {"game": {}, **spaces} if version == 3 else spaces


def of_run(state: State, version: int, model: Any) -> State:
    """Upgrade a run's state. Self-play's earlier policies are upgraded only if `model` is given."""
    if version >= 4:
        return state
    runner = state["runner"] if version == 3 else _runner(state)
    runner["learner"]["arrays"] = of_arrays(runner["learner"]["arrays"], version)
    if "replay" in runner.get("buffer", ()) and "opponents" in runner.get("actor", ()):
        pool = runner["actor"]["opponents"]
        pool["versions"] = [networks.repacked(packs, model) for packs in pool["versions"]]
    history = {"episode_length": 0.0, "eval_steps": 0, "eval_episodes": 0, **state["history"]}
    return state | {"runner": runner, "history": history}


def _runner(state: State) -> State:
    old, history = state.pop("trainer"), state["history"]
    if "core" in old:
        return _with_replay(old["core"]) | {"actor": old["collector"]}
    if "replay" in old:
        return _with_replay(old) | {"waited": old["waited"]}
    if "collector" not in old:
        return {"learner": {"arrays": old["learner"]}}
    buffer = old["collector"] | {"steps": history["step"]}
    learner = _learner(old, history["updates"], history["step"])
    return {"actor": old["collector"], "buffer": buffer, "learner": learner}


def of_agent(state: State, version: int) -> State:
    state = state if version >= 3 else state | _with_replay(state["core"])
    state["learner"]["arrays"] = of_arrays(state["learner"]["arrays"], version)
    return state | {"model": of_arrays(state["model"], version)}


def of_arrays(arrays: State, version: int) -> State:
    """Up to format 2, running statistics were variances, to which 1e-8 was added in use."""
    arrays = dict(arrays)
    for name in [name for name in arrays if version < 3 and name.endswith(".variance")]:
        if (stem := name.removesuffix("variance")) + "samples" in arrays:
            arrays[stem + "deviation"] = np.asarray(np.sqrt(arrays.pop(name) + np.float32(1e-8)))
    return networks.renamed(arrays) if version < 4 else arrays


def _with_replay(old: State) -> State:
    steps, updates, owed, learned_at = old["counts"]
    buffer = {"steps": steps, "owed": owed, "empty_at": 0, "replay": old["replay"]}
    return {"buffer": buffer, "learner": _learner(old, updates, learned_at)}


def _learner(old: State, updates: int, learned_at: int) -> State:
    counts = {"updates": updates, "learned_at": learned_at}
    return {"arrays": old["learner"], "random_state": old["random_state"], **counts}
