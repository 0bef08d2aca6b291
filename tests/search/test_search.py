"""`--imitate search`: the search itself, the starts along its routes, and whole runs."""

import contextlib
import functools
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import hotlap
from hotlap import RunError, UsageError
from hotlap.datasets.demonstrations import Demonstrations
from hotlap.envs.base import Options
from hotlap.envs.episodes import Episode
from hotlap.envs.resolving import resolve
from hotlap.roles.datasets import DatasetRollouts
from hotlap.search import archive, explorers
from hotlap.search.search import Correction, Search
from hotlap.search.simulator import Node
from hotlap.search.starts import AlongRoutes, Starts, add_progress

from helpers import rows, same_weights, train, train_from_replay, weights
from toy_envs import Levels, Lock

OPEN = [[Lock.key(place)] for place in range(20)]
SEARCH = {"imitate": "search", "search_steps": 20_000, "imitate_updates": 150}


@contextlib.contextmanager
def exploring(env=Lock, workers=1, **arguments):
    source = resolve(env).with_args(arguments)
    with contextlib.closing(explorers.Explorers(source, Options(), workers)) as made:
        yield made


def is_paid(node):
    return node.episode.score > 0


def searched(made, budget=20_000):
    search = Search(made, 1, is_paid, 16)
    search.run(budget)
    return search


def test_the_route_that_is_found_has_detours_and_the_shortened_one_has_none():
    with exploring(masked=True) as made:
        search = searched(made)
        assert len(search.best.actions) > 20
        assert search.shortened().actions.tolist() == OPEN


class Saving(gym.Wrapper):
    def get_state(self):
        return self.unwrapped.get_state()

    def set_state(self, state):
        self.unwrapped.set_state(state)


def stacked(**arguments):
    env = gym.wrappers.TransformObservation(Lock(**arguments), lambda place: place, None)
    env = Saving(gym.wrappers.TimeLimit(gym.wrappers.FlattenObservation(env), 9))
    return gym.wrappers.FrameStackObservation(env, 3)


@pytest.mark.parametrize("chance", ["np_random", "own", "global"])
def test_a_state_holds_the_wrappers_and_the_randomness(chance):
    with exploring(stacked, slip=0.5, chance=chance, deadly=False) as made:
        here, actions = made.here, np.array(OPEN[:9])
        nodes, whole = here.replay(3, actions)
        assert [bool(node.state) for node in nodes[-2:]] == [True, False], "the time limit"
        assert here.replay(4, actions)[0][-1].cell != nodes[-1].cell
        again = [step for _, step in here.follow(nodes[4], actions[4:])]
    seen = np.concatenate([step.next_observation[0] for step in again])
    assert again[-1].truncated[0]
    np.testing.assert_array_equal(seen, whole.observation[0][5:])


def test_workers_find_what_one_process_does(monkeypatch):
    monkeypatch.setattr(explorers, "_SECONDS_ALONE", 0)
    found = []
    for workers in 1, 3:
        with exploring(Levels, workers, slip=0.2) as made:
            search = searched(made)
            found.append((search.steps, search.best.actions.tolist(), bool(made._pool)))
    assert found[0] == (*found[1][:2], False)
    assert found[1][2]


def node(cell, length, score=0.0, state=b"x"):
    return Node(0, np.zeros((length, 1)), cell, state, Episode(0, score, length, {}))


def test_a_cell_keeps_its_shortest_way_and_of_those_the_best_paid():
    kept = archive.Archive()
    for length, score in (5, 0), (6, 9), (4, -1), (4, 1), (4, 0):
        kept.offer(node("a", length, score), 0)
    assert (len(kept), kept.get("a").merit) == (1, (1, -4))


@pytest.mark.parametrize(("limit", "size"), [("MOST_CELLS", 30), ("MOST_BYTES", 30 * 108)])
def test_a_full_archive_forgets_the_cells_that_are_furthest_behind(limit, size, monkeypatch):
    monkeypatch.setattr(archive, limit, size)
    kept = archive.Archive()
    for cell in range(200):
        kept.offer(node(cell, 1, state=bytes(100)), promise=-abs(cell - 50))
        assert len(kept) <= 30
    assert all(kept.get(cell).cell == cell for cell in range(40, 61))
    assert (kept.found, kept.get(0)) == (200, None)


def test_a_clone_that_strays_is_led_back_and_plays_on():
    def clone(observation, mask):
        place = int(observation[0].item())
        return np.array([[Lock.key(place) if place != 7 else (Lock.key(7) + 1) % 4]])

    with exploring() as made:
        add_progress(progress := {}, made.here.replay(0, np.array(OPEN))[0])
        about = {"clone": clone, "progress": progress, "longest": 40}
        search = Correction(made, 0, is_paid, 16, **about)
        assert not search.has_reached_goal
        search.run(20_000)
        assert search.shortened().actions.tolist() == OPEN
        assert search.steps < searched(made).steps / 3


def test_one_route_fills_a_batch_with_all_its_steps_and_a_step_can_be_cloned_alone():
    with exploring(masked=True) as made:
        shown = Demonstrations([made.here.replay(0, np.array(OPEN))[1]])
    batch = DatasetRollouts(shown, length=5, envs=4, carry_size=0).example()
    assert sorted(batch.observation[0].ravel()) == [*range(20)]
    again = Demonstrations([shown.alone(7), shown.alone(19)]).steps(np.arange(2))
    assert again.truncated.tolist() == [True, False]
    first = shown.steps(np.array([7, 19]))._replace(truncated=again.truncated)
    assert data_equivalence(tuple(again), tuple(first), exact=True)


