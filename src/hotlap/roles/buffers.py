"""Choosing the buffer for an algorithm's data, and checking that it fits in memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any, cast

import jax

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import Replay
from hotlap.compute.devices import Placement, free_memory, placement_of
from hotlap.core import machine, terminal
from hotlap.core.errors import UsageError
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Envs
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.replay.frames import Frames
from hotlap.replay.layout import Layout
from hotlap.roles.actor import Collector
from hotlap.roles.batches import Batches, Buffer
from hotlap.roles.datasets import DatasetRollouts, DatasetTransitions
from hotlap.roles.device_buffers import DeviceBuffer, DeviceReplay
from hotlap.roles.mirror import Mirror, MirroredFrames
from hotlap.roles.mirrored_actor import MirroredRollouts
from hotlap.roles.opponents import collector
from hotlap.roles.replay_buffer import ReplayBuffer, relabelling, shape_of
from hotlap.roles.rollout_buffer import EpisodeBuffer, RolloutBuffer
from hotlap.roles.scanner import Scanner
from hotlap.spaces.fields import Field
from hotlap.spaces.spec import Spec

_LIGHT = 8_000_000
"""The limit of `is_light`: weights times samples in one update."""

_SMALL_REPLAY = 2**30
"""The most bytes of replay in a compiled loop on a CPU, which copies it to start and to save."""


def can_scan(envs: Envs, algo: Algorithm) -> bool:
    """Whether a whole rollout can be collected in one compiled call."""
    return isinstance(envs, JaxEnvs) and not algo.data().keeps_steps


def with_actor(
    algo: Algorithm, model: Any, envs: Envs, placement: Placement, *seed: int
) -> tuple[Any, Buffer]:
    """A buffer for updates with this `placement`, and the actor that fills it from the host."""
    if isinstance(data := algo.data(), Replay):
        buffer = replay_for(data, envs.spec, envs.size, placement)
        return filling(buffer, algo, model, envs, *seed), buffer
    if data.whole_episodes:
        actor = collector(algo, model, envs, data.length, *seed)
        return actor, EpisodeBuffer(data.length, envs.size, actor.rollout, envs.spec)
    size = functools.partial(Frames.size_to_keep, envs=envs.size, steps=data.length + 1)
    if can_scan(envs, algo):
        actor = Scanner(algo, model, cast(JaxEnvs, envs), data.length, *seed)
    elif rings := _mirrored(envs.spec, envs.size, size, placement, "n_steps"):
        mirror = Mirror(rings, contextlib.nullcontext())
        actor = collector(algo, model, envs, data.length, *seed, mirror=mirror)
        return actor, MirroredRollouts(data.length, actor)
    else:
        actor = collector(algo, model, envs, data.length, *seed)
    return actor, RolloutBuffer(data.length, envs.size, actor.rollout)


def replay_for(data: Replay, spec: Spec, envs: int, placement: Placement) -> ReplayBuffer:
    size = functools.partial(
        Frames.size_for, capacity=data.buffer_size, in_flight=envs * data.n_steps
    )
    return ReplayBuffer(data, spec, envs, _mirrored(spec, envs, size, placement, "buffer_size"))


def filling(buffer: ReplayBuffer, algo: Algorithm, model: Any, envs: Envs, *seed: int) -> Collector:
    """An actor for `buffer`. They share image frames if those are on the model's device."""
    platform, capacity = placement_of(model).device.platform, buffer.memory.storage.capacity
    # An actor may keep a whole turn's frames before the first of its steps is added.
    shares = buffer.frames and all(
        x.placement.device.platform == platform
        and 2 * x.depth * buffer.turn * envs.size <= capacity
        for x in buffer.frames.values()
    )
    mirror = Mirror(buffer.frames, buffer.lock) if shares else None
    buffer.relabelled = relabelling(cast(Replay, algo.data()), envs)
    return collector(algo, model, envs, buffer.turn, *seed, mirror=mirror)


def _mirrored(
    spec: Spec, envs: int, size: Callable[[Field], int], placement: Placement, setting: str
) -> dict[int, MirroredFrames]:
    """Each image's ring of frames on the device, if XLA updates and they fit half its memory."""
    images, on_cpu = Layout(spec).images, placement.device.platform == "cpu"
    if not images or (on_cpu and placement.compiler != "xla"):
        return {}
    needed = sum(size(field) * Frames.bytes_each(field) for field in images.values())
    # On a CPU, the host's own frames take as much again of the same RAM.
    if 2 * needed > (free := free_memory(placement.device) - needed * on_cpu):
        terminal.say(
            f"Images stay on the host, and are copied over for each update. They need "
            f"{needed / 1e9:,.2f} GB, which is over half of the {max(free, 0) / 1e9:,.2f} GB that "
            f"the device has free. A lower {setting} would fit."
        )
        return {}
    return {i: MirroredFrames(field, size(field), envs, placement) for i, field in images.items()}


