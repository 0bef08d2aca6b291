"""Actions of any space, as one flat vector: the discrete choices, then the continuous dimensions.

`decode_parts`, `legal` and `from_draws` take NumPy's arrays or JAX's.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from hotlap.core.errors import UsageError
from hotlap.spaces.action_parts import Part, tree_of
from hotlap.spaces.fields import (
    OPTION,
    BadData,
    Path,
    Port,
    consecutive,
    follow,
    is_option,
    labelled,
    name_of,
)

_MOST_COMBINATIONS = 4096


@dataclasses.dataclass(unsafe_hash=True)
class Actions:
    """`tree` is a `Part`, or dicts and tuples of them. A mask has an entry for each of `choices`.

    A decoded batch is in the environment's units. For a lone part it has that part's shape and
    type. Otherwise it is float64, with the columns in the same order as an algorithm's actions.
    """

    tree: Any = dataclasses.field(compare=False, repr=False)
    picks: tuple[int, ...] = ()
    """For a pick: the component that indexes a list, and that list's index in an observation."""
    offered: int = dataclasses.field(default=0, compare=False)
    """The pick's number of choices in the action space, which may differ from the list's room."""
    leaves: tuple[tuple[Path, Part], ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.leaves = tuple(_leaves(self.tree))
        self.parts, self.is_nested = [x for _, x in self.leaves], not isinstance(self.tree, Part)
        self.has_one_of = any(is_option(key) for path, _ in self.leaves for key in path)
        self.choices = tuple(count for part in self.parts for count in part.choices)
        self.entries = consecutive(self.choices)
        self.picked_entries = self.entries[self.picks[0]] if self.picks else slice(0)
        self.unpicked = tuple(n for i, n in enumerate(self.choices) if (i,) != self.picks[:1])
        self.size = sum(len(part.low) for part in self.parts)
        self.dimensions = self.size - len(self.choices)
        self.discrete = not self.dimensions
        self.inner_dtype = "int32" if self.discrete else "float32"
        # The widths are those of an action whose choices are one-hot.
        self.width = sum(self.choices) + self.dimensions
        self.unpicked_width = sum(self.unpicked) + self.dimensions
        self.shape = (self.size,) if self.is_nested else self.tree.shape
        self.dtype = "float64" if self.is_nested else self.tree.dtype
        self._columns, starts = list[slice](), {True: 0, False: len(self.choices)}
        for part in self.parts:
            self._columns += consecutive([len(part.low)], starts[part.discrete])
            starts[part.discrete] += len(part.low)

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        if not (actions := cls(tree_of(space))).size:
            raise UsageError(f"The action space {space} is empty. Give it at least one value.")
        return actions

    def nest(self, values: Iterator[Any]) -> Any:
        """A value for each of the `parts`, nested as an action is."""
        return _nest(self.tree, values)

    def with_room(self, count: int) -> "Actions":
        """The same actions, with a pick among up to `count` entities."""
        parts, place = self.parts.copy(), self._columns.index(consecutive([1], self.picks[0])[0])
        parts[place] = dataclasses.replace(parts[place], high=(parts[place].low[0] + count - 1,))
        return Actions(self.nest(iter(parts)), self.picks, self.offered)

    def legal(self, observation: Any, mask: Any) -> Any:
        """The masks, with picks beyond the end of each list made illegal.

        From an empty list, the pick is the first that the mask allows, or else 0.
        """
        if not self.picks:
            return mask
        present, entries = observation[self.picks[1]][..., 0] > 0, self.picked_entries
        xp = present.__array_namespace__()
        mask = xp.ones((len(present), sum(self.choices)), bool) if mask is None else mask
        own, places = mask[:, entries], np.arange(present.shape[1], dtype=np.int32)
        first = places == xp.argmax(own.astype(np.float32), axis=-1)[:, None]
        is_listed = present.astype(np.float32).sum(-1, keepdims=True) > 0
        own = (own & present) | (first & ~is_listed)
        parts = mask[:, : entries.start], own, mask[:, entries.stop :]
        return xp.concatenate([part for part in parts if part.shape[1]], axis=1)

    def zeros(self, *batch: int) -> np.ndarray:
        return np.zeros((*batch, self.size), self.inner_dtype)

    def random(self, rng: np.random.Generator, size: int, legal: np.ndarray | None) -> np.ndarray:
        return self.from_draws(rng.random((size, self.width)), legal)

    def from_draws(self, draws: Any, legal: Any) -> Any:
        """Uniform random legal actions, from `width` draws in [0, 1) for each row."""
        xp, count = draws.__array_namespace__(), self.width - self.dimensions
        scores = draws if legal is None else draws[:, :count] + legal
        chosen = [scores[:, own].argmax(1) for own in self.entries]
        continuous = [2 * draws[:, count:] - 1] if self.dimensions else []
        return xp.column_stack([*chosen, *continuous]).astype(self.inner_dtype)

    def require_discrete(self, algorithm: str) -> None:
        """Refuse actions whose combinations a Q-learner cannot enumerate."""
        if not self.discrete:
            raise UsageError(
                f"{algorithm} makes discrete choices, but the actions here are {self}. "
                f"Use --algo {'a3c or ' if self.choices else 'sac, td3 or '}ppo."
            )
        if not self._has_few_combinations:
            raise UsageError(
                f"{algorithm} values every combination of choices, and {self} has more than "
                f"{_MOST_COMBINATIONS:,}. Use --algo ppo."
            )

    def require_bounded(self, algorithm: str) -> None:
        if self.choices:
            other = "dqn" if self.discrete and self._has_few_combinations else "a3c"
            raise UsageError(
                f"{algorithm} needs continuous actions, but these are {self}. "
                f"Use --algo {other} or ppo."
            )
        self.require_limits(algorithm, "use --algo ppo")

    def require_limits(self, algorithm: str, otherwise: str) -> None:
        for part in (part for part in self.parts if not part.bounded.all()):
            raise UsageError(
                f"{algorithm} needs bounded actions, but dimension {part.bounded.argmin()} of "
                f"{part} is unbounded. Give the action space finite limits, or {otherwise}."
            )

    @property
    def _has_few_combinations(self) -> bool:
        return len(self.unpicked) < 2 or math.prod(self.unpicked) <= _MOST_COMBINATIONS

    def ports(self) -> list[Port]:
        return [Port(path, x.shape, x.dtype, x.inner_dtype) for path, x in self.leaves if x.low]

    @cached_property
    def decode(self) -> Callable[[Any], Any]:
        """Gives a new batch in the environment's own units, inside its limits."""
        return self._decode_nested if self.is_nested else self.tree.decode

    def _decode_nested(self, actions: np.ndarray) -> np.ndarray:
        return self._joined(self.decode_parts(actions), self.dtype)

    def decode_parts(self, actions: Any) -> list[Any]:
        pairs = zip(self.parts, self._columns, strict=True)
        return [part.decode(actions[:, at].astype(part.inner_dtype)) for part, at in pairs]

    def encode(self, action: Any) -> np.ndarray:
        """One action that the user's code took, as an algorithm's batch of one."""
        return self._joined(list(self._each(Part.encode, action)), self.inner_dtype)

    def check(self, action: Any) -> np.ndarray:
        """One action that the user's code chose, as a row of a decoded batch."""
        parts = list(self._each(Part.check, action))
        return (self._joined(parts, self.dtype) if self.is_nested else parts[0])[0]

    def encode_clipped(self, actions: Any) -> tuple[np.ndarray, int]:
        """Encode a nested batch of actions. Also returns how many were beyond the limits."""
        parts, beyond = zip(*self._each(Part.encode_clipped, actions), strict=True)
        return self._joined(list(parts), self.inner_dtype), int(np.any(beyond, 0).sum())

    def batched(self, actions: np.ndarray) -> Any:
        """A decoded batch as a vector environment takes it."""
        every = self.nest(self.split(actions)) if self.is_nested else actions
        return _chosen(every, is_batch=True) if self.has_one_of else every

    def first(self, actions: np.ndarray) -> Any:
        """The first of a decoded batch, of the type that its space's samples have."""
        if self.is_nested:
            every = self.nest(map(Part.first, self.parts, self.split(actions[:1])))
            return _chosen(every) if self.has_one_of else every
        return self.tree.first(actions)

    def split(self, actions: np.ndarray) -> Iterator[np.ndarray]:
        """A decoded batch, as one for each of the `parts`."""
        flat = actions.reshape(len(actions), -1)
        return (x.shaped(flat[:, at]) for x, at in zip(self.parts, self._columns, strict=True))

    def _joined(self, parts: list[np.ndarray], dtype: str) -> np.ndarray:
        batch = np.empty((len(parts[0]), self.size), dtype)
        for part, columns in zip(parts, self._columns, strict=True):
            batch[:, columns] = part.reshape(len(batch), -1)
        return batch

    def _each(self, convert: Callable[[Part, Any], Any], action: Any) -> Iterator[Any]:
        for path, part in self.leaves:
            own = follow(path, action, "action")
            try:
                yield convert(part, own)
            except BadData as error:
                raise BadData(f"at {name_of('action', path)}, {error}" if path else error) from None

    def __str__(self) -> str:
        return "; ".join(labelled(path, part) for path, part in self.leaves)


def children(tree: Any) -> dict[Any, Any]:
    """The items of a dict, a tuple or a list, by key or index. Anything else has none."""
    is_listed = isinstance(tree, tuple | list)
    return dict(enumerate(tree) if is_listed else tree.items() if hasattr(tree, "items") else ())


def _leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Part]]:
    if isinstance(tree, Part):
        yield path, tree
    for key, child in children(tree).items():
        yield from _leaves(child, (*path, key))


def _nest(tree: Any, values: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _nest(child, values) for key, child in tree.items()}
    return next(values) if isinstance(tree, Part) else tuple(_nest(x, values) for x in tree)


def _chosen(action: Any, is_batch: bool = False, row: int | None = None) -> Any:
    """Replace each OneOf's options by (index, value). For a batch, by a tuple of those pairs."""
    if isinstance(action, dict) and f"{OPTION}0" in action:
        if is_batch:
            return tuple(_chosen(action, row=row) for row in range(len(action[0])))
        index = _chosen(action[0], row=row)
        return index, _chosen(action[f"{OPTION}{index}"], row=row)
    if not isinstance(action, dict | tuple):
        return action if row is None else action[row]
    parts = {key: _chosen(part, is_batch, row) for key, part in children(action).items()}
    return parts if isinstance(action, dict) else tuple(parts.values())
