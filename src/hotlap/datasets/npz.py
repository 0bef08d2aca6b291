"""Logged episodes from an .npz file: what its arrays are called, and where its episodes end."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import archive
from hotlap.datasets.logged import MASKS, Logged, array_name
from hotlap.spaces.spec import Spec

Arrays = dict[str, Any]

_SPELLINGS = {
    "observations": "observation obs states state",
    "next_observations": "next_observation next_obs new_obs obs_next next_states next_state",
    "actions": "action acts act",
    "rewards": "reward rews rew",
    MASKS: "action_mask masks mask",
    "terminations": "termination terminated terminateds terminals terminal is_terminal",
    "truncations": "truncation truncated truncateds timeouts timeout time_outs time_out",
    "dones": "done is_last ends episode_ends episode_end",
    "episode_starts": "episode_start is_first starts",
    "episode_lengths": "lengths traj_lengths",
    "episode_ids": "episode_id episode_index episode_idx episodes episode eps_id traj_id "
    "trajectory_id",
    "timesteps": "timestep steps step t",
}
"""Other names for each array. If a file has several, the first in this list is used."""

_MOST_JUMPS = 0.2
"""The share of rows that may be unmarked breaks, before the file counts as shuffled."""


UNKNOWN = 0
"""Stands for the time limit if there is no environment to give one."""


@contextlib.contextmanager
def outline(path: Path) -> Iterator[tuple[None, Arrays]]:
    """No spaces, and the file's arrays. `masks` with one number a step are not action masks."""
    with archive.opened(path) as stored:
        arrays = _renamed(stored, True, path).items()
        yield None, {k: x for k, x in arrays if _root(k) != MASKS or math.prod(x.shape[1:]) > 1}


def read(path: Path, spec: Spec, time_limit: int | None) -> Iterator[Logged]:
    with archive.opened(path) as stored:
        yield from _episodes(_renamed(stored, bool(spec.mask), path), path, spec, time_limit)


def _episodes(arrays: Arrays, path: Path, spec: Spec, time_limit: int | None) -> Iterator[Logged]:
    rewards = arrays.pop("rewards")
    roots = "observations", "actions", *[MASKS] * bool(spec.mask)
    columns = {name: arrays.pop(name) for name in list(arrays) if _root(name) in roots}
    after = {name: arrays.pop(f"next_{name}") for name in columns if f"next_{name}" in arrays}
    for name, array in after.items():
        if array.shape != (shape := columns[name].shape):
            raise UsageError(f"In {path}, next_{name} has shape {array.shape}, and {name} {shape}.")
    # The padding of a list may hold anything.
    plain = (x for i, x in enumerate(spec.observations.fields) if i not in spec.observations.lists)
    compared = {array_name("observations", *field.path) for field in plain} & after.keys()
    marks = _EpisodeEnds(arrays, len(rewards), path)
    marks.find_jumps([(after[name], columns[name]) for name in compared])
    stops, terminated = marks.episodes(time_limit)
    if arrays:
        terminal.say(f"Warning: these arrays of {path} are not read: {', '.join(arrays)}.")

    longer = len(rewards) + len(stops)
    with_last = {x for x in columns if columns[x].shape[:1] == (longer,) and _root(x) != "actions"}
    for name in columns.keys() - with_last:
        if (shape := columns[name].shape)[:1] != (len(rewards),):
            raise UsageError(f"In {path}, {name} has shape {shape}, for {len(rewards):,} rewards.")
    has_last = all(x in after or x in with_last for x in columns if _root(x) == "observations")
    for number, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        # If its last observation was not logged and is needed, its last step is left out.
        steps = stop - start - (not (has_last or terminated[number]))
        rows = {"observations": steps + 1, "actions": steps, MASKS: stop - start}
        own = {name: columns[name][start + number : stop + number + 1] for name in with_last}
        for name in columns.keys() - with_last:
            first = columns[name][start:stop]
            last = after[name][stop - 1 : stop] if name in after else first[-1:]
            own[name] = np.concatenate([first, last])[: rows[_root(name)]]
        yield Logged(own, rewards[start : start + steps], bool(terminated[number]))


