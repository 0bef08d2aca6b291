"""Sampling in proportion to priorities (Schaul et al., 2016), in logarithmic time."""

import numpy as np


class SumTree:
    """A binary heap of sums: node `i` has the children `2i` and `2i + 1`, and leaves come last.

    A sum is always worked out anew from its children, never adjusted, so it cannot drift.
    """

    def __init__(self, capacity: int) -> None:
        self._depth = max(capacity - 1, 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf, np.float32)
        self._left, self._right = self._nodes[0::2], self._nodes[1::2]
        self.priorities = self._nodes[self._first_leaf :][:capacity]

    @staticmethod
    def bytes_for(capacity: int) -> int:
        return 8 << max(capacity - 1, 1).bit_length()

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Where a slot is named twice, the last value stays."""
        self.priorities[slots] = priorities
        nodes, level = slots + self._first_leaf, self._first_leaf
        while level > 1:
            level >>= 1
            if level > 4 * len(slots):
                nodes >>= 1
                self._nodes[nodes] = self._left[nodes] + self._right[nodes]
            else:
                # Near the root, adding up a whole level takes less time than picking from it.
                whole = slice(level, 2 * level)
                np.add(self._left[whole], self._right[whole], out=self._nodes[whole])

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The slots at which the cumulative priority reaches these fractions of the total."""
        # The top of the tree is searched in one go.
        depth = min(self._depth, 12)
        top = self._nodes[1 << depth : 2 << depth]
        ends = np.cumsum(top, dtype=np.float64)
        mass = shares * np.nextafter(ends[-1], 0)
        nodes = np.searchsorted(ends, mass, side="right")
        mass -= ends[nodes] - top[nodes]
        nodes += 1 << depth
        for _ in range(self._depth - depth):
            left = self._left[nodes]
            # Rounding must never lead into an empty branch.
            right = (mass >= left) & (self._right[nodes] > 0) | (left == 0)
            mass -= left * right
            nodes = 2 * nodes + right
        return nodes - self._first_leaf
