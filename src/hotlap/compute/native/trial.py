"""A self-test of the native compiler against XLA, once for each JAX, LLVM and processor."""

import functools
import platform
import sys
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hotlap.compute import cache, devices, xla
from hotlap.compute.native.program import NativeCode
from hotlap.core.errors import described


@functools.cache
def fault() -> str:
    """Why the self-test fails on this machine, or an empty string if it passes."""
    # With nowhere to keep its result, every start would pay a second for the trial. Linux on
    # x86-64 is spared that, since the test suite compares the two compilers there.
    if not cache.is_usable() and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        return ""
    kept = cache.Entry("trial", metadata.version("hotlap"))
    if (found := kept.read()) is None:
        kept.write(found := _try().encode())
    return found.decode()


def _try() -> str:
    rng = np.random.default_rng(0)
    given = rng.standard_normal((128, 96), np.float32), rng.integers(-99, 99, (128, 2), np.int32)
    traced = jax.make_jaxpr(jax.value_and_grad(_sample))(*given)
    expected = xla.XlaCode(traced, 0, [], devices.Placement(devices.cpu(1, "trial")))([]).run(given)
    try:
        found = NativeCode(traced, 0, [], threads=2)([]).run(given)
    except Exception as error:  # A later JAX or LLVM may break it in any way.
        return described(error)
    agree = functools.partial(np.allclose, rtol=1e-3, atol=1e-3)
    return "" if all(map(agree, found, expected)) else "its results differ"


def _sample(x: Any, indices: Any) -> Any:
    """A function with each kind of kernel, and a product large enough to be multithreaded."""
    y = jnp.tanh(x @ x.T / 10)
    picked = jnp.take_along_axis(jax.nn.log_softmax(x), indices, 1, fill_value=0)
    scanned, _ = jax.lax.scan(lambda h, row: (jax.nn.sigmoid(h + row), None), x[0], x[:4])
    convolved = jax.lax.conv(
        x.reshape(8, 6, 16, 16), x[:8, :54].reshape(8, 6, 3, 3), (2, 2), "SAME"
    )
    branched = jax.lax.cond(x.argmax() > 9, jnp.cos, jnp.negative, x[0].cumsum())
    return sum((part**2).sum() for part in (y, picked, scanned, convolved / 10, branched))
