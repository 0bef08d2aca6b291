"""Reads FILE.npz or minari:ID: its spec, and its valid episodes."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hotlap.core import machine, paths, terminal
from hotlap.core.errors import UsageError
from hotlap.datasets import inference, logged, npz
from hotlap.datasets.demonstrations import Demonstration, Demonstrations
from hotlap.datasets.logged import MASKS, MINARI
from hotlap.envs.base import Options
from hotlap.spaces import masks
from hotlap.spaces.actions import Actions
from hotlap.spaces.entities import LEAST_ROOM, ListTooLong
from hotlap.spaces.fields import BadData
from hotlap.spaces.spec import Spec

_MOST_DAMAGED, _FAULTS_TO_GIVE_UP = 0.25, 100


def spec_of(name: str, options: Options, spaces: Any = None, stacked: bool = False) -> Spec:
    """The spec of `spaces`, or else of the dataset's own. It has masks if the dataset does."""
    is_minari = name.startswith(MINARI)
    with logged.outline(name) if is_minari else npz.outline(paths.anchored(name)) as (own, arrays):
        is_inferred = not (spaces or own)
        spaces = spaces or own or inference.spaces_of(arrays)
        first = {
            key: x[:1]
            for key, x in arrays.items()
            if key.startswith("observations.") and np.shape(x)
        }
        seen = inference.nested(first).get("observations")
        has_masks = any(key.startswith(MASKS) for key in arrays)

    def find_mask(actions: Actions) -> masks.MaskSource | None:
        found = masks.find_mask(options.mask, actions, seen, {}, lambda _: has_masks)
        return masks.ARGUMENT if found and has_masks and options.mask == "auto" else found

    spec = Spec.of(spaces[0], spaces[1], options.reading, find_mask, stacked)
    if is_inferred:
        read, chosen = options.reading.logged or (spec.observations, spec.actions)
        reading = dataclasses.replace(spec.reading, logged=(read, chosen))
        spec = Spec(read, chosen, spec.mask, reading)
    return spec.grown(LEAST_ROOM) if spec.has_unmeasured_lists else spec


def read(name: str, spec: Spec, time_limit: int | None) -> tuple[Spec, Demonstrations]:
    """The episodes, and `spec` with room for their longest list."""
    return gathered(_valid_episodes(name, spec, time_limit), spec)


def gathered(episodes: Iterable[Demonstration], spec: Spec) -> tuple[Spec, Demonstrations]:
    """Concatenate the episodes. Each is freed once copied, unless its lists may need padding."""
    if spec.rooms:
        episodes = list(episodes)
        for episode in episodes:
            for place, field in spec.observations.lists.items():
                if (room := episode.observation[place].shape[1]) > field.room:
                    spec = spec.grown(room)
        episodes = (x._replace(observation=spec.refit(x.observation)) for x in episodes)
    return spec, Demonstrations(_counted(episodes, spec))


def _counted(episodes: Iterable[Demonstration], spec: Spec) -> Iterator[Demonstration]:
    steps = clipped = checked = 0
    for episode in episodes:
        steps, clipped = steps + len(episode.reward), clipped + episode.clipped
        if steps > checked:
            machine.require_memory((steps // 8) * spec.observation_bytes, "Further episodes")
            checked = steps + steps // 8
        yield episode
    if clipped:
        terminal.say(f"{clipped:,} of {steps:,} actions were beyond the limits, and are clipped.")


def _valid_episodes(name: str, spec: Spec, time_limit: int | None) -> Iterator[Demonstration]:
    """Skip a few damaged episodes. If many are, the data does not fit, and is refused."""
    faults, read, empty = list[str](), 0, 0
    episodes: Iterator[logged.Logged | BadData]
    if name.startswith(MINARI):
        episodes = logged.from_minari(name)
    else:
        episodes = npz.read(paths.anchored(name), spec, time_limit)
    for read, episode in enumerate(episodes, 1):
        try:
            if isinstance(episode, BadData):
                raise episode
            if len(episode.rewards):
                yield _with_room(episode, spec)
            else:
                empty += 1
        except BadData as error:
            faults.append(f"In episode {read - 1:,} of {name}, {error}.")
        if len(faults) == read == _FAULTS_TO_GIVE_UP:
            break
    if len(faults) > _MOST_DAMAGED * read:
        raise UsageError(f"{faults[0]} Of the {read:,} episodes read, {len(faults):,} do not fit.")
    if len(faults) + empty == read:
        raise UsageError(f"{name} has no whole step: an observation, an action and what followed.")
    if faults:
        terminal.say(f"{len(faults):,} of {read:,} episodes are damaged, and left out. {faults[0]}")
    if empty:
        terminal.say(f"{empty:,} of {read:,} episodes have no whole step, and are left out.")


def _with_room(episode: logged.Logged, spec: Spec) -> Demonstration:
    try:
        return episode.as_demonstration(spec)
    except ListTooLong as error:
        return _with_room(episode, spec.grown(error.room))
