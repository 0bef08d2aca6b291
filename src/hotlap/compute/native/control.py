"""Rules for branches and loops."""

import functools
from collections.abc import Sequence
from typing import Any

from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.rules import Rules
from hotlap.compute.native.tensors import View
from hotlap.compute.traces import constants_and_carries


class Control(Rules):
    def platform_index(self, _: Any, *, platforms: Any) -> View:
        return self._memory.constant(_for_cpu(platforms), "int32")

    def cond(self, results: Any, which: View, *operands: View, branches: Any, **params: Any) -> Any:
        if platforms := params.get("branches_platforms"):
            return self._lowering.run(branches[_for_cpu(platforms)], operands)
        # If one branch returns an operand unchanged, the other branches write over it in place.
        kept: dict[int, View] = {}
        for jaxpr in (branch.jaxpr for branch in branches):
            given = dict(zip(map(id, jaxpr.invars), operands, strict=True))
            for position, x in enumerate(map(given.get, map(id, jaxpr.outvars))):
                is_new = x and position not in kept and x not in kept.values()
                if x and is_new and x.is_dense and self._lowering.is_last_use(x):
                    kept[position] = x
        outs = [kept.get(position) or self._new(x) for position, x in enumerate(results)]

        def take(branch: Any) -> None:
            with self._memory.scope():
                self._lowering.assign(outs, self._lowering.run(branch, operands))

        number, _ = self._clipped(which, len(branches) - 1)
        self._main.switch(number, [functools.partial(take, branch) for branch in branches])
        return outs

    def scan(self, results: Any, *operands: View, jaxpr: Any, length: int, **params: Any) -> Any:
        main, (fixed, carries) = self._main, constants_and_carries(params)
        if length == 1:
            self._lowering.release(operands)
            rows = [x.row(main, 0) for x in operands[fixed + carries :]]
            found = self._lowering.run(jaxpr, [*operands[: fixed + carries], *rows])
            once = map(self._lowering.view, found[carries:])
            return [*found[:carries], *(x.with_axes([None, *range(len(x.shape))]) for x in once)]
        carried = list(map(self._lowering.writable, operands[fixed : fixed + carries]))
        stacked = list(map(self._new, results[carries:]))

        def step(count: Sequence[Any]) -> None:
            now = main.value(f"sub i64 {length - 1}, {count[0]}") if params["reverse"] else count[0]
            rows = [x.row(main, now) for x in operands[fixed + carries :]]
            found = self._lowering.run(jaxpr, [*operands[:fixed], *carried, *rows])
            self._lowering.assign([*carried, *(out.row(main, now) for out in stacked)], found)

        self._each([length], step)
        return [*carried, *stacked]

    def while_(
        self, _: Any, *operands: View, cond_jaxpr: Any, body_jaxpr: Any, **params: Any
    ) -> Any:
        lowering, tested = self._lowering, params["cond_nconsts"]
        fixed = tested + params["body_nconsts"]
        if cond_jaxpr.out_avals[0].shape:
            raise Unsupported("while with a condition for each row")
        carried = list(map(lowering.writable, operands[fixed:]))

        def goes_on() -> str:
            with lowering.holding(carried):
                (answer,) = lowering.run(cond_jaxpr, [*operands[:tested], *carried])
            return self._main.value(f"trunc i64 {self._clipped(lowering.view(answer), 1)[0]} to i1")

        def step() -> None:
            lowering.assign(carried, lowering.run(body_jaxpr, [*operands[tested:fixed], *carried]))

        with self._memory.scope():
            self._main.repeat(goes_on, step)
        return carried


def _for_cpu(platforms: Any) -> int:
    """The branch that names the CPU, or else the default one, which is last."""
    named = (case for case, names in enumerate(platforms) if "cpu" in (names or ()))
    return next(named, len(platforms) - 1)
