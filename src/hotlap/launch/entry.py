"""The wrapper of every public function: it anchors paths, and stops GPU preallocation."""

import dataclasses
import functools
import inspect
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from hotlap.core import machine, paths, usercode
from hotlap.core.errors import Interrupted

P = ParamSpec("P")
T = TypeVar("T")


def public(function: Callable[P, T]) -> Callable[P, T]:
    """It reads the arguments `out`, `run`, `algo` and `network`, and sets a `Run`'s `seconds`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        bound, started = signature.bind(*args, **kwargs), time.perf_counter()
        given = bound.arguments
        asked = given.get("out") or given.get("run")
        with paths.from_here(), machine.no_gpu_preallocation():
            for name in ("algo", "network"):  # They may be passed on to a later call.
                if isinstance(code := given.get(name), str) and ".py:" in code:
                    given[name] = usercode.name_of(code.strip())
            try:
                result = _as_given(function(*bound.args, **bound.kwargs), asked)
            except Interrupted as stop:
                raise Interrupted(stop.signal, _as_given(stop.out, asked)) from None
        seconds, is_a_run = time.perf_counter() - started, hasattr(result, "seconds")
        return dataclasses.replace(result, seconds=seconds) if is_a_run else result

    return call


def _as_given(result: Any, asked: Any) -> Any:
    """Return relative paths if the caller gave one, unless the working directory has changed."""
    is_absolute = isinstance(asked, str | os.PathLike) and Path(asked).is_absolute()
    if is_absolute or str(asked).startswith("~") or paths.cwd() != paths.base():
        return result
    if hasattr(result, "with_paths"):
        return result.with_paths(paths.relative)
    if hasattr(result, "out"):
        return dataclasses.replace(result, out=paths.relative(result.out))
    return paths.relative(result) if isinstance(result, Path) else result