def along_the_route(**arguments):
    with exploring() as made:
        starts = Starts(made.here.spec, [made.here.replay(0, np.array(OPEN))[0]])
    return AlongRoutes(starts, Lock(**arguments))


def starts_of(env, count, choose=Lock.key):
    found = []
    for episode in range(count):
        found.append(place := env.reset(seed=None if episode else 0)[0])
        ended = False
        while not ended:
            place, _, ended, *_ = env.step(choose(place))
    return found


def test_starts_move_back_only_as_episodes_get_to_the_end():
    assert [place // 2 for place in starts_of(along_the_route(), 11)] == [*range(8, -1, -1), 0, 0]
    stuck = starts_of(along_the_route(), 60, lambda place: Lock.key(place) + 2 * (place == 11))
    assert min(stuck) < 10 < max(stuck[10:]) + 1 <= 12, "most begin shortly before the failure"
    assert len(set(stuck[10:])) > 6


def test_a_start_is_in_its_routes_own_level():
    with exploring(Levels) as made:
        starts = Starts(made.here.spec, [made.here.replay(1, searched(made).best.actions)[0]])
        level = made.here._envs[0].level
    env, levels = AlongRoutes(starts, Levels()), {True: set(), False: set()}
    for episode in range(30):
        is_later = env.reset(seed=None if episode else 0)[0] > 0
        levels[is_later].add(env.unwrapped.level)
        env.progress = [episode % 2, -1]
        env.step(0)
    assert levels == {True: {level}, False: {0, 1, 2, 3}}


def test_episodes_from_one_state_have_their_own_luck():
    env, lengths = along_the_route(slip=0.5), set()
    for seed in range(12):
        env.reset(seed=seed)
        env.progress = [0.5, 15]
        lengths.add((env.reset()[0], env.np_random.random()))
    assert len(lengths) == 12 > len({place for place, _ in lengths})


def test_a_run_solves_what_chance_never_does_and_is_scored_from_the_true_start(tmp_path):
    plain = train(Lock, tmp_path / "plain", steps=2000)
    run = train(Lock, tmp_path / "run", steps=2000, **SEARCH)
    assert (plain.eval_mean, run.eval_mean) == (0, 1)
    first, *later = rows(run)
    assert (first["imitation/success"], first["eval/length"]) == (1, 20)
    assert min(row.get("episode/length", 99) for row in later) < 8
    assert hotlap.evaluate(run, episodes=2).lengths == [20, 20]
    assert json.loads((run.out / "routes.json").read_text())[0]["actions"] == OPEN


@pytest.mark.parametrize(
    "begin", [train, functools.partial(train_from_replay, algo="dqn")], ids=["ppo", "dqn"]
)
def test_a_run_resumes_exactly_without_searching_again(begin, tmp_path, monkeypatch):
    options = SEARCH | {"env_args": {"slip": 0.2}, "search_corrections": 0, "learning_rate": 1e-3}
    options |= {"imitate_updates": 5, "search_steps": 5000}
    options |= {"imitation": 0, "envs": 2} | ({} if begin is train else {"epsilon": 0.2})
    whole = begin(Lock, tmp_path / "whole", steps=192, **options)
    begin(Lock, tmp_path / "parts", steps=96, **options)
    monkeypatch.delattr(Search, "run")
    parts = hotlap.resume(tmp_path / "parts", steps=192, quiet=True, set={"workers": 2})
    assert same_weights(weights(whole), weights(parts))
    for seed, actions in (2**40, OPEN), (0, [[0, 1]]), (0, [[-1]]), (0, OPEN[:3]), (0, OPEN * 9):
        (parts.out / "routes.json").write_text(json.dumps([{"seed": seed, "actions": actions}]))
        with pytest.raises(UsageError, match=r"route.*--imitate none"):
            hotlap.resume(parts, steps=256, set={"workers": 0})
    assert hotlap.resume(parts, steps=256, imitate="none", quiet=True).steps == 256


class WithAnObjectForACell(Lock):
    def info(self):
        return {"cell": {"place": [self.place, bytearray()]}}


class PaysLessEachTime(Lock):
    def step(self, action):
        place, reward, *rest = super().step(action)
        return place, reward * (1 - self.np_random_seed % 50_000 / 100), *rest


def test_a_clone_has_arrived_where_another_start_pays_a_little_less(out):
    run = train(PaysLessEachTime, out, steps=0, **SEARCH)
    assert rows(run)[0]["imitation/success"] == 1


@pytest.mark.parametrize(
    ("env", "options", "error", "says"),
    [
        ("CartPole-v1", {}, UsageError, r"get_state\(\) and set_state"),
        (
            Lock,
            {"search_steps": 100},
            RunError,
            r"no reward.* \d+ cells.* \d+ steps from the start",
        ),
        (Lock, {"env_args": {"forgets": True}}, UsageError, "has to hold all that step"),
        (WithAnObjectForACell, {}, UsageError, r"info\['cell'\] has a bytearray"),
        (Lock, {"imitate": None, "search_steps": 9}, UsageError, "without --imitate"),
    ],
)
def test_a_search_that_cannot_work_says_why_and_leaves_no_run(env, options, error, says, out):
    with pytest.raises(error, match=says):
        train(env, out, **{"imitate": "search"} | options)
    assert not out.exists()
