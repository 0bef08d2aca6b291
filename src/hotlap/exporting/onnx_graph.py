"""A trace as an ONNX graph, for a batch of any size."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax2onnx import to_onnx
from onnx import helper, numpy_helper

from hotlap.compute.devices import usual_options
from hotlap.exporting.tracing import Trace
from hotlap.spaces.fields import Port, dotted

_OPSET = 21


@usual_options()
def graph_of(trace: Trace) -> onnx.ModelProto:
    # The converter gets JAX's own primitives, and not the networks: it patches JAX's functions
    # while it works, and its batch size is not a number.
    traced = trace.jaxpr
    batched = jax.vmap(lambda *values: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *values))
    shapes = [jax.ShapeDtypeStruct(("batch", *port.shape), port.inner) for port in trace.inputs]
    # It would warn of every value inside the graph whose type it leaves to the runtime.
    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)
    cumsum = jnp.cumsum
    try:
        model: Any = to_onnx(batched, shapes, model_name="policy", opset=_OPSET)
    finally:
        jnp.cumsum = cumsum  # The converter would leave its own, which takes other arguments.
    _name_ports(model.graph, trace.inputs, trace.outputs)
    nodes = [new for node in model.graph.node for new in _with_matmul(model.graph, node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    _drop_unused_constants(model.graph)
    return model


def _with_matmul(graph: onnx.GraphProto, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Rewrite an Einsum with a matrix as a MatMul, which quantisers and small runtimes support."""
    if node.op_type != "Einsum" or len(node.input) != 2:
        return [node]
    *axes, wanted = node.attribute[0].s.decode().replace("->", ",").split(",")
    constants, out = {value.name: value for value in graph.initializer}, node.output[0]
    factors = zip(node.input, axes, strict=True)
    (x, rows), (matrix, sides) = sorted(factors, key=lambda f: (f[0] in constants, len(f[1]) == 2))
    inner = set(rows) & set(sides)
    if len(sides) != 2 or len(inner) != 1 or inner & set(wanted):
        return [node]
    if sides[0] not in inner and matrix in constants:
        turned = numpy_helper.to_array(constants[matrix]).T
        matrix, sides = f"{out}_weight", sides[::-1]
        graph.initializer.append(numpy_helper.from_array(turned, matrix))
    (summed,), nodes = inner, []
    kept, column = rows.replace(summed, ""), sides.replace(summed, "")

    def arranged(name: str, old: str, new: str, result: str) -> str:
        if old != new:
            nodes.append(
                helper.make_node("Transpose", [name], [result], perm=[*map(old.find, new)])
            )
        return name if old == new else result

    x = arranged(x, rows, kept + summed, f"{out}_rows")
    matrix = arranged(matrix, sides, summed + column, f"{out}_matrix")
    product = out if kept + column == wanted else f"{out}_product"
    nodes.append(helper.make_node("MatMul", [x, matrix], [product], f"{out}_MatMul"))
    arranged(product, kept + column, wanted, out)
    return nodes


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
    """onnxruntime warns of each unused constant. With a subgraph, which may read any, all stay."""
    if not any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        read = {name for node in graph.node for name in node.input}
        for constant in [value for value in graph.initializer if value.name not in read]:
            graph.initializer.remove(constant)