class _EpisodeEnds:
    """Finds where episodes end. It removes the arrays that it uses from `arrays`."""

    def __init__(self, arrays: Arrays, steps: int, path: Path) -> None:
        self._arrays, self._steps, self._path = arrays, steps, path
        self._has_terminations, self._has_next = "terminations" in arrays, False
        self._has_truncations = "truncations" in arrays
        self._terminated, self._truncated = self._flags("terminations"), self._flags("truncations")
        self._ended = self._flags("dones", first_row=1) | np.roll(self._flags("episode_starts"), -1)
        if self._numbers("episode_lengths").sum() == steps > 0:
            self._ended[np.cumsum(arrays.pop("episode_lengths"), dtype=int) - 1] = True
        if len(self._numbers("timesteps")) == steps > 0:
            times = np.ravel(arrays.pop("timesteps"))
            self._ended[:-1] |= (falls := times[1:] <= times[:-1])
            self._require_order(np.sum(falls & (times[1:] > times.min())), "timesteps")
        if np.size(arrays.get("episode_ids", ())) == steps > 0:
            ids = np.ravel(arrays.pop("episode_ids"))
            self._ended[:-1] |= (changes := ids[1:] != ids[:-1])
            self._require_order(changes.sum() + 1 - len(np.unique(ids)), "episode_ids")

    def find_jumps(self, pairs: list[tuple[Any, Any]]) -> None:
        """Mark a truncation wherever a row's next observation is not the next row's observation."""
        jumps = np.zeros(self._steps, bool)
        for nexts, own in (pair for pair in pairs if pair[0].shape[:1] == (self._steps,)):
            is_float, self._has_next = nexts.dtype.kind == own.dtype.kind == "f", True
            for rows in archive.blocks(nexts, self._steps - 1):
                after, then = nexts[rows], own[rows.start + 1 : rows.stop + 1]
                same = np.isclose(after, then, equal_nan=True) if is_float else after == then
                jumps[rows] |= ~same.all(tuple(range(1, same.ndim)))
        jumps &= ~(self._terminated | self._truncated | self._ended)
        self._require_order(jumps.sum(), "next_observations")
        if jumps.any():
            self._say(f"{jumps.sum():,} unmarked ends were found from next_observations.")
        self._truncated |= jumps

    def episodes(self, time_limit: int | None) -> tuple[list[int], np.ndarray]:
        """The row after each episode's last, and whether it terminated."""
        marked = self._truncated | self._ended
        stops = sorted(
            {*(np.flatnonzero(self._terminated | marked) + 1).tolist(), self._steps} - {0}
        )
        if not (self._has_next or marked[:-1].any()):
            stops = self._cut_at(time_limit, stops)
        last = np.array(stops, int) - 1
        tells_apart = self._has_truncations or (self._has_terminations and marked[:-1].any())
        if time_limit == UNKNOWN and not tells_apart:
            self._say(
                "no end is marked as a time limit's, after which rewards would have gone on. "
                "If there was a limit, add the array truncations."
            )
        if self._has_terminations:
            return stops, self._terminated[last]
        at_limit = np.diff([0, *stops]) == time_limit
        return stops, self._ended[last] & ~self._truncated[last] & ~at_limit

    def _cut_at(self, limit: int | None, stops: list[int]) -> list[int]:
        """Add ends at the time limit, if a file has neither truncations nor next observations."""
        for name, array in self._arrays.items():
            is_column = array.size == self._steps and array.dtype.kind in "fiub"
            inside = np.unique(np.ravel(array)[~self._terminated]) if is_column else ()
            # It looks like done flags, their negation, or dm_env's step types.
            if len(inside) > 1 and np.isin(inside, (0, 1, 2)).all():
                raise UsageError(
                    f"In {self._path}, {name} may mark the ends of episodes. If it does, call it "
                    "truncations or terminations. If not, leave it out."
                )
        if not self._has_terminations and len(stops) < 2:
            raise UsageError(
                f"Nothing in {self._path} marks where its episodes end. "
                "Add the arrays terminations and truncations."
            )
        spans = zip([0, *stops], stops, strict=False)
        cuts = [i for start, stop in spans if limit for i in range(start + limit, stop, limit)]
        if cuts:
            self._say(f"{len(cuts):,} unmarked ends were put at the time limit of {limit:,} steps.")
        return sorted(stops + cuts)

    def _flags(self, name: str, first_row: int = 0) -> np.ndarray:
        """Starts and ends may also be listed as row numbers, which count from `first_row`."""
        values = np.ravel(self._arrays.pop(name, np.zeros(self._steps)))
        if len(values) == self._steps and np.isin(values, (0, 1)).all():
            return values.astype(bool)
        if name in ("dones", "episode_starts") and values.dtype.kind in "iu":
            flags = np.isin(np.arange(self._steps) + first_row, values)
            if flags.sum() == len(values) and flags[-first_row]:
                return flags
        raise UsageError(
            f"In {self._path}, {name} must hold a 0 or a 1 for each of {self._steps:,} rewards."
        )

    def _numbers(self, name: str) -> np.ndarray:
        values = np.ravel(self._arrays.get(name, ()))
        return values if values.dtype.kind in "fiu" and (values >= 0).all() else np.zeros(0)

    def _require_order(self, jumps: int, name: str) -> None:
        if jumps > _MOST_JUMPS * self._steps:
            raise UsageError(
                f"In {self._path}, {name} shows that {jumps:,} of {self._steps:,} rows do not "
                "follow the row before. They seem shuffled, or to be of several environments in "
                "turn. Save each episode's steps in order, with its end marked."
            )

    def _say(self, text: str) -> None:
        terminal.say(f"In {self._path}, {text}")


def _root(name: str) -> str:
    return name.partition(".")[0]


def _renamed(stored: Arrays, has_mask: bool, path: Path) -> Arrays:
    """The arrays under Hotlap's names. The required ones are checked."""
    arrays = {array_name(name): array for name, array in stored.items()}
    roots, names = {_root(name).strip().lower(): _root(name) for name in arrays}, {}
    for name, others in _SPELLINGS.items():
        found = [roots[x] for x in (name, *others.split()) if x in roots]
        if found and (has_mask or name != MASKS):
            names[name if name in roots.values() else found[0]] = name
    arrays = {names.get(_root(k), _root(k)) + k[len(_root(k)) :]: x for k, x in arrays.items()}
    if not {"observations", "actions"} <= set(map(_root, arrays)) or "rewards" not in arrays:
        raise UsageError(
            f"{path} needs the arrays observations, actions and rewards, and terminations and "
            f"truncations to mark the episodes' ends. It has {', '.join(arrays) or 'none'}."
        )
    arrays["rewards"] = rewards = np.atleast_1d(arrays["rewards"])
    if rewards.size != len(rewards) or not rewards.size:
        raise UsageError(
            f"In {path}, rewards has shape {rewards.shape}. Give every array a row for each step, "
            "with the episodes end to end."
        )
    return arrays
