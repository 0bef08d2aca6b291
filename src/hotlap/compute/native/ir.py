"""Writing LLVM's intermediate representation as text: functions, loops and vectors."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

KEY = "key<fry>"
ITEMSIZES = {"float32": 4, "int32": 4, "uint32": 4, "int8": 1, "uint8": 1, "bool": 1, KEY: 8}
TYPES = {x: f"i{8 * size}" for x, size in ITEMSIZES.items()} | {"float32": "float", "bool": "i1"}


class Unsupported(Exception):
    """The program has an operation or a type that is left to XLA."""


class Function:
    """The text of one function. Its parameters are the caller's addresses that it has used."""

    def __init__(self) -> None:
        self.lines: list[Any] = []
        self._entry: list[str] = []
        self._block, self._numbers = "start", itertools.count()
        self.parameters: dict[Any, str] = {}

    def parameter(self, address: Any) -> str:
        return self.parameters.setdefault(address, f"%p{len(self.parameters)}")

    def value(self, instruction: str) -> str:
        self.lines.append(f"{(name := self._name('%v'))} = {instruction}")
        return name

    def later(self, instruction: Callable[[], str]) -> str:
        """A value whose instruction is generated only when `text` is called."""
        name = self._name("%v")
        self.lines.append(lambda: f"{name} = {instruction()}")
        return name

    def stack(self, size: int) -> str:
        """The address of that many bytes, which last as long as the call."""
        self._entry.append(f"{(name := self._name('%v'))} = alloca i8, i64 {size}, align 64")
        return name

    def add(self, a: Any, b: Any) -> Any:
        """An index is a Python number, or the name of a value."""
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return self.value(f"add nsw i64 {a}, {b}") if a and b else a or b

    def multiply(self, index: Any, factor: int) -> Any:
        if isinstance(index, int):
            return index * factor
        return self.value(f"mul nsw i64 {index}, {factor}")

    def digits(self, index: Any, sizes: Sequence[int]) -> list[Any]:
        """Unravel a flat index into an index for each axis."""
        places: list[Any] = [0] * len(sizes)
        long = [axis for axis, size in enumerate(sizes) if size > 1]
        for axis in reversed(long[1:]):
            places[axis] = self.value(f"urem i64 {index}, {sizes[axis]}")
            index = self.value(f"udiv i64 {index}, {sizes[axis]}")
        for axis in long[:1]:
            places[axis] = index
        return places

    def offset(self, address: str, index: Any, stride: int) -> str:
        """The address that is `index` times `stride` bytes further on."""
        if not index or not stride:
            return address
        return self.value(f"getelementptr i8, ptr {address}, i64 {self.multiply(index, stride)}")

    def loop(
        self, count: int, body: Callable[..., Any], carried: Sequence["Vector"] = (), step: int = 1
    ) -> Sequence["Vector"]:
        """`carried = body(index, *carried)`, `count` times, with the index rising by `step`."""
        if count < 2:
            return (body(0, *carried) or ()) if count else carried
        before, head, end = self._block, self._name(), self._name()
        self._enter(head, f"br label %{head}")
        first, index = len(self.lines), self.value("")
        inside = [dataclasses.replace(vector, name=self.value("")) for vector in carried]
        results = body(index, *inside)
        following = self.value(f"add nuw nsw i64 {index}, {step}")
        joins = [(v.type, v.name, results[i].name) for i, v in enumerate(carried)]
        for line, (kind, old, new) in enumerate([("i64", "0", following), *joins], first):
            self.lines[line] += f"phi {kind} [{old}, %{before}], [{new}, %{self._block}]"
        done = self.value(f"icmp eq i64 {following}, {count * step}")
        self._enter(end, f"br i1 {done}, label %{end}, label %{head}")
        return results or ()

    def repeat(self, goes_on: Callable[[], str], body: Callable[[], Any]) -> None:
        head, inside, end = self._name(), self._name(), self._name()
        self._enter(head, f"br label %{head}")
        self._enter(inside, f"br i1 {goes_on()}, label %{inside}, label %{end}")
        body()
        self._enter(end, f"br label %{head}")

    def switch(self, number: str, branches: Sequence[Callable[[], Any]]) -> None:
        labels, end = [self._name() for _ in branches], self._name()
        cases = " ".join(f"i64 {case}, label %{label}" for case, label in enumerate(labels))
        leave = f"switch i64 {number}, label %{end} [{cases}]"
        for label, branch in zip(labels, branches, strict=True):
            self._enter(label, leave)
            branch()
            leave = f"br label %{end}"
        self._enter(end, leave)

    def _name(self, prefix: str = "block") -> str:
        return f"{prefix}{next(self._numbers)}"

    def _enter(self, block: str, by: str) -> None:
        """End the present block with the branch `by`, and begin another."""
        self.lines += [by, f"{block}:"]
        self._block = block

    def text(self, as_task: bool = False) -> str:
        """A task takes a table of the addresses, and its own number."""
        names, entry = self.parameters.values(), ["start:", *self._entry]
        for position, name in enumerate(names) if as_task else ():
            entry.append(f"{name}.at = getelementptr ptr, ptr %table, i64 {position}")
            entry.append(f"{name} = load ptr, ptr {name}.at")
        head = "ptr %table, i64 %task" if as_task else ", ".join(f"ptr {name}" for name in names)
        lines = (line if isinstance(line, str) else line() for line in self.lines)
        return "\n".join([f"({head}) nounwind {{", *entry, *lines, "ret void", "}"])


@dataclasses.dataclass(frozen=True)
class Vector:
    """`lanes` numbers in registers. A Python number as an operand stands for one in each lane."""

    function: Function
    name: str
    dtype: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def new(self, instruction: str, dtype: str | None = None) -> "Vector":
        name = self.function.value(instruction)
        return Vector(self.function, name, dtype or self.dtype, self.lanes)

    def load(self, address: str) -> "Vector":
        """Load a vector of the same type as this one."""
        return self.new(f"load {self.type}, ptr {address}, align 1")

    def store(self, address: str) -> None:
        self.function.lines.append(f"store {self}, ptr {address}, align 1")

    def like(self, x: Any) -> "Vector":
        if isinstance(x, Vector):
            return x
        # LLVM reads a float as the bits of the double that equals it.
        is_float = self.dtype == "float32"
        text = f"0x{int(np.float64(np.float32(x)).view(np.uint64)):016X}" if is_float else int(x)
        return dataclasses.replace(self, name=f"splat ({TYPES[self.dtype]} {text})")

    def binary(self, operation: str, other: Any, dtype: str | None = None) -> "Vector":
        return self.new(f"{operation} {self}, {self.like(other).name}", dtype)

    def call(self, intrinsic: str, *others: Any) -> "Vector":
        operands = ", ".join(str(self.like(x)) for x in (self, *others))
        return self.new(f"call {self.type} @llvm.{intrinsic}({operands})")

    def cast(self, operation: str, dtype: str) -> "Vector":
        return self.new(f"{operation} {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def select(self, yes: "Vector", no: Any) -> "Vector":
        return yes.new(f"select {self}, {yes}, {yes.like(no)}")

    def shuffle(self, picks: Sequence[int], other: Any = 0) -> "Vector":
        """The lanes at `picks`, of this vector and `other` end to end."""
        order = ", ".join(f"i32 {pick}" for pick in picks)
        mixed = self.new(
            f"shufflevector {self}, {self.like(other)}, <{len(picks)} x i32> <{order}>"
        )
        return dataclasses.replace(mixed, lanes=len(picks))

    def resized(self, lanes: int, fill: Any = 0) -> "Vector":
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], fill)
