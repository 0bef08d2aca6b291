"""Go back to a promising cell, explore from it at random, and keep the best way to a reward."""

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
"""A try is a step longer for each earlier one, since a large cell takes long to leave."""
_TRIES_OF_A_SPENT_CELL = 30
_SECONDS_BETWEEN_LINES = 15


class Search:
    """From the reset with one `seed`. Its `best` ends in a reward, and has the highest return.

    It ends at the `goal`. With none, it ends when an episode's end has long gone unbeaten.
    """

    def __init__(self, explorers: Explorers, seed: int, goal: Goal | None, at_once: int) -> None:
        self._explorers, self._goal, self._at_once = explorers, goal, at_once
        self._archive, self._rng = Archive(), np.random.default_rng([seed, 0])
        self._first = self._deepest = self._leader = explorers.here.start(seed)
        self._lead, self._shown_at = self._lead_of(self._first, 0), time.monotonic()
        self._archive.offer(self._first, self._lead)
        self.best: Node | None = None
        self.steps = self._improved_at = 0

    @property
    def has_reached_goal(self) -> bool:
        return self.best is not None and self._is_goal(self.best)

    def run(self, budget: int, quiet: bool = True) -> None:
        while self.steps < budget and not self.has_reached_goal and not self._is_settled(budget):
            self._round()
            if not quiet and time.monotonic() > self._shown_at + _SECONDS_BETWEEN_LINES:
                self._shown_at = time.monotonic()
                terminal.say(f"The search has taken {self}.")

    def shortened(self) -> Node:
        """From the end backwards, each cell of the best is entered by the archive's way instead.

        That is kept if the same actions then pass through the same cells, for no lower a return.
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
        node = self._leader if self._leader.episode.score > 0 else self._deepest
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
        for (_, lead, _), nodes in zip(chosen, self._explorers.explore(tries), strict=True):
            self._take(nodes, lead)

    def _take(self, nodes: list[Node], lead: float) -> None:
        self.steps += max(len(nodes), 1)
        for node in nodes:
            if node.is_rewarded and (not self.best or self._rank(node) > self._rank(self.best)):
                self.best, self._improved_at = node, self.steps
            if not node.state:
                continue
            lead, cells = self._lead_of(node, lead), self._archive.found
            self._archive.offer(node, lead)
            if lead > self._lead:
                self._leader, self._lead = node, lead
            if self._archive.found > cells and len(node.actions) > len(self._deepest.actions):
                self._deepest = node

    def _lead_of(self, node: Node, before: float) -> float:
        return node.episode.score

    def _is_goal(self, node: Node) -> bool:
        return bool(self._goal and self._goal(node))

    def _rank(self, node: Node) -> tuple[float, ...]:
        return self._is_goal(node), *node.merit

    def _is_settled(self, budget: int) -> bool:
        if not self.best:
            return False
        is_unbeaten = self.steps > 2 * self._improved_at + budget // 10
        is_spent = self._archive.fewest_tries >= _TRIES_OF_A_SPENT_CELL
        return is_spent or (is_unbeaten and not self.best.state and not self._goal)


class Correction(Search):
    """A clone plays. Where it strays, random tries find a way back to a route, and it plays on.

    `progress` says how far along a route each of its cells is. `unaided` are the cells that the
    clone passes by itself.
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
        self.unaided = self._let_the_clone_play()

    def _round(self) -> None:
        before = self._lead
        super()._round()
        if self._lead > before and not self.has_reached_goal:
            self._let_the_clone_play()

    def _let_the_clone_play(self) -> tuple[Hashable, ...]:
        steps = self._explorers.here.play(self._leader, self._clone, self._longest)
        self._take(nodes := [node for node, _ in steps], self._lead)
        return tuple(node.cell for node in nodes)

    def _lead_of(self, node: Node, before: float) -> float:
        return max(before, self._progress.get(node.cell, 0))
