"""From the equations of a trace to kernels."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any, cast

from jax.extend.core import Literal
from jax.lax import AccuracyMode

from hotlap.compute.native import elementwise
from hotlap.compute.native.arithmetic import Arithmetic
from hotlap.compute.native.control import Control
from hotlap.compute.native.elementwise import OPERATIONS
from hotlap.compute.native.indexing import Indexing
from hotlap.compute.native.ir import TYPES, Unsupported
from hotlap.compute.native.kernels import LARGE, Kernels
from hotlap.compute.native.keys import Keys
from hotlap.compute.native.tensors import (
    Expression,
    Joined,
    Pending,
    Shape,
    Tensor,
    View,
    as_matrix,
    split,
)

_RULES = {
    name.rstrip("_").replace("scatter_", "scatter-"): (kind, rule)
    for kind in (Arithmetic, Control, Indexing, Keys)
    for name, rule in vars(kind).items()
    if not name.startswith("_")
}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_vmap_call": "call"}
_CALLS |= {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}
_REDUCTIONS |= {"reduce_or": "or", "reduce_and": "and"}

_PARAMETERS = {
    **dict.fromkeys(_REDUCTIONS, ("axes",)),
    "transpose": ("permutation",),
    "split": ("sizes", "axis"),
    "gather": ("dimension_numbers", "slice_sizes", "mode", "fill_value"),
    "scatter": ("dimension_numbers", "mode", "update_jaxpr"),
    "scatter-add": ("dimension_numbers", "mode"),
    "while": ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts"),
    "cond": ("branches", "branches_platforms"),
    "scan": ("jaxpr", "length", "reverse", "num_consts", "num_carry", "ft_in", "ft_out"),
    "conv_general_dilated": (
        *("dimension_numbers", "window_strides", "padding", "lhs_dilation", "rhs_dilation"),
        *("feature_group_count", "batch_group_count"),
    ),
}
"""For any other primitive, they are the keyword-only parameters of its rule."""

_IMPLIED = {
    *("shape", "dtype", "new_sizes", "weak_type", "limit_indices", "index_dtype"),
    *("precision", "preferred_element_type", "unroll", "indices_are_sorted", "unique_indices"),
    *("update_jaxpr", "update_consts", "sharding", "out_sharding", "memory_space"),
}
"""Parameters that are hints, or that the primitive's name and the type of its result imply."""

_UNSET = {"accuracy", "out_dtype"}
"""These are understood only while they are None. Our `exp` also has the highest accuracy."""

_FEW = 256

_EPILOGUES = {"add", "add_any", "sub", "mul", "max", "select_n"}
"""Operations that can be fused into a product. A tanh's constants would spill its registers."""


