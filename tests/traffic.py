"""Counts the calls into XLA, and the arrays that cross between the host and a device."""

import contextlib
import threading
from unittest import mock

import jax
import numpy as np


class Traffic(contextlib.ExitStack):
    """While it is entered, in any thread. `up` and `down` have the bytes of each array.

    JAX's guard refuses whatever else would go up. On a CPU it guards no reading, so `down` has
    only what is read by `np.asarray`, `np.array` or `jax.device_get`.
    """

    def __init__(self):
        super().__init__()
        self.calls, self.up, self.down = [], [], []
        self._thread = threading.local()

    def __enter__(self):
        self._watch(jax.stages.Compiled, "__call__", self._called)
        self._watch(jax, "device_put", lambda tree, *_: self._sent(tree))
        self._watch(jax, "device_get", lambda tree: self._read(*jax.tree.leaves(tree)))
        for name in ("asarray", "array"):
            self._watch(np, name, self._read)
        guard = "jax_transfer_guard_host_to_device"
        self.callback(jax.config.update, guard, jax.config.values[guard])
        jax.config.update(guard, "disallow")
        return self

    def between(self, first, last):
        """A run's callback, which counts from the logged row of one step to that of another."""

        def callback(event):
            if event.kind == "log" and event.step == first:
                self.__enter__()
            elif event.step >= last:
                self.close()

        return callback

    def _watch(self, owner, name, note):
        usual = getattr(owner, name)

        def watched(*arguments, **named):
            if getattr(self._thread, "is_inside", False):
                return usual(*arguments, **named)
            self._thread.is_inside = True
            try:
                note(*arguments)
                return usual(*arguments, **named)
            finally:
                self._thread.is_inside = False

        self.enter_context(mock.patch.object(owner, name, watched))

    def _called(self, program, *arguments):
        self.calls.append(program)
        self._sent(arguments)

    def _sent(self, tree):
        leaves = jax.tree.leaves(tree)
        self.up += [np.asarray(x).nbytes for x in leaves if not isinstance(x, jax.Array)]

    def _read(self, *arrays):
        on_device = (x for x in arrays if isinstance(x, jax.Array))
        self.down += [x.nbytes for x in on_device if not isinstance(x, jax.core.Tracer)]
