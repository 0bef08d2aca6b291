"""One copy of an environment, which plays on from any saved state."""

import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotlap.core.errors import FAILURES, UsageError
from hotlap.datasets.demonstrations import Demonstration
from hotlap.envs.base import Options, Step, join
from hotlap.envs.episodes import Episode
from hotlap.envs.kinds import can_save
from hotlap.envs.local import LocalEnvs
from hotlap.envs.source import Source
from hotlap.search import states
from hotlap.spaces.spec import Spec

Choose = Callable[[Any, Any], np.ndarray | None]
"""From a batch of one observation, and its mask, to a batch of one action, or None to stop."""

_BYTES_OF_A_ROUTE = 2**25


class Diverged(Exception):
    """On replaying a route, the episode ended early or an action was masked."""


class Node(NamedTuple):
    """The state that `actions` reach from the reset with `seed`. `state` is empty at an end.

    `is_rewarded` says that the last reward was positive, or that the step ended a task with a cost
    at each step. `gains` is the sum of the positive rewards.
    """

    seed: int
    actions: np.ndarray
    cell: Hashable
    state: bytes
    episode: Episode
    reward: float = 0.0
    is_rewarded: bool = False
    gains: float = 0.0

    @property
    def merit(self) -> tuple[float, int]:
        return self.episode.score, -len(self.actions)


def cell_of(spec: Spec, observation: Any, info: Mapping[str, Any]) -> Hashable:
    """`info["cell"]`, or else the observation. The archive keeps one state for each cell."""
    if (cell := info.get("cell")) is None:
        return b"".join(array.tobytes() for array in spec.observations.stack([observation]))
    return _hashable(cell)


def _hashable(cell: Any) -> Any:
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    if isinstance(cell, list | tuple):
        return tuple(map(_hashable, cell))
    if isinstance(cell, set | Mapping):
        return frozenset(map(_hashable, cell.items() if isinstance(cell, Mapping) else cell))
    hashing: Any = type(cell).__hash__
    if hashing in (None, object.__hash__) and cell is not None:
        raise UsageError(
            f"info['cell'] has a {type(cell).__name__}, which cannot be looked up by its value. "
            "Make the cell a tuple of numbers or strings."
        )
    return cell


class Simulator(LocalEnvs):
    """Each method's result depends only on its arguments, so it is the same in any process."""

    def __init__(self, source: Source, options: Options) -> None:
        is_plain = source.backend == "gymnasium" and not source.is_instance
        first: Any = source.build() if is_plain else None
        if not can_save(first):
            getattr(first, "close", lambda: None)()
            raise UsageError(
                f"--imitate search cannot save the state of {source.label}. It needs a single "
                "Gymnasium environment with the methods get_state() and set_state(state)."
            )
        super().__init__(source, 1, dataclasses.replace(options, autoreset=False), first)
        self.start(0)

    def start(self, seed: int) -> Node:
        _seed_globals(seed)
        self.reset([seed])
        self._seed = seed
        return self._here(Node(seed, self.spec.actions.zeros(0), None, b"", self._so_far(0)))

    def play(self, node: Node, choose: Choose, steps: int) -> Iterator[tuple[Node, Step]]:
        """Play from `node` until the episode ends, or for at most `steps`."""
        if node.seed != self._seed:  # A state need not hold what the reset drew, such as a level.
            self.start(node.seed)
        with self._blaming(node):
            self._episodes[0] = states.load(self._envs[0], node.state)
        self._play(np.ones(1, bool))
        self._look_afresh()
        for _ in range(steps):
            if (action := choose(self.observation, self.mask)) is None:
                return
            _seed_globals(node.seed + len(node.actions) + 1)
            step = self.step(self.spec.actions.decode(action))
            if not step.valid[0]:  # It blew up.
                return
            reward, actions = float(step.reward[0]), np.concatenate([node.actions, action])
            is_rewarded = reward > 0 or bool(step.terminated[0] and reward >= node.reward < 0)
            node = node._replace(actions=actions, reward=reward, is_rewarded=is_rewarded)
            node = node._replace(gains=node.gains + max(reward, 0))
            yield (node := self._here(node, has_ended=bool(step.episodes))), step
            if step.episodes:
                return

    def follow(self, node: Node, actions: np.ndarray) -> Iterator[tuple[Node, Step]]:
        """Play these actions from `node`, and stop before any that is masked."""
        rows = itertools.takewhile(lambda row: self.allows(row[0]), actions[:, None])
        return self.play(node, lambda *_: next(rows, None), len(actions))

    def allows(self, action: np.ndarray) -> bool:
        actions = self.spec.actions
        if (legal := actions.legal(self.observation, self.mask)) is None:
            return True
        starts = np.cumsum([0, *actions.choices[:-1]])
        return bool(legal[0, action[: len(starts)].astype(int) + starts].all())

    def explore(self, tries: Sequence[tuple[Node, int, int]]) -> list[list[Node]]:
        """Each try is a node, a number of steps, and a seed."""
        return [self._explore(node, n, np.random.default_rng(seed)) for node, n, seed in tries]

    def _explore(self, node: Node, steps: int, rng: np.random.Generator) -> list[Node]:
        """One random try. An action is held for a while, and may be one from the route so far."""
        hold_chance, reuse_chance, last = rng.uniform(0.3, 0.8), rng.random(), node.actions[-1:]

        def choose(observation: Any, mask: Any) -> np.ndarray:
            nonlocal last
            if rng.random() > hold_chance:
                place = int(rng.random() * len(node.actions))
                last = node.actions[place : place + (rng.random() < reuse_chance)]
            if not (len(last) and self.allows(last[0])):
                last = self.spec.random(rng, observation, mask)
            return last

        return [found for found, _ in self.play(node, choose, steps)]

    def replay(self, seed: int, actions: np.ndarray) -> tuple[list[Node], Demonstration]:
        """Play a route from its reset. Returns its nodes, some without states, and its episode."""
        nodes, steps = [self.start(seed)], []
        stride = 1 + len(actions) * len(nodes[0].state) // _BYTES_OF_A_ROUTE
        for node, last in self.follow(nodes[0], actions):
            state = b"" if len(nodes) % stride else node.state
            nodes.append(node._replace(actions=actions[: len(nodes)], state=state))
            steps.append(last)
        if len(steps) < len(actions):
            raise Diverged
        return nodes, Demonstration(
            join([*(step.observation for step in steps), last.next_observation]),
            join([*(step.mask for step in steps), last.next_mask]),
            nodes[-1].actions,
            join([step.reward for step in steps]),
            bool(last.terminated[0]),
        )

    def _here(self, node: Node, has_ended: bool = False) -> Node:
        episode = self._episodes[0]
        with self._blaming(node):
            state = b"" if has_ended else states.save(self._envs[0], episode)
        cell = cell_of(self.spec, episode.observation, episode.info)
        return node._replace(cell=cell, state=state, episode=self._so_far(0))

    @contextlib.contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            self._blame(error, 0, len(node.actions))


def _seed_globals(seed: int) -> None:
    """Many environments draw from the global generators, whose states are too large to save."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
