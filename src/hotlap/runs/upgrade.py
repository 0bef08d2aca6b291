"""From the state that an earlier format stored to today's. Formats 1 and 2 stored the same."""

from typing import Any

State = dict[str, Any]


def of_run(state: State, version: int) -> State:
    if version >= 3:
        return state
    old, history = state.pop("trainer"), state["history"]
    runner: State
    if "core" in old:
        runner = _with_replay(old["core"]) | {"actor": old["collector"]}
    elif "replay" in old:
        runner = _with_replay(old) | {"waited": old["waited"]}
    elif "collector" in old:
        buffer = old["collector"] | {"steps": history["step"]}
        learner = _learner(old, history["updates"], history["step"])
        runner = {"actor": old["collector"], "buffer": buffer, "learner": learner}
    else:
        runner = {"learner": {"arrays": old["learner"]}}
    return state | {"runner": runner}


def of_agent(state: State, version: int) -> State:
    return state if version >= 3 else state | _with_replay(state["core"])


def _with_replay(old: State) -> State:
    steps, updates, owed, learned_at = old["counts"]
    buffer = {"steps": steps, "owed": owed, "replay": old["replay"]}
    return {"buffer": buffer, "learner": _learner(old, updates, learned_at)}


def _learner(old: State, updates: int, learned_at: int) -> State:
    counts = {"updates": updates, "learned_at": learned_at}
    return {"arrays": old["learner"], "random_state": old["random_state"], **counts}
