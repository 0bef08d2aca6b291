"""Buffers as pure functions, whose contents stay on the device.

Each is filled from the saved state of the host's buffer, and converts back to it, so checkpoints
have one format. After the same steps, both replay buffers hold the same rows.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hotlap.algos.off_policy import Sampled
from hotlap.algos.records import Rates, Replay
from hotlap.compute.arrays import join_axes
from hotlap.envs.base import Rollout, without_blow_ups
from hotlap.nets.noise import KeyedGenerator
from hotlap.replay.layout import Layout, Transitions
from hotlap.replay.windows import Window

_FAN_OUT = 32
"""The branching factor of the sum tree. A wide, shallow tree needs few gathers."""


@dataclasses.dataclass(frozen=True)
class DeviceBuffer:
    """The on-policy buffer. It stores nothing: the batch is the rollout just collected."""

    def from_host(self, data: Any, saved: dict[str, Any], steps: int) -> Any:
        """The device's contents, from a saved host buffer, for a run of at most `steps`."""

    def to_host(self, data: Any, stored: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """`saved`, updated with the device's contents."""
        return saved

    def add(self, data: Any, stored: Any, rollout: Rollout) -> Any:
        return stored

    def sample(
        self, data: Any, stored: Any, rollout: Rollout, rng: KeyedGenerator, rates: Rates
    ) -> tuple[Any, Any]:
        """A batch, and the slots that it was sampled from."""
        return without_blow_ups(rollout), None

    def learned(self, data: Any, stored: Any, slots: Any, errors: Any) -> Any:
        return stored


class Stored(NamedTuple):
    """A replay buffer's contents on the device.

    `laps` and `head` count the rows added, and `online_rows` the rows after the demonstrations.
    `end` is where the latest step led. `levels` are the sum tree, with the priorities first.
    """

    tables: tuple[Array, ...]
    laps: Any
    head: Any
    online_rows: Any
    windows: Any
    end: Any
    levels: list[Array]
    highest: Any


@dataclasses.dataclass(frozen=True)
class DeviceReplay(DeviceBuffer):
    layout: Layout
    envs: int

    def from_host(self, data: Replay, saved: dict[str, Any], steps: int) -> Stored:
        replay, capacity, spec = saved["replay"], data.buffer_size, self.layout.spec
        added, shape = replay["storage"]["added"], (data.n_steps - 1, self.envs)
        blank = spec.observations.zeros(*shape), spec.actions.zeros(*shape)
        mask = spec.all_legal(*shape) if data.masks else None
        windows = Window(*blank, np.zeros(shape, np.float32), np.zeros(shape, bool), mask=mask)
        for age, window in enumerate(replay["windows"]["windows"]):
            for place, array in zip(*map(jax.tree.leaves, (windows, window)), strict=True):
                place[age] = array
        end = (
            spec.observations.zeros(self.envs),
            spec.all_legal(self.envs),
            np.zeros(self.envs, bool),
        )
        # A device allocates at once, so it gets no rows that the run cannot fill.
        rows = min(capacity, 1 << max(steps + saved["shown"], added).bit_length())
        return Stored(
            tuple(ring.rows[:rows] for ring in replay["storage"]["tables"]),
            np.int32(added // capacity),
            np.int32(added % capacity),
            np.int32(min(added - saved["shown"], capacity)),
            windows if data.n_steps > 1 else None,
            (replay["windows"]["end"] or end) if data.n_steps > 1 else None,
            _levels(replay["priorities"], rows) if data.priorities else [],
            np.float32(replay["ranking"][0]),
        )

    def to_host(self, data: Replay, stored: Stored, saved: dict[str, Any]) -> dict[str, Any]:
        added = int(stored.laps) * data.buffer_size + int(stored.head)
        ages = range(data.n_steps - 1)
        windows = [jax.tree.map(lambda x, age=age: x[age], stored.windows) for age in ages]
        replay: dict[str, Any] = {
            "storage": {"added": added, "tables": [x[:added] for x in stored.tables], "frames": []},
            "windows": {"windows": windows, "end": stored.end},
            "ranking": [float(stored.highest), added, max(added - data.buffer_size, 0)],
        }
        for priorities in stored.levels[:1]:
            replay["priorities"] = priorities[: min(added, data.buffer_size)]
        return saved | {"replay": replay}

    def add(self, data: Replay, stored: Stored, rollout: Rollout) -> Stored:
        if data.n_steps == 1:
            step = join_axes(rollout._replace(carry=None))
            start = step.observation, step.action, step.reward
            discount = jnp.where(step.terminated, 0, data.gamma)
            whole = Transitions(
                *start, discount, step.next_observation, step.next_mask, mask=step.mask
            )
            return self._write(data, stored, whole, step.valid)
        steps = rollout._replace(carry=None)
        return jax.lax.scan(lambda own, step: (self._push(data, own, step), None), stored, steps)[0]

    def sample(
        self, data: Replay, stored: Stored, rollout: Rollout, rng: KeyedGenerator, rates: Rates
    ) -> tuple[Sampled, Array]:
        shape = data.steps_together(self.envs), data.batch_size
        weights = is_demonstration = None
        if not stored.levels:
            slots = rng.integers(jnp.where(stored.laps, data.buffer_size, stored.head), size=shape)
        else:
            # One draw from each of `batch_size` equal shares of the total, as in the paper.
            slots = _find(stored.levels, (rng.random(shape) + np.arange(shape[1])) / shape[1])
        if data.weighted:
            priorities = stored.levels[0][slots]
            weights = (priorities.min(1, keepdims=True) / priorities) ** rates["priority_beta"]
        if data.demonstrations:
            is_demonstration = (stored.head - 1 - slots) % data.buffer_size >= stored.online_rows
        rows = tuple(table.at[slots].get(mode="promise_in_bounds") for table in stored.tables)
        return Sampled(self.layout, rows, weights, is_demonstration), slots

    def learned(self, data: Replay, stored: Stored, slots: Array, errors: Array) -> Stored:
        if not data.priorities:
            return stored
        priorities = data.priorities(errors).ravel()
        levels = _with_priorities(stored.levels, slots.ravel(), priorities)
        return stored._replace(levels=levels, highest=priorities.max(initial=stored.highest))

    def _push(self, data: Replay, stored: Stored, step: Rollout) -> Stored:
        """A transition ends after `n_steps` steps, or with its episode."""
        mask = step.mask if data.masks else None
        new = Window(step.observation, step.action, jnp.zeros(self.envs), step.valid, mask=mask)
        windows = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), new, stored.windows)
        age = np.arange(data.n_steps, dtype=np.float32)[:, None]
        reward = windows.reward + data.gamma**age * step.reward
        discount = jnp.where(step.terminated, 0, data.gamma ** (age + 1))
        windows = windows._replace(open=windows.open & step.valid)
        closes = windows.open & (step.terminated | step.truncated | (age == data.n_steps - 1))
        end = step.next_observation, step.next_mask
        ends = jax.tree.map(lambda x: jnp.broadcast_to(x, (data.n_steps, *x.shape)), end)
        whole = Transitions(windows.observation, windows.action, reward, discount, *ends)
        whole = whole._replace(mask=windows.mask)
        stored = self._write(data, stored, join_axes(whole), closes.ravel())
        windows = windows._replace(reward=reward, open=windows.open & ~closes)
        younger = jax.tree.map(lambda x: x[:-1], windows)
        return stored._replace(windows=younger, end=(*end, step.terminated))

    def _write(self, data: Replay, stored: Stored, whole: Transitions, chosen: Array) -> Stored:
        """Add the `chosen` rows at the highest priority. If too many, only the last are kept."""
        capacity, rank, count = data.buffer_size, jnp.cumsum(chosen) - 1, chosen.sum()
        stays, nowhere = chosen & (rank >= count - capacity), np.iinfo(np.int32).max
        slots = jnp.where(stays, (stored.head + rank) % capacity, nowhere)
        pairs = zip(stored.tables, self.layout.pack(whole, jnp), strict=True)
        return stored._replace(
            tables=tuple(table.at[slots].set(rows, mode="drop") for table, rows in pairs),
            laps=stored.laps + (stored.head + count) // capacity,
            head=(stored.head + count) % capacity,
            online_rows=jnp.minimum(stored.online_rows + count, capacity),
            levels=_with_priorities(stored.levels, slots, stored.highest),
        )


