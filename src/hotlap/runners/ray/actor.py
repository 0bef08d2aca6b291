"""What runs in a Ray actor. It imports no JAX until it knows whether it has a GPU."""

import os
import pickle
from typing import Any

from hotlap.core.processes import attempt


class Actor:
    """Each call gives (True, its result) or (False, its error), as a worker process's does."""

    def build(self, recipe: bytes, has_gpu: bool) -> tuple[bool, Any]:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if not has_gpu:  # Ray leaves the GPUs visible to an actor that asked for none.
            os.environ["JAX_PLATFORMS"] = "cpu"
        from hotlap.compute import compilers

        with compilers.collecting() as choices:
            built, self._worker = attempt(lambda: pickle.loads(recipe)())
        return built, choices if built else self._worker

    def call(self, method: str, *arguments: Any) -> tuple[bool, Any]:
        return attempt(getattr(self._worker, method), *arguments)
