"""`--imitate search`: find routes, clone them, and correct the clone where it strays."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hotlap.compute.devices import Placement
from hotlap.config.plan import Plan
from hotlap.config.warm_start import SEARCH
from hotlap.core import machine, seeds, terminal
from hotlap.core.errors import RunError, UsageError
from hotlap.datasets.demonstrations import Demonstration, Demonstrations
from hotlap.envs.opening import stacking
from hotlap.envs.source import Source
from hotlap.monitor.selection import reaches
from hotlap.roles import cloning
from hotlap.roles.actor import Actor
from hotlap.runs import routes
from hotlap.runs.checkpoint import Checkpoint
from hotlap.runs.routes import Route
from hotlap.runs.settings import RunSettings
from hotlap.search.explorers import Explorers
from hotlap.search.search import Correction, Goal, Search
from hotlap.search.simulator import Diverged, Node, Simulator
from hotlap.search.starts import AlongRoutes, Starts, add_progress

_FIRST_EPISODE = 50_000
_FEWEST_TRIES, _FEWEST_EPISODES = 16, 4
_MOST_CLONINGS, _FEW = 4, 0.1


class Found(NamedTuple):
    """`metrics` are those of the last clone, on seeds that it was not trained on."""

    model: Any
    demonstrations: Demonstrations
    metrics: dict[str, float]
    routes: list[Route]


class _Teacher:
    def __init__(self, plan: Plan, explorers: Explorers, quiet: bool) -> None:
        self._plan, self._run, self._explorers, self._quiet = plan, plan.run, explorers, quiet
        self._at_once = max(plan.run.envs, _FEWEST_TRIES)
        self._seeds = teacher_seeds(plan.run.seed)
        self._ends, self._episodes = list[Node](), list[Demonstration]()
        self._progress = dict[Hashable, float]()
        self._goal, self._steps = _goal_of(plan.run), 0

    def teach(self, model: Any, place: Placement) -> Found:
        algo, run = self._plan.algo, self._run
        for _ in range(run.search_starts):
            self._find()
        count = max(run.search_starts, _FEWEST_EPISODES)
        for number in range(run.search_corrections + 1):
            demos = Demonstrations(self._episodes)
            model = self._cloned(model, demos, place)
            actor = Actor(algo, jax.device_put(model, place.device), np.random.default_rng(0))
            budget = run.search_steps // 10 if number < run.search_corrections else 0
            arrivals = self._correct(actor, count, budget)
            self._say(f"The clone reaches the goal in {arrivals} of {count} episodes.")
            if len(self._ends) == len(demos.starts):
                break
        metrics = {"episodes": count, "success": arrivals / count, "search_steps": self._steps}
        ends = [Route(end.seed, end.actions.tolist()) for end in self._ends]
        return Found(model, demos, metrics | {"teacher_return": demos.mean_return}, ends)

    def _find(self) -> None:
        run = self._run
        search = Search(self._explorers, next(self._seeds), self._goal, self._at_once)
        search.run(run.search_steps, self._quiet)
        self._steps += search.steps
        remedy = "Raise search_steps, or put more of what matters into info['cell']."
        if search.has_too_many_cells:
            remedy = "Most steps were new cells: say in info['cell'] which states count as one."
        if not search.best:
            raise RunError(f"The search found no reward. It took {search}. {remedy}")
        if self._goal and not search.has_reached_goal:
            terminal.say(f"The search did not reach its goal. It took {search}. {remedy}")
        end = self._keep(search)
        numbers = terminal.numbers({"return": end.episode.score, **end.episode.metrics})
        self._say(f"After {search.steps:,} steps, a route of {len(end.actions):,} has {numbers}.")

    def _keep(self, search: Search) -> Node:
        end = search.shortened()
        route, episode = self._explorers.here.replay(end.seed, end.actions)
        add_progress(self._progress, route)
        self._ends.append(end)
        self._episodes.append(episode)
        return end

    def _cloned(self, model: Any, demos: Demonstrations, place: Placement) -> Any:
        """Clone the routes. One wrong action can lose a route, so the errors are trained on again.

        While there are only a few wrong steps, they are repeated to make up half of the data.
        """
        algo, run, spec = self._plan.algo, self._run, self._explorers.here.spec
        data, hard, updates = demos, set[int](), run.imitate_updates
        for _ in range(_MOST_CLONINGS):
            sizes = {"updates": updates, "envs": run.envs, "seed": run.seed}
            model = cloning.cloned(algo, spec, model, data, placement=place, **sizes)
            chosen = cloning.greedy_actions(algo, jax.device_put(model, place.device), demos)
            wrong = np.flatnonzero((chosen != demos.action).any(1))
            if not 0 < len(wrong) < _FEW * len(demos):
                break
            hard.update(wrong.tolist())
            again = [demos.alone(step) for step in sorted(hard)] * (len(demos) // len(hard))
            every = [*self._episodes, *again]
            order = np.random.default_rng(0).permutation(len(every))
            data = Demonstrations([every[i] for i in order])
            updates = -(-run.imitate_updates // 2)
        return model

    def _correct(self, actor: Actor, count: int, budget: int) -> int:
        """Play `count` new episodes, and return how many reach the goal unaided.

        The search corrects the others, and adds them to the routes.
        """
        longest = 2 * max(len(episode.reward) + 1 for episode in self._episodes)
        about = self._goal_of_a_clone(), self._at_once, dict(self._progress), longest
        arrivals, strayed = 0, set[Any]()
        for seed in itertools.islice(self._seeds, count):
            actor.reset()
            search = Correction(
                self._explorers, seed, *about, functools.partial(actor.act, rates=None)
            )
            if search.has_reached_goal:
                arrivals += 1
            elif search.unaided not in strayed:
                strayed.add(search.unaided)
                search.run(budget)
                if search.has_reached_goal:
                    self._keep(search)
            self._steps += search.steps
        return arrivals

    def _goal_of_a_clone(self) -> Goal:
        """The search's goal if a route met it, or else the positive rewards of the first routes.

        Another start may offer less reward, so an episode that has ended needs only half as much.
        """
        ends = self._ends[: self._run.search_starts]
        if self._goal and any(map(self._goal, ends)):
            return self._goal
        least = min(end.gains for end in ends)
        return lambda node: node.gains >= (least if node.state else least / 2)

    def _say(self, text: str) -> None:
        if not self._quiet:
            terminal.say(text)


def teacher_seeds(seed: int) -> Iterator[int]:
    """For a teacher's episodes: training seeds, far beyond those of the training environments."""
    return (seeds.env_seeds(seed, "train", 1, n)[0] for n in itertools.count(_FIRST_EPISODE))


