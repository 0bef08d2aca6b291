"""The base class of the rules that lower JAX's primitives."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hotlap.compute.native.ir import TYPES
from hotlap.compute.native.tensors import View

if TYPE_CHECKING:
    from hotlap.compute.native.lowering import Lowering


class Rules:
    """A rule is named after its primitive, and takes result shapes, operands and parameters."""

    def __init__(self, lowering: "Lowering") -> None:
        self._lowering, self._kernels = lowering, lowering.kernels
        self._main, self._memory = self._kernels.main, self._kernels.memory

    def _each(self, shape: Sequence[int], body: Callable[[Sequence[Any]], Any]) -> None:
        """Emit a loop in the main function. `body` is given an index for each axis."""
        with self._memory.scope():
            self._main.loop(math.prod(shape), lambda n: body(self._main.digits(n, shape)))

    def _fill(self, out: View, value: View) -> None:
        self._kernels.write(out, value.with_axes([None] * len(out.shape), out.shape))

    def _new(self, result: Any) -> View:
        return self._memory.allocate(result.shape, result.dtype)

    def _clipped(self, x: View, most: int) -> tuple[str, str]:
        """Emit the scalar `x` clipped to [0, `most`], and whether it was in that range."""
        value, site, kind = self._main.value, x.allocation.site, TYPES[x.dtype]
        self._memory.use([site])
        kind = "i8" if kind == "i1" else kind
        number = value(f"load {kind}, ptr {self._kernels.address(site, x.address, x.offset)}")
        number = value(f"{'zext' if x.dtype[0] == 'u' else 'sext'} {kind} {number} to i64")
        held = value(f"call i64 @llvm.smax(i64 {number}, i64 0)")
        held = value(f"call i64 @llvm.smin(i64 {held}, i64 {most})")
        return held, value(f"icmp eq i64 {held}, {number}")
