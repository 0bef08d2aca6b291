"""Machine code for a trace, and an instance of it with its own block of memory."""

import ctypes
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from hotlap.compute import cache
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.kernels import Kernels
from hotlap.compute.native.lowering import Lowering
from hotlap.compute.native.memory import ALIGNMENT
from hotlap.compute.native.tensors import Shape, View
from hotlap.compute.native.threads import FUNCTIONS, ThreadPool

# Adam's moments decay into denormal numbers, which take an x86 a hundred times as long.
_FLUSHING_DENORMALS = """
%before = alloca i32
%during = alloca i32
call void @llvm.x86.sse.stmxcsr(ptr %before)
%mode = load i32, ptr %before
%flushing = or i32 %mode, 32832
store i32 %flushing, ptr %during
call void @llvm.x86.sse.ldmxcsr(ptr %during)
{}
call void @llvm.x86.sse.ldmxcsr(ptr %before)
"""


class _Place(NamedTuple):
    shape: Shape
    dtype: str
    start: int


def _places(views: Iterable[View]) -> list[_Place]:
    return [_Place(x.shape, x.dtype, x.allocation.site.place) for x in views]


class NativeCode:
    """The trace's first outputs are written over its inputs at the positions `updated`.

    With `threads=0`, a program that is large enough to be multithreaded is refused.
    """

    def __init__(self, traced: Any, held: int, updated: Sequence[int], threads: int = 1) -> None:
        lowering = Lowering()
        memory = lowering.kernels.memory
        inputs = [memory.allocate(x.shape, x.dtype, lasting=True) for x in traced.in_avals]
        try:
            with lowering.holding([x for i, x in enumerate(inputs) if i not in updated]):
                results = lowering.run(traced, inputs)
            rest = results[len(updated) :]
            outputs = [memory.allocate(x.shape, x.dtype, lasting=True) for x in rest]
            lowering.assign([*(inputs[position] for position in updated), *outputs], results)
        except RecursionError:
            raise Unsupported("so long a chain of elementwise operations") from None
        self.threads = threads if lowering.kernels.has_tasks else None
        if self.threads == 0:
            raise Unsupported("a large program beside a GPU")
        self.state, self.arguments = _places(inputs[:held]), _places(inputs[held:])
        self.outputs, self.host_bytes = _places(outputs), memory.size
        self.constants = [(_places([view])[0], value) for view, value in memory.constants]
        self._object_file = _assemble(lowering.kernels)
        self._link()

    def __call__(self, state: Sequence[Any]) -> "NativeProgram":
        return NativeProgram(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "help": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()

    def _link(self) -> None:
        empty = llvm.parse_assembly("", llvm.create_context())
        engine = llvm.create_mcjit_compiler(empty, _target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(self._object_file))
        engine.finalize_object()
        # As part of a cycle of garbage, the engine's context could be freed before the engine.
        weakref.finalize(self, engine.close).atexit = False
        address, pointer = engine.get_function_address, ctypes.c_void_p
        self.run = ctypes.CFUNCTYPE(None, pointer, pointer)(address("enter_main"))
        if self.threads:
            self.help = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(address("enter_help"))


class NativeProgram:
    """Arguments are copied in, so none of the caller's arrays is ever read or written natively."""

    def __init__(self, code: NativeCode, state: Sequence[Any]) -> None:
        block = np.zeros(code.host_bytes + ALIGNMENT, np.uint8)
        self._code, self._block = code, block[-block.ctypes.data % ALIGNMENT :]
        run = functools.partial(code.run, ctypes.c_void_p(self._block.ctypes.data))
        self._run = functools.partial(run, None)
        if code.threads:
            own = ThreadPool(code, code.threads)
            self._run = functools.partial(own.run, functools.partial(run, own.address))
        self.state, self._arguments, self._outputs = (
            list(map(self._array, each)) for each in (code.state, code.arguments, code.outputs)
        )
        for place, value in [*code.constants, *zip(code.state, state, strict=True)]:
            self._array(place)[...] = value

    def load(self, position: int, array: Any) -> None:
        self.state[position][...] = array

    def run(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        position = 0
        for argument in arguments:
            if argument is not None:
                self._arguments[position][...] = argument
                position += 1
        self._run()
        return self._outputs

    def _array(self, place: _Place) -> np.ndarray:
        return np.ndarray(place.shape, place.dtype, self._block, place.start)


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*cache.PROCESSOR, jit=True)


def _assemble(kernels: Kernels) -> bytes:
    triple = llvm.get_process_triple()
    functions = {**kernels.names, kernels.main.text(): "main"}
    parts = [f"define internal void @{name}{text}" for text, name in functions.items()]
    calls = ["main(ptr %memory, ptr %pool)"]
    if kernels.has_tasks:
        parts.append(FUNCTIONS)
        calls.append("help(ptr %pool, i64 %member)")
    around = _FLUSHING_DENORMALS if triple.startswith("x86_64") else "{}"
    for call in calls:
        body = around.format(f"call void @{call}")
        parts.append(f"define void @enter_{call} nounwind {{\n{body}\nret void\n}}")
    kept = cache.Entry(text := "\n".join(parts))
    if (code := kept.read()) is None:
        module, machine = llvm.parse_assembly(text, llvm.create_context()), _target_machine()
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        kept.write(code := machine.emit_object(module))
    return code
