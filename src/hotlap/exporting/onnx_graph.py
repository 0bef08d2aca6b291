"""A policy's best actions as an ONNX graph, from the environment's observation to its action."""

import logging
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax2onnx import to_onnx
from onnx import helper

from hotlap.compute.devices import usual_options
from hotlap.nets.heads import for_actions
from hotlap.nets.images import AveragePool, Convolution
from hotlap.policy.policy import Policy
from hotlap.spaces.fields import Port, dotted
from hotlap.spaces.spec import Spec

_OPSET = 21


class _Plain(eqx.Module):
    """ONNX runtimes have a fast convolution of their own."""

    layer: Convolution | AveragePool

    def __call__(self, x: Any) -> Any:
        return self.layer.plain(x)


@usual_options()
def graph_of(policy: Policy, spec: Spec, probabilities: bool, value: bool) -> onnx.ModelProto:
    """`spec` is the policy's, with any room in its lists."""
    algo, fields = policy.algo, spec.observations.fields
    model = jax.tree.map(
        lambda part: _Plain(part) if isinstance(part, Convolution | AveragePool) else part,
        for_actions(jax.device_get(policy._model), spec.actions),
        is_leaf=lambda part: isinstance(part, Convolution | AveragePool),
    )
    read = {f: _named("observation", f.ports()) for f in fields if value or not f.critic_only}
    inputs = [port for ports in read.values() for port in ports]
    outputs, entries = _named("action", spec.actions.ports()), sum(spec.actions.choices)
    masking = _mask_places(spec)
    if spec.mask and not masking:
        inputs.append(Port(("mask",), (entries,), "bool", "bool"))
    if size := policy.initial_state(1).shape[1]:
        inputs.append(Port(("state",), (size,), "float32", "float32"))
        outputs.append(Port(("next_state",), (size,), "float32", "float32"))
    asked: dict[str, tuple[int, ...]] = {"probabilities": (entries,)} if probabilities else {}
    asked |= {"value": ()} if value else {}
    outputs += [Port((name,), shape, "float32", "float32") for name, shape in asked.items()]

    def act(*values: Any) -> list[Any]:
        given = {dotted(port.path): x for port, x in zip(inputs, values, strict=True)}
        observation = tuple(
            field.from_ports([given[dotted(port.path)] for port in read[field]])
            if field in read
            else jnp.asarray(blank)
            for field, blank in zip(fields, spec.observations.zeros(1), strict=True)
        )
        mask, state = (given[name][None] if name in given else None for name in ("mask", "state"))
        if masking:
            mask = jnp.concatenate([observation[i].reshape(1, -1) != 0 for i in masking], axis=1)
        action, after = algo.act(model, observation, mask, state, None)
        more = [getattr(algo, name)(model, observation, mask, state)[0] for name in asked]
        parts = [x.reshape(x.shape[1:]) for x in spec.actions.decode_parts(action) if x.size]
        return [*parts, *([after[0]] if size else []), *more]

    # The networks are traced for one observation, and as JAX's own primitives: the converter
    # patches JAX's functions while it works, and its batch size is not a number.
    traced = jax.make_jaxpr(act)(*(jax.ShapeDtypeStruct(p.shape, p.inner) for p in inputs))
    # It would warn of every value inside the graph whose type it leaves to the runtime.
    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)
    batched = jax.vmap(lambda *values: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *values))
    shapes = [jax.ShapeDtypeStruct(("batch", *port.shape), port.inner) for port in inputs]
    cumsum = jnp.cumsum
    try:
        graph: Any = to_onnx(batched, shapes, model_name="policy", opset=_OPSET)
    finally:
        jnp.cumsum = cumsum  # The converter would leave its own, which takes other arguments.
    _name_ports(graph.graph, inputs, outputs)
    _drop_unused_constants(graph.graph)
    return graph


def _named(root: str, ports: list[Port]) -> list[Port]:
    return [port._replace(path=(root, *port.path)) for port in ports]


def _mask_places(spec: Spec) -> list[int]:
    """The fields that make up the mask, if it is an input anyway and is in the action's order."""
    if not spec.mask or spec.mask.place != "observation":
        return []
    fields = {i: f for i, f in enumerate(spec.observations.fields) if f.path[0] == spec.mask.key}
    is_nested = len(fields) > 1 and len(spec.actions.leaves) > 1
    entries = sum(math.prod(field.shape) for field in fields.values() if not field.critic_only)
    return list(fields) if entries == sum(spec.actions.choices) and not is_nested else []


def _name_ports(graph: onnx.GraphProto, inputs: list[Port], outputs: list[Port]) -> None:
    """Give the inputs and outputs their names, and the environment's own types."""
    for port, value in zip(inputs + outputs, [*graph.input, *graph.output], strict=True):
        name, shape = dotted(port.path), list[Any](("batch", *port.shape))
        inner, own = (
            helper.np_dtype_to_tensor_dtype(np.dtype(x)) for x in (port.inner, port.dtype)
        )
        if port in inputs:
            graph.node.insert(0, helper.make_node("Cast", [name], [value.name], to=inner))
        else:
            graph.node.append(helper.make_node("Cast", [value.name], [name], to=own))
        value.CopyFrom(helper.make_tensor_value_info(name, own, shape))


def _drop_unused_constants(graph: onnx.GraphProto) -> None:
    """onnxruntime warns of each. Those that an inner graph may read are left."""
    if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        read = {name for node in graph.node for name in node.input}
        for constant in [value for value in graph.initializer if value.name not in read]:
            graph.initializer.remove(constant)
