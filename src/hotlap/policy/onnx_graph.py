"""A policy's best actions as an ONNX graph, from the environment's observation to its action."""

import logging
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax2onnx import to_onnx

from hotlap.compute.devices import usual_options
from hotlap.envs.observations import Field
from hotlap.nets.images import AveragePool, Convolution
from hotlap.policy.policy import Policy

_OPSET = 21


class _Port(NamedTuple):
    """An input or an output. JAX computes with `inner`, having no 64-bit types."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    inner: str


class _Plain(eqx.Module):
    """ONNX runtimes have a fast convolution of their own."""

    layer: Convolution | AveragePool

    def __call__(self, x: Any) -> Any:
        return self.layer.plain(x)


@usual_options()
def graph_of(policy: Policy) -> onnx.ModelProto:
    spec, algo, fields = policy.spec, policy.algo, policy.spec.observations.fields
    model = jax.tree.map(
        lambda part: _Plain(part) if isinstance(part, Convolution | AveragePool) else part,
        jax.device_get(policy._model),
        is_leaf=lambda part: isinstance(part, Convolution | AveragePool),
    )
    inputs = [_port_of(field) for field in fields]
    outputs = [_Port("action", spec.actions.shape, spec.actions.dtype, spec.actions.inner_dtype)]
    if spec.mask and spec.mask.place != "observation":
        inputs.append(_Port("mask", (spec.actions.width,), "bool", "bool"))
    if size := policy.initial_state(1).shape[1]:
        inputs.append(_Port("state", (size,), "float32", "float32"))
        outputs.append(_Port("next_state", (size,), "float32", "float32"))

    def act(*values: Any) -> list[Any]:
        given = {port.name: value[None] for port, value in zip(inputs, values, strict=True)}
        observation = tuple(f.convert_in_graph(x) for f, x in zip(fields, values, strict=False))
        mask = given.get("mask")
        if spec.mask and mask is None:
            pairs = zip(fields, observation, strict=True)
            parts = [x.reshape(1, -1) != 0 for f, x in pairs if f.path[0] == spec.mask.key]
            mask = jnp.concatenate(parts, axis=1)
        action, state = algo.act(model, observation, mask, given.get("state"), None)
        return [spec.actions.decode_in_graph(action), *([state[0]] if size else [])]

    # The networks are traced for one observation, and as JAX's own primitives: the converter
    # patches JAX's functions while it works, and its batch size is not a number.
    traced = jax.make_jaxpr(act)(*(jax.ShapeDtypeStruct(p.shape, p.inner) for p in inputs))
    # It would warn of every value inside the graph whose type it leaves to the runtime.
    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)
    graph: Any = to_onnx(
        jax.vmap(lambda *values: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *values)),
        [jax.ShapeDtypeStruct(("batch", *port.shape), port.inner) for port in inputs],
        model_name="policy",
        opset=_OPSET,
    )
    _dress(graph.graph, inputs, outputs)
    _drop_unused_constants(graph.graph)
    return graph


def _port_of(field: Field) -> _Port:
    name = ".".join(["observation", *map(str, field.path)])
    return _Port(name, field.shape, field.native_dtype, field.dtype)


def _dress(graph: onnx.GraphProto, inputs: list[_Port], outputs: list[_Port]) -> None:
    """Give the inputs and outputs their names, and the environment's own types."""

    def kind(dtype: str) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(source: str, target: str, dtype: str) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [target], to=kind(dtype))

    for port, value in zip(inputs, graph.input, strict=True):
        graph.node.insert(0, cast(port.name, value.name, port.inner))
    for port, value in zip(outputs, graph.output, strict=True):
        graph.node.append(cast(value.name, port.name, port.dtype))
    for port, value in zip(inputs + outputs, [*graph.input, *graph.output], strict=True):
        shape: list[Any] = ["batch", *port.shape]
        value.CopyFrom(onnx.helper.make_tensor_value_info(port.name, kind(port.dtype), shape))


def _drop_unused_constants(graph: onnx.GraphProto) -> None:
    """onnxruntime warns of each. Those that an inner graph may read are left."""
    if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        read = {name for node in graph.node for name in node.input}
        for constant in [value for value in graph.initializer if value.name not in read]:
            graph.initializer.remove(constant)
