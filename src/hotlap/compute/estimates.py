"""An estimate of whether a GPU is faster. Nothing is timed, so the answer is reproducible.

The CPU's rate is from docs/benchmarks.md. The GPU's figures are cautious guesses.
"""

from typing import NamedTuple

_CORE_FLOPS = 60e9
"""Floating-point operations a second on one core, in an update's matrix products."""
_FLOPS_FOR_A_CORE, _MOST_CORES = 25e6, 8
"""A gradient step is hundreds of kernels, each of which has to be worth sharing among threads."""
_GPU_FLOPS = 10e12
"""Floating-point operations a second: a fraction of a desktop card's float32 peak."""
_GPU_START = 20
"""Seconds to start CUDA, and to compile and tune kernels."""
_GPU_GRADIENT_STEP, _GPU_ACTING = 400e-6, 150e-6
"""Seconds to launch the kernels of a gradient step and of acting, however small they are."""
_MARGIN = 1.5
"""The figures are rough, and `auto` must not be slower than a CPU."""

PHYSICS_STEPS = 1_000_000
"""This many steps of a physics engine in JAX take a CPU a minute or more, with any network."""


class Workload(NamedTuple):
    """`forward` is the floating-point operations of the networks on one observation.

    The environments' own time is left out. In Python it is the same beside both devices.
    """

    steps: int
    envs: int
    forward: float
    gradient_steps: float
    batch_size: int
    in_jax: bool = False
    seeds: int = 1

    @property
    def gradient_flops(self) -> float:
        """The backward pass is twice the forward one."""
        return 3 * self.forward * self.batch_size

    @property
    def flops(self) -> float:
        return self.seeds * (self.steps * self.forward + self.gradient_steps * self.gradient_flops)


def gpu_is_faster(on_cpu: Workload, on_gpu: Workload, cores: int) -> bool:
    """The two workloads differ if some settings have other defaults on a GPU."""
    return _MARGIN * _gpu_seconds(on_gpu) < _cpu_seconds(on_cpu, cores)


def _cpu_seconds(work: Workload, cores: int) -> float:
    threads = min(max(work.gradient_flops / _FLOPS_FOR_A_CORE, 1), _MOST_CORES)
    return work.flops / (_CORE_FLOPS * min(work.seeds * threads, cores))


def _gpu_seconds(work: Workload) -> float:
    """Seeds share their launches in a compiled loop. Elsewhere a small network acts on the CPU."""
    acting = (
        _GPU_ACTING if work.in_jax else min(_GPU_ACTING, work.envs * work.forward / _CORE_FLOPS)
    )
    launches = work.steps / work.envs * acting + work.gradient_steps * _GPU_GRADIENT_STEP
    return _GPU_START + launches * (1 if work.in_jax else work.seeds) + work.flops / _GPU_FLOPS
