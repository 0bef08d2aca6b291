"""An algorithm's state as a few flat arrays, which are cheap to pass, to copy and to share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.algos.algorithm import Algorithm
from hotlap.algos.records import State
from hotlap.compute import arrays
from hotlap.compute.arrays import Packing
from hotlap.compute.devices import usual_options

Packs = Sequence[Any]
"""A state's packed arrays. The model's come first, and those of `local` last."""


class Group(NamedTuple):
    """`field` is that of `State`, or "trained" for the weights that gradient steps add to."""

    field: str
    independent: bool


def is_under(path: str, prefixes: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def packing_of(tree: Any, independent: Sequence[str], root: str = "") -> Packing:
    """The packing of a state, or of its field `root`, given the `independent_part`."""

    def group_of(path: str) -> Group:
        path = f"{root}.{path}" if root else path
        field = "trained" if is_under(path, ["model.networks"]) else path.partition(".")[0]
        return Group(field, is_under(path, independent))

    return Packing.of(tree, group_of)


class PackedState:
    """An algorithm's packed state. With `envs=0` it has no `local`, and workers can share it."""

    def __init__(self, algo: Algorithm, model: Any, device: Any, envs: int = 0) -> None:
        state = _first_state(algo, model, envs or 1)
        state = state if envs else state._replace(local=None)
        self._device, self._packing = device, packing_of(state, algo.independent_part)
        self.packs = self._packing.pack(state)
        self.fields = [group.field for group in self._packing.groups]
        self._model_packing = packing_of(model, algo.independent_part, "model")
        self._model_packs = len(self._model_packing.groups)

    @property
    def weights(self) -> list[Any]:
        """The model's packs, which the next update may write over."""
        return self.packs[: self._model_packs]

    def copy_weights(self) -> list[Any]:
        """A copy on the same device, for an actor that runs during the next update."""
        return list(map(arrays.copied, self.weights))

    @property
    def model(self) -> Any:
        own = self._model_packing.unpack(list(map(np.array, self.weights)))
        return jax.device_put(own, self._device)

    def load(self, packs: Packs) -> None:
        """Take new values for the first packs, apart from those given as None."""
        for position, pack in enumerate(packs):
            if pack is not None:
                self.packs[position] = pack

    def unpacked(self) -> State:
        return self._packing.unpack(list(map(np.array, self.packs)))

    def replace(self, state: State) -> None:
        self.load(self._packing.pack(state))

    def save(self) -> dict[str, Any]:
        """Everything except the model."""
        return {"arrays": arrays.name_arrays(self.unpacked()._replace(model=None))}

    def restore(self, saved: dict[str, Any]) -> None:
        state = self.unpacked()
        rest = arrays.fill(state._replace(model=None), saved["arrays"])
        self.replace(rest._replace(model=state.model))


def _first_state(algo: Algorithm, model: Any, envs: int) -> State:
    """The initial state. Each leaf is a separate NumPy array, of the dtype that JAX would use."""
    with usual_options():
        state = algo.init(model, envs)
        return jax.tree.map(lambda x: np.array(x, jax.dtypes.result_type(x)), state)
