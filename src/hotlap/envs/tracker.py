"""What all host back ends share: episode totals, masks, checks, error context and autoreset."""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hotlap.core.errors import FAILURES
from hotlap.envs.base import Envs, Options, Step
from hotlap.envs.check import notices
from hotlap.envs.episodes import Episode, RunningEpisode
from hotlap.envs.source import Source
from hotlap.spaces import masks
from hotlap.spaces.fields import BadData, NotFinite
from hotlap.spaces.observations import Observation

IN_PLACE = object()
"""Stands for an observation that the back end has already written, along with its whole batch."""


class _NotLogged(BadData):
    """A state beyond those of the dataset that the observations were inferred from."""


class TrackedEnvs(Envs):
    """Makes step records for a back end that only resets its rows and gives their raw steps.

    `offset` numbers the rows within a larger batch.
    """

    _has_idled = False
    _resets_any_row = False
    """Whether an episode can be ended before its environment says so."""

    def __init__(self, source: Source, size: int, options: Options, offset: int = 0) -> None:
        self.name, self.size, self.options = source.label, size, options
        self._episodes = [RunningEpisode(offset + row, options.metrics) for row in range(size)]
        self._faults = dict[int, BadData]()

    @abc.abstractmethod
    def _reset(self, rows: Sequence[int], seeds: Sequence[int] | None) -> None:
        """Reset these environments, and `begin` their episodes. The first time, `_read_spaces`."""

    @abc.abstractmethod
    def _send(self, actions: np.ndarray, record: Step) -> Iterator[Any]:
        """The five values of a step, in Gymnasium's order, for each of the `_rows`."""

    def _give_up(self, row: int) -> Sequence[int]:
        """Called when a row's simulation blows up. Returns the rows whose episodes end with it."""
        return [row]

    def _has_method(self, name: str) -> bool:
        return False

    def _call(self, row: int, name: str) -> Any:
        """The mask that a row's environment gives by a method, if it `_has_method`."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._play(np.arange(self.size) < len(seeds))
        self._reset(self._rows, seeds)
        self._look_afresh()

    def step(self, actions: np.ndarray) -> Step:
        record = Step.blank(self.spec, self.size)
        self.step_into(actions.astype(self.spec.actions.dtype), record)
        return record

    def step_into(self, actions: np.ndarray, record: Step) -> None:
        before, mask, rewards, terminated, truncated, after, after_mask, valid, ended = record
        for index, array in enumerate(self.observation):
            before[index][...] = array
        if mask is not None and after_mask is not None:
            mask[...], after_mask[...] = self.mask, True
        if ended:
            terminated[...] = truncated[...] = False
            ended.clear()
        if self._has_idled:
            valid[...], rewards[...] = self._playing, 0
        steps, write, finite = self._send(actions, record), self._write, True
        for row in self._rows:
            episode = self._episodes[row]
            length = episode.length
            try:
                seen, reward, end, cut, info = next(steps)
                rewards[row] = episode.add(seen, reward, info)
                finite &= seen is not IN_PLACE and write(after, row, seen)
                if not end and (mask is not None or (self._late_mask_keys and info)):
                    self._read_mask(row, after, after_mask)
            except NotFinite as error:
                self._faults[row], episode.length = error, length + 1
            except _NotLogged as error:
                if not end:  # Many logs lack the states that episodes end in, which nothing reads.
                    self._blame(error, episode.env, length + 1)
            except FAILURES as error:
                self._blame(error, episode.env, length + 1)
            if end or cut:
                terminated[row], truncated[row] = end or terminated[row], cut
                ended.append(self._so_far(row))
        if self._faults or (not finite and self.spec.observations.first_non_finite(after)):
            self._end_blow_ups(record)
        self.observation, self.mask = after, after_mask
        if ended or self._has_idled:
            self._start_again([episode.env - self._episodes[0].env for episode in ended])

    def make_room(self, room: int) -> None:
        self.options = replace(self.options, reading=replace(self.spec.reading, room=room))
        del self.spec  # The next reset reads the spaces again.

    def native_observations(self) -> list[Any]:
        return [episode.observation for episode in self._episodes[: self.size]]

    def unfinished(self) -> list[Episode]:
        return list(map(self._so_far, self._rows))

    def _so_far(self, row: int) -> Episode:
        return self._episodes[row].so_far()

    def _read_spaces(self, spaces: Any, envs: Sequence[Any] = (), stacked: bool = False) -> None:
        """From the first row's first observation. `envs` are searched for anything to warn of."""
        first, setting = self._episodes[0], self.options.mask
        self.spec = spec = self.options.spec(spaces, first, self._has_method, stacked)
        self.notices = notices.find(envs, spaces[0], spec, setting, first.info)
        self._late_mask_keys = masks.late_keys(setting, spec.actions, spec.mask)
        self._write: Callable[[Observation, int, Any], bool] = spec.observations.write
        if spec.reading.logged and spec.observations.fields[0].counts:
            self._write = self._write_logged_state

    def _write_logged_state(self, batch: Observation, row: int, seen: Any) -> bool:
        try:
            return self.spec.observations.write(batch, row, seen)
        except BadData as error:
            raise _NotLogged(
                f"{error}. That space ({self.spec.observations}) was inferred from a dataset: "
                "train with the environment named"
            ) from None

    def _read_mask(self, row: int, batch: Observation, legal: np.ndarray | None) -> None:
        episode, spec = self._episodes[row], self.spec
        if legal is not None and spec.mask is not None:
            given = spec.mask.fetch(episode.observation, episode.info, partial(self._call, row))
            legal[row] = spec.read_mask(given, batch, row)
        masks.refuse_late(self._late_mask_keys, episode.info)

    def _end_blow_ups(self, record: Step) -> None:
        """Truncate the episodes in `_faults`, and those whose next observation is not finite."""
        before, after = record.observation, record.next_observation
        faults, self._faults = self._faults, {}

        def undo(row: int) -> None:
            for was, now in zip(before, after, strict=True):
                now[row] = was[row]

        for row in faults:
            undo(row)
        while found := self.spec.observations.first_non_finite(after):
            faults[found[0]] = BadData(found[1])
            undo(found[0])
        episodes = {episode.env: episode for episode in record.episodes}
        faults = {other: faults[row] for row in faults for other in self._give_up(row)} | faults
        for row in sorted(faults.keys() & self._rows):
            own = self._so_far(row)
            undo(row)
            if not (self._resets_any_row or own.env in episodes):
                self._blame(faults[row], own.env, own.length)
            record.reward[row], record.terminated[row] = 0, False
            record.truncated[row], record.valid[row], self._has_idled = True, False, True
            where = self._where(own.env, own.length)
            episodes[own.env] = own._replace(blow_up=f"In {where}, {faults[row]}.")
        record.episodes[:] = [episodes[env] for env in sorted(episodes)]

    def _check_finite(self, batch: Observation) -> None:
        if fault := self.spec.observations.first_non_finite(batch):
            episode = self._episodes[fault[0]]
            self._blame(BadData(fault[1]), episode.env, episode.length)

    def _play(self, playing: np.ndarray) -> None:
        """Set which rows take part in the next step."""
        self._playing, self._rows = playing, np.flatnonzero(playing).tolist()
        self._has_idled |= len(self._rows) < self.size

    def _start_again(self, ended: list[int]) -> None:
        if ended and self.options.autoreset:
            self._reset(ended, None)
            self._look(ended)
        elif ended:
            self._playing[ended] = False
            self._play(self._playing)

    def _look_afresh(self) -> None:
        self.observation = self.spec.observations.zeros(self.size)
        self.mask = self.spec.all_legal(self.size)
        self._look(self._rows)

    def _look(self, rows: Sequence[int]) -> None:
        """Read these rows into new arrays to act on, since the old ones belong to a record."""
        self.observation = tuple([array.copy() for array in self.observation])
        self.mask, finite = None if self.mask is None else self.mask.copy(), True
        for row in rows:
            episode = self._episodes[row]
            try:
                finite &= self._write(self.observation, row, episode.observation)
                self._read_mask(row, self.observation, self.mask)
            except FAILURES as error:
                self._blame(error, episode.env, episode.length)
        if not finite:
            self._check_finite(self.observation)
