"""A policy's greedy action as one JAX trace, from the environment's observation to its action."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from hotlap.compute.devices import usual_options
from hotlap.core.errors import UsageError
from hotlap.nets.heads import for_actions
from hotlap.nets.images import AveragePool, Convolution
from hotlap.policy.policy import Policy
from hotlap.spaces.fields import Field, Port
from hotlap.spaces.spec import Spec

MASK, STATE, NEXT_STATE = ("mask",), ("state",), ("next_state",)


class Trace(NamedTuple):
    """It has no batch axis. The first inputs are the ports of `fields`."""

    jaxpr: Any
    inputs: list[Port]
    outputs: list[Port]
    fields: list[Field]


class _Plain(eqx.Module):
    """The layer as one convolution, with no choice by platform."""

    layer: Convolution | AveragePool

    def __call__(self, x: Any) -> Any:
        return self.layer.plain(x)


@usual_options()
def trace(policy: Policy, spec: Spec, extras: list[str]) -> Trace:
    """`spec` is the policy's, with any room in its lists. `extras` name further outputs."""
    algo, fields = policy.algo, spec.observations.fields
    if any(x.choices and max(-min(x.low), *x.high) >= 2**31 for x in spec.actions.parts):
        raise UsageError(f"Exported integers have 32 bits, too few for {spec.actions}.")
    model = jax.tree.map(
        lambda part: _Plain(part) if isinstance(part, Convolution | AveragePool) else part,
        for_actions(jax.device_get(policy._model), spec.actions),
        is_leaf=lambda part: isinstance(part, Convolution | AveragePool),
    )
    wanted = (field for field in fields if "value" in extras or not field.critic_only)
    read = {field: _named("observation", field.ports()) for field in wanted}
    inputs = [port for ports in read.values() for port in ports]
    outputs, entries = _named("action", spec.actions.ports()), sum(spec.actions.choices)
    masking = _mask_places(spec)
    if spec.mask and not masking:
        inputs.append(Port(MASK, (entries,), "bool", "bool"))
    if size := policy.initial_state(1).shape[1]:
        inputs.append(Port(STATE, (size,), "float32", "float32"))
        outputs.append(Port(NEXT_STATE, (size,), "float32", "float32"))
    shapes: dict[str, tuple[int, ...]] = {"probabilities": (entries,), "value": ()}
    outputs += [Port((name,), shapes[name], "float32", "float32") for name in extras]

    def act(*values: Any) -> list[Any]:
        given = {port.path: x for port, x in zip(inputs, values, strict=True)}
        observation = tuple(
            field.from_ports([given[port.path] for port in read[field]])
            if field in read
            else jnp.asarray(blank)
            for field, blank in zip(fields, spec.observations.zeros(1), strict=True)
        )
        mask, state = (given[path][None] if path in given else None for path in (MASK, STATE))
        if masking:
            mask = jnp.concatenate([observation[i].reshape(1, -1) != 0 for i in masking], axis=1)
        action, after = algo.act(model, observation, mask, state, None)
        more = [getattr(algo, name)(model, observation, mask, state)[0] for name in extras]
        parts = [x.reshape(x.shape[1:]) for x in spec.actions.decode_parts(action) if x.size]
        return [*parts, *([after[0]] if size else []), *more]

    jaxpr = jax.make_jaxpr(act)(*(jax.ShapeDtypeStruct(p.shape, p.inner) for p in inputs))
    return Trace(jaxpr, inputs, outputs, list(read))


def _named(root: str, ports: list[Port]) -> list[Port]:
    return [port._replace(path=(root, *port.path)) for port in ports]


def _mask_places(spec: Spec) -> list[int]:
    """The observation's fields that make up the mask, if it can be read from them in order."""
    if not spec.mask or spec.mask.place != "observation":
        return []
    fields = {i: f for i, f in enumerate(spec.observations.fields) if f.path[0] == spec.mask.key}
    is_nested = len(fields) > 1 and len(spec.actions.leaves) > 1
    entries = sum(math.prod(field.shape) for field in fields.values() if not field.critic_only)
    return list(fields) if entries == sum(spec.actions.choices) and not is_nested else []
