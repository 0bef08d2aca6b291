"""The archive: the shortest known route into each cell, and which cell to explore from next."""

from collections.abc import Hashable

import numpy as np

from hotlap.search.simulator import Node

MOST_CELLS, MOST_BYTES = 20_000, 2**30


class Archive:
    """When it is full, it drops the tenth of its cells that it is least likely to choose.

    Cells of higher `promise` are chosen more often. Only the order of the promises matters.
    """

    def __init__(self) -> None:
        self._nodes, self._slots = list[Node](), dict[Hashable, int]()
        self._tries, self._promises = np.zeros((2, MOST_CELLS + 1))
        self._bytes = self.found = 0
        """`found` counts all the cells ever added, including those that were dropped."""

    def __len__(self) -> int:
        return len(self._nodes)

    def get(self, cell: Hashable) -> Node | None:
        return self._nodes[self._slots[cell]] if cell in self._slots else None

    def offer(self, node: Node, promise: float) -> None:
        """Keep a node if its cell is new, if it is sooner there, or as soon with a higher return.

        Return cannot come first: within a cell, it is often highest just before a fatal fall.
        """
        if (old := self.get(node.cell)) is None:
            self._slots[node.cell], self._tries[len(self)] = len(self), 0
            self._nodes.append(node)
            self.found += 1
        elif node.merit[::-1] <= old.merit[::-1]:
            return
        slot = self._slots[node.cell]
        self._nodes[slot], self._promises[slot] = node, promise
        self._bytes += _size(node) - (_size(old) if old else 0)
        if len(self) > MOST_CELLS or self._bytes > MOST_BYTES:
            self._keep(np.sort(np.argsort(self._weights(), stable=True)[len(self) // 10 + 1 :]))

    def choose(self, rng: np.random.Generator, count: int) -> list[tuple[Node, float, int]]:
        """Sample nodes, each with its promise and how often it has been chosen before."""
        weights, chosen = self._weights(), []
        for slot in rng.choice(len(self), count, p=weights / weights.sum()):
            chosen.append((self._nodes[slot], self._promises[slot], int(self._tries[slot])))
            self._tries[slot] += 1
        return chosen

    @property
    def fewest_tries(self) -> int:
        return int(self._tries[: len(self)].min())

    def _weights(self) -> np.ndarray:
        behind = -self._promises[: len(self)]
        rank = np.searchsorted(np.sort(behind), behind)
        return 1 / ((1 + self._tries[: len(self)]) ** 2 * (1 + rank))

    def _keep(self, slots: np.ndarray) -> None:
        self._nodes = [self._nodes[slot] for slot in slots]
        for column in self._tries, self._promises:
            column[: len(slots)] = column[slots]
        self._slots = {node.cell: slot for slot, node in enumerate(self._nodes)}
        self._bytes = sum(map(_size, self._nodes))


def _size(node: Node) -> int:
    return len(node.state) + node.actions.nbytes