def _total(parts: Any) -> Any:
    """Sum in an order that NumPy and XLA share, so that a resumed tree rounds identically."""
    half = parts.shape[-1] // 2
    return _total(parts[..., :half] + parts[..., half:]) if half else parts[..., 0]


def _levels(priorities: np.ndarray, capacity: int) -> list[Any]:
    """A sum tree. Each level has a number for each `_FAN_OUT` of the one before."""
    level = np.pad(priorities, (0, capacity + -capacity % _FAN_OUT - len(priorities)))
    sums = _total(level.reshape(-1, _FAN_OUT))
    return [level] if len(sums) == 1 else [level, *_levels(sums, len(sums))]


def _with_priorities(levels: list[Array], slots: Int[Array, "n"], values: Any) -> list[Array]:
    """Set priorities. Each sum is recomputed from its children, so errors cannot build up."""
    changed = []
    for level in levels:
        changed.append(level.at[slots].set(values, mode="drop"))
        slots = slots // _FAN_OUT
        values = _total(changed[-1].reshape(-1, _FAN_OUT).at[slots].get(mode="clip"))
    return changed


def _find(levels: list[Array], shares: Float[Array, "*batch"]) -> Int[Array, "*batch"]:
    """The slots at these shares of the running total of priorities."""
    nodes, mass = jnp.zeros(shares.shape, jnp.int32), shares * _total(levels[-1])
    for level in reversed(levels):
        parts = level.reshape(-1, _FAN_OUT).at[nodes].get(mode="promise_in_bounds")
        starts = jnp.cumsum(parts, -1) - parts
        # Rounding must never select an empty child, so the first non-empty one is always allowed.
        is_open = (parts > 0) & ((starts <= mass[..., None]) | (starts <= 0))
        child = jnp.where(is_open, np.arange(_FAN_OUT, dtype=np.int32), 0).max(-1)
        nodes, mass = nodes * _FAN_OUT + child, mass - jnp.where(is_open, starts, 0).max(-1)
    return nodes
