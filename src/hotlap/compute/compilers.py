"""Which compiler takes a trace, and telling the user when it is not the one that they expect."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

from hotlap.compute import traces, xla
from hotlap.compute.devices import Placement
from hotlap.compute.native import trial
from hotlap.compute.native.ir import Unsupported
from hotlap.compute.native.program import NativeCode
from hotlap.core import terminal
from hotlap.core.errors import UsageError

Choice = tuple[str, str]
"""The compiler of a program, and why the native one refused it, if the user should know."""

_LARGEST = 6000
"""The most equations to compile natively with an environment. XLA is faster on physics engines."""

_collected = contextvars.ContextVar[set[Choice] | None]("collected", default=None)
_said: set[str] = set()


def build(traced: Any, held: int, updated: list[int], placement: Placement) -> tuple[Any, Choice]:
    on_cpu, refusal = placement.device.platform == "cpu", ""
    if placement.compiler == "either" and traces.size(traced) <= _LARGEST and not trial.fault():
        with contextlib.suppress(Unsupported):
            return NativeCode(traced, held, updated, placement.threads), ("native", "")
    # Beside a GPU too, a small network acts in less time than a call to the device takes.
    if placement.compiler == "native" or (placement.compiler == "auto" and (on_cpu or not updated)):
        try:
            if updated and not on_cpu:
                raise Unsupported(f"an update on a {placement.device.platform}")
            if placement.precision != "float32":  # Acting has to round as the updates do.
                raise Unsupported(f"precision={placement.precision}")
            if fault := trial.fault():
                raise Unsupported(f"this JAX, LLVM or processor: in a trial against XLA, {fault}")
            threads = (placement.threads + placement.borrowed) * on_cpu
            return NativeCode(traced, held, updated, threads), ("native", "")
        except Unsupported as error:
            refusal = f"The native compiler does not support {str(error).rstrip('.')}."
        if placement.compiler == "native":
            raise UsageError(f"{refusal} Set compiler=auto or compiler=xla.")
    return xla.XlaCode(traced, held, updated, placement), ("xla", refusal * on_cpu)


@contextlib.contextmanager
def collecting() -> Iterator[set[Choice]]:
    """Collect the choices that this thread reports, without printing them."""
    token = _collected.set(choices := set[Choice]())
    try:
        yield choices
    finally:
        _collected.reset(token)


def report(choices: Iterable[Choice]) -> None:
    """Print each reason for a fallback to XLA, once in a run."""
    if (collected := _collected.get()) is not None:
        collected.update(choices)
        return
    for refusal in sorted({refusal for _, refusal in choices if refusal} - _said):
        _said.add(refusal)
        terminal.say(f"{refusal} Falling back to XLA, which is slower for a small network.")


def announce(choices: set[Choice]) -> str:
    """Report the choices that a run starts with. Returns the names of its compilers."""
    _said.clear()
    report(choices)
    return " and ".join(sorted({compiler for compiler, _ in choices}))