class Lowering:
    def __init__(self) -> None:
        self.kernels = Kernels()
        self._memory = self.kernels.memory
        self._held: list[Collection[Tensor]] = []

    def run(self, traced: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Write the kernels of a closed jaxpr. A value is dropped after its last use."""
        jaxpr, values = traced.jaxpr, {}
        reads = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
        uses = collections.Counter(v for v in reads if not isinstance(v, Literal))

        def define(variables: Sequence[Any], tensors: Sequence[Tensor]) -> None:
            for variable, x in zip(variables, tensors, strict=True):
                if uses[variable]:
                    values[variable] = x if uses[variable] == 1 or _is_cheap(x) else self.view(x)

        def read(variable: Any) -> Tensor:
            if isinstance(variable, Literal):
                return self._memory.constant(variable.val, cast(Any, variable.aval).dtype)
            uses[variable] -= 1
            return values[variable] if uses[variable] else values.pop(variable)

        dtypes = (variable.aval.dtype for variable in jaxpr.constvars)
        define(jaxpr.constvars, list(map(self._memory.constant, traced.consts, dtypes)))
        define(jaxpr.invars, arguments)
        with self.holding(values.values()):
            for equation in jaxpr.eqns:
                define(equation.outvars, self._lower(equation, list(map(read, equation.invars))))
        return list(map(read, jaxpr.outvars))

    @contextlib.contextmanager
    def holding(self, values: Collection[Tensor]) -> Iterator[None]:
        """Mark values as live, so that none is `writable`. A running rule's operands are held."""
        self._held.append(values)
        yield
        self._held.pop()

    def release(self, operands: Sequence[View]) -> None:
        for x in operands:
            cast(list, self._held[-1]).remove(x)

    def writable(self, x: View) -> View:
        """A rule's operand, to be changed in place. It is a copy if anything else needs it."""
        is_free = x.is_all_of(x.allocation.site) and self.is_last_use(x)
        self.release([x])
        return x if is_free else self.kernels.copy(x)

    def is_last_use(self, x: View) -> bool:
        """Whether this operand of the current rule is the only live value that uses its bytes."""
        held = itertools.chain(*self._held, (view for view, _ in self._memory.constants))
        return sum(x.may_overlap(view) for other in held for view in other.views()) == 1

    def assign(self, places: Sequence[View], values: Sequence[Any]) -> None:
        """A parallel assignment: no place is written while another value may still read it."""
        written, moves = {place.allocation for place in places}, []
        values = [self.view(x) if isinstance(x, Pending) else x for x in values]
        for whole, value in zip(places, values, strict=True):
            for place, x in value.into(whole) if isinstance(value, Joined) else [(whole, value)]:
                if x != place:
                    is_safe = isinstance(x, View) and x.allocation not in written
                    moves.append((place, x if is_safe else self.kernels.copy(x)))
        for (place, x), early in [(move, self._memory.could_begin_in(*move)) for move in moves]:
            if early and x.allocation.site.movable:
                self._memory.move(place, x)
            else:
                self.kernels.write(place, x)

    def view(self, x: Any) -> View:
        if isinstance(x, Joined):
            out = self._memory.allocate(x.shape, x.dtype, unused=math.prod(x.shape) >= LARGE)
            self.assign([out], [x])
            return out
        return self.kernels.in_memory(x)

    def _lower(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, results = equation.primitive.name, [variable.aval for variable in equation.outvars]
        if name in _CALLS:  # Their other parameters are for gradients, and for several devices.
            return self.run(equation.params[_CALLS[name]], operands)
        params = _understood(name, equation.params)
        for x in [*operands, *results]:
            if str(x.dtype) not in TYPES or 0 in x.shape:
                raise Unsupported(f"{name} with an array of {x.dtype}{list(x.shape)}")
        shape, dtype = (results[0].shape, str(results[0].dtype)) if results else ((), "")
        # An elementwise operation can be fused into one pending product. Any others are launched.
        fuses = name in _EPILOGUES and dtype == "float32"
        product = next((x for x in operands if fuses and isinstance(x, Pending)), None)
        product = product if product and product.shape == shape else None
        operands = [x if x is product or isinstance(x, Tensor) else self.view(x) for x in operands]
        is_by_one = (name, dtype) == ("div", "float32") and math.prod(operands[1].shape) == 1
        if is_by_one and math.prod(shape) > _FEW:
            # One division in place of thousands, as Adam would have.
            inverse = Expression(elementwise.reciprocal, operands[1:], operands[1].shape, dtype)
            name, operands[1] = "mul", inverse
        if name == "transpose":
            return [operands[0].with_axes(params["permutation"])]
        if name == "split":
            return split(operands[0], **params)
        if name == "reshape" and not params["dimensions"] and _is_flat(operands[0]):
            return [operands[0].mapped(functools.partial(_reshaped, shape))]
        if name in _REDUCTIONS:
            return [Arithmetic(self).reduction(operands[0], params["axes"], _REDUCTIONS[name])]
        if name in OPERATIONS:
            how = functools.partial(OPERATIONS[name], **params) if params else OPERATIONS[name]
            return [self._elementwise(how, operands, shape, dtype, product)]
        if name == "dot_general" and (factors := self._outer(operands, shape, dtype, **params)):
            return [Expression(elementwise.mul, factors, shape, dtype)]
        (kind, rule), views = _RULES[name], list(map(self.view, operands))
        with self.holding(views):
            found = rule(kind(self), results, *views, **params)
        return found if equation.primitive.multiple_results else [found]

    def _elementwise(
        self, how: Any, operands: list[Any], shape: Shape, dtype: str, product: Pending | None
    ) -> Expression | Pending:
        """Fuse the operation into `product`, if the other operands can be read as matrices."""
        operands = [self.broadcast(x, shape) for x in operands]
        fuses = product and all(x is product or as_matrix(x) for x in operands)
        own: Any = product and (product.value if fuses else self.view(product))
        value = Expression(how, [own if x is product else x for x in operands], shape, dtype)
        return dataclasses.replace(product, value=value) if product and fuses else value

    def _outer(
        self, pair: Sequence[Tensor], shape: Shape, dtype: str, dimension_numbers: Any
    ) -> list[View]:
        """The factors of an outer product, such as a value head's gradient. Otherwise none."""
        (a, b), (_, (batch, _)) = pair, dimension_numbers
        sizes = math.prod(a.shape), math.prod(b.shape)
        if batch or sizes != shape or {a.dtype, b.dtype} != {dtype}:
            return []
        rows, columns = (self.kernels.reshape(self.view(x), (math.prod(x.shape),)) for x in pair)
        return [rows.with_axes([0, None], shape), columns.with_axes([None, 0], shape)]

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        return self.view(x).with_axes(range(len(shape)) if x.shape else [None] * len(shape), shape)


def _is_cheap(x: Any) -> bool:
    """Whether recomputing `x` at each use costs less than storing it, as for adding a bias."""
    if not isinstance(x, Expression) or x.operation not in (elementwise.add, elementwise.mul):
        return False
    return all(isinstance(part, View) for part in x.operands) and any(
        isinstance(part, View) and 0 in part.strides for part in x.operands
    )


def _is_flat(x: Any) -> bool:
    """Whether an expression can be reshaped without being evaluated."""
    return isinstance(x, Expression) and all(v.is_in_rows or not any(v.strides) for v in x.views())


def _reshaped(shape: Shape, x: View) -> View:
    return x.in_rows(shape) if any(x.strides) else x.with_axes([None] * len(shape), shape)


def _understood(name: str, params: dict[str, Any]) -> dict[str, Any]:
    """The parameters that a primitive is lowered by. A later JAX may give it others."""
    if (known := _parameters(name)) is None:
        raise Unsupported(name)
    for key, value in params.items():
        is_met = value is None or (name, value) == ("exp", AccuracyMode.HIGHEST)
        if key not in known and key not in _IMPLIED and not (key in _UNSET and is_met):
            raise Unsupported(f"{name} with the parameter {key}")
    return {key: value for key, value in params.items() if key in known}


@functools.cache
def _parameters(name: str) -> Container[str] | None:
    function = OPERATIONS.get(name) or _RULES.get(name, (None, None))[1]
    return _PARAMETERS.get(name) or (function and inspect.getfullargspec(function).kwonlyargs)
