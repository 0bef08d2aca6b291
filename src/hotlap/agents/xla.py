"""What XLA is told when it compiles. The options concern the CPU, and a GPU ignores them."""

import functools
from collections.abc import Iterable
from typing import Any

import jax

_TILE = 64


def options(weights: Iterable[Any], device: Any, threads: int = 1) -> dict[str, Any]:
    """For a call with these weights. An option that this release of XLA lacks is left out."""
    # YNNPACK's convolutions take up to seven times as long as Eigen's. Its products are the faster
    # ones, unless a wide layer ends in a part of a tile.
    widths = {array.shape[1] for array in weights if array.ndim == 2}
    ragged = any(width > _TILE and width % (_TILE // 2) for width in widths)
    kinds = ["REDUCE"] if ragged else ["REDUCE", "INDIVIDUAL_DOT"]
    wanted = {
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{k}" for k in kinds)
    }
    if threads == 1:
        # The usual order lays kernels side by side, and wakes a thread to share them with. That
        # takes as long as a small network's whole update.
        wanted["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {name: value for name, value in wanted.items() if _is_known(name, value, device)}


@functools.cache
def _is_known(name: str, value: str, device: Any) -> bool:
    try:
        _nothing(device).compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _nothing(device: Any) -> Any:
    placed = jax.ShapeDtypeStruct((), bool, sharding=jax.sharding.SingleDeviceSharding(device))
    return jax.jit(lambda x: x).lower(placed)