def fits_a_device(algo: Algorithm, spec: Spec) -> bool:
    """Whether the buffer fits a device: not with whole episodes, a lag or replayed images."""
    if isinstance(data := algo.data(), Replay):
        return not Layout(spec).images
    return not (data.whole_episodes or algo.lags)


def is_light(algo: Algorithm, model: Any, spec: Spec, envs: int) -> bool:
    """Whether updates are so small that a compiled loop beats Python's, even if XLA compiles it."""
    if not isinstance(data := algo.data(), Replay) or bytes_of(algo, spec, envs) > _SMALL_REPLAY:
        return False
    weights = sum(leaf.size for leaf in jax.tree.leaves(model))
    return weights * data.batch_size * data.steps_together(envs) < _LIGHT


def gradient_steps(algo: Algorithm, envs: int, steps: int) -> tuple[float, int]:
    """The rough number of gradient steps in a run of `steps`, and their batch size."""
    if isinstance(data := algo.data(), Replay):
        return max(steps - data.warm_up, 0) * data.gradient_steps / data.train_freq, data.batch_size
    size = algo.as_dict().get("batch_size", envs * data.length)
    return steps * algo.as_dict().get("n_epochs", 1) / size, size


def for_a_device(algo: Algorithm, spec: Spec, envs: int) -> tuple[Buffer, DeviceBuffer]:
    """The host's buffer, which keeps the counts and is saved, and the device's own."""
    if isinstance(data := algo.data(), Replay):
        return ReplayBuffer(data, spec, envs), DeviceReplay(Layout(spec, masks=data.masks), envs)
    return RolloutBuffer(data.length, envs), DeviceBuffer()


def of_dataset(
    algo: Algorithm, model: Any, spec: Spec, dataset: Demonstrations, envs: int
) -> Batches:
    if isinstance(data := algo.data(), Replay):
        return DatasetTransitions(dataset, data, spec, data.steps_together(1))
    return DatasetRollouts(dataset, data.length, envs, algo.carry_size(model))


def bytes_of(algo: Algorithm, spec: Spec, envs: int) -> int:
    """The bytes that the buffer keeps between updates."""
    return shape_of(data, spec, envs).bytes if isinstance(data := algo.data(), Replay) else 0


def fit_to_memory(algo: Any, spec: Spec, envs: int, given: Set[str]) -> Any:
    """Refuse data that would not fit. A replay buffer shrinks, unless the user chose its size."""
    if not isinstance(data := algo.data(), Replay):
        name = "longest_episode" if data.whole_episodes else "n_steps"
        require_room(data.length * envs, spec, {"envs": envs, name: data.length})
        return algo
    sizes = {"batch_size": data.batch_size, "gradient_steps": data.gradient_steps}
    require_room(data.batch_size * data.steps_together(envs), spec, sizes)
    require_room(max(data.train_freq, envs), spec, {"train_freq": data.train_freq, "envs": envs})
    needed, usable = bytes_of(algo, spec, envs), machine.usable_memory()
    if needed <= usable:
        return algo
    # Saving and resuming need room too.
    fits = int(float(f"{algo.buffer_size * usable / needed / 2.5:.2g}"))
    problem = (
        f"A replay of {algo.buffer_size:,} transitions needs {needed / 1e9:,.2f} GB, "
        f"and {usable / 1e9:,.2f} GB of memory is free."
    )
    if "buffer_size" in given or not fits:
        raise UsageError(
            f"{problem} Use --set buffer_size={fits} or less. One that was saved cannot shrink."
        )
    terminal.say(f"{problem} It will hold {fits:,}.")
    return dataclasses.replace(algo, buffer_size=fits)


def require_room(steps: int, spec: Spec, sizes: dict[str, int]) -> None:
    """Refuse `steps` that do not fit in RAM at once, with their observations and action noise."""
    each = spec.observation_bytes + 4 * spec.actions.width + 8
    machine.require_memory(3 * steps * each, f"{steps:,} steps at once", sizes)
