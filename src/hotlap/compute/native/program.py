"""Machine code for a trace, and the memory that one user of it calls it on."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from hotlap.compute import cache
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.kernels import Kernels
from hotlap.compute.native.lowering import Lowering
from hotlap.compute.native.memory import ALIGNMENT
from hotlap.compute.native.tensors import View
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


class NativeCode:
    """The trace's first outputs are written over its inputs at the positions `updated`.

    With no `threads`, a program that is large enough to share among some is refused.
    """

    def __init__(self, traced: Any, held: int, updated: Sequence[int], threads: int = 1) -> None:
        lowering = Lowering()
        self.memory = memory = lowering.kernels.memory
        inputs = [memory.allocate(x.shape, x.dtype, lasting=True) for x in traced.in_avals]
        self.state, self.arguments = inputs[:held], inputs[held:]
        try:
            with lowering.holding([x for i, x in enumerate(inputs) if i not in updated]):
                results = lowering.run(traced, inputs)
            self.outputs = [
                memory.allocate(x.shape, x.dtype, lasting=True) for x in results[len(updated) :]
            ]
            lowering.assign([*(inputs[position] for position in updated), *self.outputs], results)
        except RecursionError:
            raise Unsupported("so long a chain of elementwise operations") from None
        self.threads = threads if lowering.kernels.has_tasks else None
        if self.threads == 0:
            raise Unsupported("a large program beside a GPU")
        engine, self.host_bytes = _assemble(lowering.kernels), memory.size
        # As part of a cycle of garbage, the engine's context could be freed before the engine.
        weakref.finalize(self, engine.close).atexit = False
        address, pointer = engine.get_function_address, ctypes.c_void_p
        self.run = ctypes.CFUNCTYPE(None, pointer, pointer)(address("enter_main"))
        if self.threads:
            self.help = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(address("enter_help"))

    def __call__(self, state: Sequence[Any]) -> "NativeProgram":
        return NativeProgram(self, state)


class NativeProgram:
    """Arguments are copied in, so none of the caller's arrays is ever read or written natively."""

    def __init__(self, code: NativeCode, state: Sequence[Any]) -> None:
        block = np.zeros(code.memory.size + ALIGNMENT, np.uint8)
        self._code, self._block = code, block[-block.ctypes.data % ALIGNMENT :]
        run = functools.partial(code.run, ctypes.c_void_p(self._block.ctypes.data))
        self._run = functools.partial(run, None)
        if code.threads:
            own = ThreadPool(code, code.threads)
            self._run = functools.partial(own.run, functools.partial(run, own.address))
        self.state, self._arguments, self._outputs = (
            list(map(self._array, views)) for views in (code.state, code.arguments, code.outputs)
        )
        for view, value in [*code.memory.constants, *zip(code.state, state, strict=True)]:
            self._array(view)[...] = value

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

    def _array(self, view: View) -> np.ndarray:
        return np.ndarray(view.shape, view.dtype, self._block, view.allocation.site.place)


def _assemble(kernels: Kernels) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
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
    text, context = "\n".join(parts), llvm.create_context()
    machine = llvm.Target.from_triple(triple).create_target_machine(*cache.PROCESSOR, jit=True)
    kept = cache.Entry(text)
    if (code := kept.read()) is None:
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        kept.write(code := machine.emit_object(module))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
