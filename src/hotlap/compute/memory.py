"""Whether programs fit the memory of their device, and what to lower if they do not."""

import contextlib
import gc
import json
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute import devices
from hotlap.compute.devices import Placement
from hotlap.compute.xla import XlaCode
from hotlap.core import machine
from hotlap.core.errors import RunError, UsageError

_WORTH_A_CHECK = 50_000_000
_SIZES = ("jobs", "envs", "n_steps", "batch_size", "buffer_size", "hidden")

_loaded = weakref.WeakKeyDictionary[Any, tuple[Any, int]]()
"""The programs in use, each with its device and the bytes that it takes only during a call."""


class DoesNotFit(UsageError):
    pass


def load(code: Any, state: Sequence[Any], example: Sequence[Any], placement: Placement) -> Any:
    """Instantiate `code` with this state, after checking that there is memory for it."""
    if placement.device.platform == "cpu" or not isinstance(code, XlaCode):
        if code.host_bytes > _WORTH_A_CHECK:
            machine.require_memory(code.host_bytes, "One call of the networks")
        return code(state)
    sizes = list(map(_bytes_to_copy, [*state, *example], code.places))
    # A bare shape in the state stands for an array that another program holds.
    pairs = zip(state, sizes, strict=False)
    kept = sum(size for array, size in pairs if not isinstance(array, jax.ShapeDtypeStruct))
    call = sum(sizes[len(state) :]) + code.call_bytes
    if kept + call > _WORTH_A_CHECK and _shortage(kept, call, placement):
        gc.collect()  # An earlier run's programs may be garbage that still holds its state.
        if problem := _shortage(kept, call, placement):
            raise DoesNotFit(problem)
    _loaded[program := code(state)] = placement.device, call
    return program


def _bytes_to_copy(array: Any, place: Any) -> int:
    """The bytes that placing `array` takes on each device of the sharding `place`."""
    if isinstance(array, jax.Array) and array.sharding.device_set == place.device_set:
        return 0
    return math.prod(place.shard_shape(np.shape(array))) * jnp.result_type(array).itemsize


def _shortage(state: int, call: int, placement: Placement) -> str | None:
    """The programs that were loaded before must still have room for their calls."""
    call = max([call, *(size for on, size in list(_loaded.values()) if on == placement.device)])
    free = min(map(devices.free_memory, placement.mesh or [placement.device]))
    if state + call <= free:
        return None
    return (
        f"The run would need {(state + call) / 1e9:,.2f} GB more of the GPU's memory, "
        f"{state / 1e9:,.2f} GB of it for its state; {free / 1e9:,.2f} GB is free."
    )


@contextlib.contextmanager
def advising(settings: Mapping[str, Any]) -> Iterator[None]:
    """Say which of these settings to lower, if a device turns out to be too small."""
    sizes = ((name, settings[name]) for name in _SIZES if settings.get(name))
    *most, last = (f"{name} from {json.dumps(size)}" for name, size in sizes)
    advice = f"Lower {', '.join(most)}{' or ' * bool(most)}{last}."
    try:
        yield
    except DoesNotFit as error:
        raise UsageError(f"{error} {advice}") from None
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = str(error).splitlines()[0]
        raise RunError(f"The device ran out of memory. {advice} XLA says: {reason}") from error