def taught(plan: Plan, model: Any, place: Placement, quiet: bool) -> Found:
    with _explorers(plan) as explorers:
        return _Teacher(plan, explorers, quiet).teach(model, place)


def stored_routes(plan: Plan, checkpoint: Checkpoint | None) -> list[Route]:
    has_searched = checkpoint and plan.teacher and plan.teacher.kind == SEARCH
    return routes.read(checkpoint.path.parent.parent) if checkpoint and has_searched else []


def starting_along(plan: Plan, found: Sequence[Route]) -> Source:
    """A source whose episodes start along the routes, which are replayed to get their states."""
    with _explorers(plan) as explorers:
        starts = Starts(explorers.here.spec, (_played(route, explorers.here) for route in found))
    return dataclasses.replace(plan.source, wrap=functools.partial(AlongRoutes, starts))


def _played(route: Route, simulator: Simulator) -> list[Node]:
    space = simulator.spec.actions
    if all(len(row) == space.size for row in route.actions):
        actions = np.array(route.actions).astype(space.inner_dtype)
        choices = actions[:, : len(space.choices)]
        if ((choices >= 0) & (choices < space.choices)).all():
            with contextlib.suppress(Diverged):
                if (nodes := simulator.replay(route.seed, actions)[0])[-1].is_rewarded:
                    return nodes
    raise UsageError(
        f"A route of this run no longer leads to a reward in {simulator.name}. {routes.WITHOUT}"
    )


@contextlib.contextmanager
def _explorers(plan: Plan) -> Iterator[Explorers]:
    asked = plan.asked["workers"]
    workers = min(machine.cores() if asked == "auto" else asked, max(plan.run.envs, _FEWEST_TRIES))
    source = stacking(plan.source, plan.options)
    with (
        seeds.global_generators(0),
        contextlib.closing(Explorers(source, plan.options, workers)) as explorers,
    ):
        if explorers.here.spec.rooms:
            raise UsageError("The search needs lists of one length: give --set max_entities=N.")
        yield explorers


def _goal_of(run: RunSettings) -> Goal | None:
    """The condition of `stop_at`, or else of `keep_first`, applied to a single episode."""
    if not (target := run.target or (run.keep_first and (run.keep_first, np.finfo(float).tiny))):
        return None

    def goal(node: Node) -> bool:
        episode = node.episode
        numbers = {"return": episode.score, "length": episode.length, **episode.metrics}
        return reaches(run, numbers, *target)

    return goal
