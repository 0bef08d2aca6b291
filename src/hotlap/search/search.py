"""Return to a promising cell, explore from it at random, and keep the best route to a reward."""

import contextlib
import time
from collections.abc import Callable, Hashable

import numpy as np

from hotlap.core import terminal
from hotlap.core.errors import UsageError
from hotlap.search.archive import Archive
from hotlap.search.explorers import Explorers
from hotlap.search.simulator import Choose, Diverged, Node

Goal = Callable[[Node], bool]

_SHORTEST_TRY, _LONGEST_TRY = 12, 100
"""Each try from a cell is a step longer than the last, since a large cell takes long to leave."""
_TRIES_TO_EXHAUST = 30
_SECONDS_BETWEEN_LINES = 15


class Search:
    """A search from the reset with one `seed`. `best` is the rewarded node of highest return.

    It stops at the `goal`. With no goal, it stops when the best finished episode has long gone
    unbeaten.
    """

    def __init__(self, explorers: Explorers, seed: int, goal: Goal | None, at_once: int) -> None:
        self._explorers, self._goal, self._at_once = explorers, goal, at_once
        self._archive, self._rng = Archive(), np.random.default_rng([seed, 0])
        self._first = self._deepest = self._front = explorers.here.start(seed)
        self._promise, self._shown_at = self._promise_of(self._first, 0), time.monotonic()
        self._archive.offer(self._first, self._promise)
        self.best: Node | None = None
        self.steps = self._improved_at = 0

    @property
    def has_reached_goal(self) -> bool:
        return self.best is not None and self._is_goal(self.best)

    def run(self, budget: int, quiet: bool = True) -> None:
        while self.steps < budget and not self.has_reached_goal and not self._has_converged(budget):
            self._round()
            if not quiet and time.monotonic() > self._shown_at + _SECONDS_BETWEEN_LINES:
                self._shown_at = time.monotonic()
                terminal.say(f"The search has taken {self}.")

    def shortened(self) -> Node:
        """The best route, with shortcuts from the archive into its cells, last cell first.

        A shortcut is kept if the remaining actions pass through the same cells, for no lower a
        return.
        """
        assert self.best
        best, route, left = self.best, self._route(self.best), 1
        while left < len(best.actions):
            old, left = route[-1 - left], left + 1
            short = self._archive.get(old.cell)
            if not short or len(short.actions) >= len(old.actions):
                continue
            steps = self._explorers.here.follow(short, best.actions[len(old.actions) :])
            for (node, _), before in zip(steps, route[len(old.actions) + 1 :], strict=False):
                if node.cell != before.cell:
                    break
                if before is route[-1] and node.is_rewarded and self._rank(node) > self._rank(best):
                    best, route = node, self._route(node)
                    break
        return best

    def __str__(self) -> str:
        node = self._front if self._front.episode.score > 0 else self._deepest
        numbers = terminal.numbers({"return": node.episode.score, **node.episode.metrics})
        return (
            f"{self.steps:,} steps, and found {self._archive.found:,} cells. The furthest is "
            f"{len(node.actions):,} steps from the start, with {numbers}"
        )

    @property
    def has_too_many_cells(self) -> bool:
        return self._archive.found > self.steps / 2

    def _route(self, end: Node) -> list[Node]:
        with contextlib.suppress(Diverged):
            nodes = self._explorers.here.replay(end.seed, end.actions)[0]
            if (nodes[-1].cell, nodes[-1].merit) == (end.cell, end.merit):
                return nodes
        raise UsageError(
            f"The search found a route in {self._explorers.here.name}, and from the start the "
            "same actions lead elsewhere. get_state() has to hold all that step() changes, "
            "and reset(seed=...) has to give the same episode for the same seed."
        )

    def _round(self) -> None:
        chosen = self._archive.choose(self._rng, self._at_once)
        tries = [
            (node, min(_SHORTEST_TRY + before, _LONGEST_TRY), int(self._rng.integers(2**63)))
            for node, _, before in chosen
        ]
        for (_, promise, _), nodes in zip(chosen, self._explorers.explore(tries), strict=True):
            self._take(nodes, promise)

    def _take(self, nodes: list[Node], promise: float) -> None:
        self.steps += max(len(nodes), 1)
        for node in nodes:
            if node.is_rewarded and (not self.best or self._rank(node) > self._rank(self.best)):
                self.best, self._improved_at = node, self.steps
            if not node.state:
                continue
            promise, cells = self._promise_of(node, promise), self._archive.found
            self._archive.offer(node, promise)
            if promise > self._promise:
                self._front, self._promise = node, promise
            if self._archive.found > cells and len(node.actions) > len(self._deepest.actions):
                self._deepest = node

    def _promise_of(self, node: Node, before: float) -> float:
        return node.episode.score

    def _is_goal(self, node: Node) -> bool:
        return bool(self._goal and self._goal(node))

    def _rank(self, node: Node) -> tuple[float, ...]:
        return self._is_goal(node), *node.merit

    def _has_converged(self, budget: int) -> bool:
        if not self.best:
            return False
        is_unbeaten = self.steps > 2 * self._improved_at + budget // 10
        is_exhausted = self._archive.fewest_tries >= _TRIES_TO_EXHAUST
        return is_exhausted or (is_unbeaten and not self.best.state and not self._goal)


class Correction(Search):
    """Plays the cloned policy. Where it leaves the routes, random tries find a way back to one.

    `progress` says how far along a route each cell is. `unaided` are the cells that the cloned
    policy passes through without that help.
    """

    def __init__(
        self,
        explorers: Explorers,
        seed: int,
        goal: Goal,
        at_once: int,
        progress: dict[Hashable, float],
        longest: int,
        clone: Choose,
    ) -> None:
        self._clone, self._progress, self._longest = clone, progress, longest
        super().__init__(explorers, seed, goal, at_once)
        self.unaided = self._play_clone()

    def _round(self) -> None:
        before = self._promise
        super()._round()
        if self._promise > before and not self.has_reached_goal:
            self._play_clone()

    def _play_clone(self) -> tuple[Hashable, ...]:
        steps = self._explorers.here.play(self._front, self._clone, self._longest)
        self._take(nodes := [node for node, _ in steps], self._promise)
        return tuple(node.cell for node in nodes)

    def _promise_of(self, node: Node, before: float) -> float:
        return max(before, self._progress.get(node.cell, 0))
