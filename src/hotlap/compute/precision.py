"""The precision of a program's matrix products and convolutions.

Every array of a program stays float32. A product that names its own precision, as those of an
environment do, keeps it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

_IN_JAX = {"float32": "highest", "tf32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}


def trace(function: Callable[..., Any], precision: str, *shapes: Any) -> tuple[Any, Any]:
    """The trace, and the shapes of its result."""
    with jax.default_matmul_precision(_IN_JAX[precision]):
        traced, result = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return _with_casts(traced) if precision == "bfloat16" else traced, result


def _with_casts(part: Any) -> Any:
    """Cast explicitly: JAX ignores bfloat16 in a convolution, and would round integers to it."""
    if type(part) is tuple:
        return tuple(map(_with_casts, part))
    if not hasattr(part, "eqns"):
        return part
    jaxpr = part.jaxpr if isinstance(part, ClosedJaxpr) else part
    jaxpr = jaxpr.replace(eqns=list(map(_cast, jaxpr.eqns)))
    return ClosedJaxpr(jaxpr, part.consts) if isinstance(part, ClosedJaxpr) else jaxpr


def _cast(equation: Any) -> Any:
    params = {name: _with_casts(value) for name, value in equation.params.items()}
    if params.get("precision") is not jax.lax.DotAlgorithmPreset.BF16_BF16_F32:
        return equation.replace(params=params)
    shapes, params["precision"] = [x.aval for x in equation.invars], None
    if any(x.dtype != jnp.float32 for x in shapes):
        return equation.replace(params=params)
    # cuDNN adds up in float32 too, but gives a result of its operands' type.
    if equation.primitive.name == "conv_general_dilated":
        params["preferred_element_type"] = None
    else:
        params["preferred_element_type"] = jnp.dtype(jnp.float32)

    @jax.jit
    def product(*operands: Any) -> Any:
        rounded = (x.astype(jnp.bfloat16) for x in operands)
        return equation.primitive.bind(*rounded, **params).astype(equation.outvars[0].aval.dtype)

    (call,) = jax.make_jaxpr(product)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
