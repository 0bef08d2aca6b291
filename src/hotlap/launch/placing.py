"""Which device a run trains on: the one that it names, or with `auto` the faster one."""

import contextlib
import dataclasses
from typing import Any

import jax

from hotlap.algos.algorithm import Algorithm
from hotlap.compute import devices, estimates
from hotlap.config import resolver
from hotlap.config.plan import Plan
from hotlap.core import machine
from hotlap.core.errors import UsageError
from hotlap.envs.base import Envs
from hotlap.jaxenvs import libraries
from hotlap.nets import sizing
from hotlap.nets.encoders import Network
from hotlap.roles import buffers
from hotlap.runs.settings import RunSettings
from hotlap.spaces.spec import Spec


def before_opening(plan: Plan) -> Plan:
    """The plan with its device, unless that choice needs the environments' spaces."""
    device, run = _required(plan) or plan.facts.device, plan.run
    if not device and libraries.is_physics(plan.source):  # How it is built depends on the device.
        device = "gpu" if run.steps * plan.facts.seeds >= estimates.PHYSICS_STEPS else "cpu"
    gpus = devices.gpus() if device == "gpu" and plan.kind.workers_learn else 1
    is_alone = run.devices == 1 and not plan.kind.workers_learn
    source = libraries.for_device(plan.source, device == "gpu" and is_alone)
    return dataclasses.replace(plan, source=source).resolved_with(device=device, gpus=gpus)


def on_the_faster(plan: Plan, envs: Envs) -> Plan:
    facts = {"spec": envs.spec, "defaults": dict(envs.defaults)}
    on_cpu = plan.resolved_with(device="cpu", **facts)
    work = _workload(on_cpu.algo, envs.spec, plan.network, on_cpu.run)._replace(
        seeds=plan.facts.seeds
    )
    with contextlib.suppress(UsageError):  # A GPU's defaults may not go with the user's settings.
        on_gpu = plan.resolved_with(device="gpu", **facts)
        there = work._replace(**_counts(on_gpu.algo, on_gpu.run))
        if estimates.gpu_is_faster(work, there, plan.facts.cores):
            return plan.resolved_with(device="gpu")
    return plan.resolved_with(device="cpu")


def for_an_agent(algo: Algorithm, spec: Spec, network: Network | None, run: RunSettings) -> str:
    if run.device != "auto":
        return run.device
    work = devices.gpus() and _workload(algo, spec, network, run)
    return "gpu" if work and estimates.gpu_is_faster(work, work, machine.cores()) else "cpu"


def remarks(plan: Plan) -> list[str]:
    """A line that says why an available GPU is not used."""
    if plan.run.device == "gpu" or _required(plan):
        return []
    is_resumed = any(set_by is resolver.SetBy.RESUMED for set_by, _ in plan.layers)
    why = "as before" if is_resumed else "where a run of this size should end sooner"
    return [f"Training stays on the CPU, {why}. To use the GPU, add --device gpu."]


def placement(plan: Plan, model: Any) -> devices.Placement:
    """The placement of this process. If workers learn, it only keeps the state and evaluates."""
    run, how = plan.run, plan.run.arithmetic
    if plan.kind.workers_learn:
        return devices.choose("cpu", 1 if run.threads == "auto" else run.threads, model, **how)
    if run.devices > 1:
        return devices.several(run.device, run.devices, **how)
    parts = 2 if plan.algo.independent_part else 1
    place = devices.choose(run.device, run.threads, model, parts, **how)
    if (kind := place.device.platform) != "cpu" and _has_threads(plan):
        raise UsageError(f"threads is for the CPU, not a {kind}. Set threads=auto.")
    return place


def _required(plan: Plan) -> str | None:
    """The device that the machine or the settings require, or None if there is a choice."""
    asked = plan.asked
    if asked["device"] != "auto":
        return asked["device"]
    is_for_cpu = plan.kind.workers_learn or asked["compiler"] == "native" or _has_threads(plan)
    if is_for_cpu or not devices.gpus():
        return "cpu"
    is_warp = libraries.for_device(plan.source, False).args.get("impl") == "warp"
    return "gpu" if is_warp or asked["devices"] > 1 or asked["precision"] == "tf32" else None


def _has_threads(plan: Plan) -> bool:
    return "threads" in plan.given and plan.asked["threads"] not in ("auto", 1)


def _counts(algo: Algorithm, run: RunSettings) -> dict[str, Any]:
    gradient_steps, size = buffers.gradient_steps(algo, run.envs, run.steps)
    counts = {"steps": run.steps, "envs": run.envs}
    return counts | {"gradient_steps": gradient_steps, "batch_size": size}


@devices.usual_options()
def _workload(
    algo: Algorithm, spec: Spec, network: Network | None, run: RunSettings
) -> estimates.Workload:
    """Estimate a run's work. XLA counts a forward pass's operations without compiling it."""

    def forward(model: Any, seen: Any, mask: Any, carry: Any) -> Any:
        return algo.act(model, seen, mask, carry, None), algo.value(model, seen, mask, carry)

    with jax.default_device(devices.find("cpu")):
        model = sizing.build(lambda rng: algo.build(spec, rng, network), run.seed, copies=1)
        width = algo.carry_size(model)
        carry = jax.ShapeDtypeStruct((1, width), "float32") if width else None
        lowered = jax.jit(forward).lower(
            model, spec.observations.zeros(1), spec.all_legal(1), carry
        )
        cost: Any = lowered.cost_analysis()
    counts = _counts(algo, run)
    return estimates.Workload(forward=cost.get("flops", 0), in_jax=run.backend == "jax", **counts)
