import json
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from minari.data_collector import EpisodeBuffer

import hotlap
from hotlap import RunError, UsageError, cli
from hotlap.algos import iql

from helpers import SIX, config_of, learning_rows, rows, same_weights, stop_at_step, weights
from players import Duel
from toy_envs import AnySpaces

SMALL = {"hidden": [32, 32], "batch_size": 32, "learning_rate": 3e-3, "tau": 0.2, "gamma": 0.9}


class Corridor(gym.Env):
    """Step left or right, from 0 to a reward at 6. The third action would jump there, if legal."""

    observation_space, action_space = Box(0, 6, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = options or 0, 0
        return self._look()

    def step(self, action):
        self.place, self.steps = max([self.place - 1, self.place + 1, 6][action], 0), self.steps + 1
        seen, info = self._look()
        return seen, float(self.place == 6), self.place == 6, self.steps == 6, info

    def _look(self):
        return np.float32([self.place]), {"action_mask": np.array([1, 1, self.place == 5], bool)}


class Dial(gym.Env):
    """One step, which pays most for 10 plus five times the observation."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(0, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.seen, -abs(action[0] - 10 - 5 * self.seen[0]), True, False, {}


class NoSimulator(gym.Env):
    observation_space, action_space = Corridor.observation_space, Corridor.action_space

    def reset(self, *, seed=None, options=None):
        raise AssertionError("there is no simulator")


def walks(count=120):
    """Of three steps, mostly to the left: none goes from the start to the reward."""
    env, rng, steps = Corridor(), np.random.default_rng(0), []
    for number in range(count):
        seen, info = env.reset(options=number % 6)
        for time in range(3):
            mask, action = info["action_mask"], int(rng.random() < 0.4)
            action = 2 if mask[2] and action else action
            after, reward, end, _, info = env.step(action)
            steps.append((seen, action, reward, after, end, time == 2, mask))
            seen = after
            if end:
                break
    names = "observations actions rewards next_observations terminations truncations action_masks"
    return dict(zip(names.split(), map(np.array, zip(*steps, strict=True)), strict=True))


WALKS = walks()


def learn(out, env=None, arrays=WALKS, **options):
    np.savez("log.npz", **arrays)
    usual = {"dataset": "log.npz", "steps": 40, "quiet": True, "out": out}
    return hotlap.train(env, **usual | SMALL | options)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """Tests only read it."""
    folder = tmp_path_factory.mktemp("offline")
    np.savez(log := folder / "log.npz", **WALKS)
    return hotlap.train(dataset=log, steps=1000, quiet=True, out=folder / "run", **SMALL)


def test_the_formulas_by_hand():
    errors = np.float32([2, -2, 0, 4])
    assert iql.expectile_loss(errors, 0.9).tolist() == pytest.approx([3.6, 0.4, 0, 14.4])
    for scale in 1, 1e-6:
        found = iql.advantage_weights(scale * errors, 3).tolist()
        assert found == pytest.approx([np.exp(3), np.exp(-3), 1, 100], rel=1e-4)


def test_it_joins_pieces_of_episodes_into_a_route_that_cloning_misses(learned, out):
    assert hotlap.evaluate(learned, Corridor, episodes=1).mean == 1
    assert learn(out, Corridor, steps=1000, beta=0, eval_episodes=1).eval_mean == 0
    assert (learned.steps, learned.updates, learned.eval_mean) == (1000, 1000, None)
    policy = hotlap.load(learned)
    assert policy.act([5], [1, 1, 1]) == 2
    assert policy.probabilities([5], [1, 1, 0])[2] == 0
    assert 0 < policy.value([0]) < policy.value([3]) < policy.value([5]) < 1.05


def test_the_units_of_rewards_change_only_the_values(learned, out):
    large = learn(out, arrays=WALKS | {"rewards": 2**20 * WALKS["rewards"]}, steps=1000)
    assert large.held_out["agreement"] == learned.held_out["agreement"]
    for name in "td_error", "start_value", "logged_return":
        assert large.held_out[name] == pytest.approx(2**20 * learned.held_out[name], rel=0.05)


def test_a_policy_keeps_the_logs_limits_in_an_environment_and_goes_on_online(tmp_path):
    rng = np.random.default_rng(0)
    seen, actions = rng.uniform(-1, 1, (600, 1)), rng.uniform(3, 19, 600)
    rewards = -abs(actions - 10 - 5 * seen[:, 0])
    log = {"obs": seen, "actions": actions, "rewards": rewards, "terminals": np.ones(600)}
    run = learn(tmp_path / "offline", arrays=log, steps=600)
    scores = hotlap.evaluate(run, Dial, episodes=20, baseline=lambda _: [0.0])
    assert scores.mean > -1 > rewards.mean() > scores.baseline.mean
    options = SMALL | {"learning_starts": 200, "steps": 400, "log_every": 200, "eval_every": 0}
    online = hotlap.train(Dial, init_from=run, quiet=True, out=tmp_path / "online", **options)
    assert (config_of(online)["algo"], online.updates) == ("iql", 200)
    assert rows(online)[0]["episode/return"] > -3  # At random it would be -4.5.
    assert online.eval_mean > -1
    assert weights(online)["normaliser.moments.0.samples"] == 100 * 32

    with pytest.raises(UsageError, match="Only IQL goes on from IQL"):
        hotlap.train(Dial, "sac", init_from=run)

    class Narrow(Dial):
        action_space = Box(5, 15, (1,))

    with pytest.raises(UsageError, match="inferred from a dataset: train with the environment"):
        hotlap.evaluate(run, Narrow)


@pytest.mark.parametrize(("end", "value"), [("terminations", 1), ("truncations", 2)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(end, value, out):
    log = dict.fromkeys(["observations", "next_observations"], np.ones((20, 1)))
    log |= {"actions": np.arange(20) % 2, "rewards": np.ones(20), end: np.ones(20)}
    found = learn(out, arrays=log | {"action_masks": np.ones((20, 3))}, steps=400, gamma=0.5)
    assert found.held_out["start_value"] == pytest.approx(value, abs=0.05)
    assert found.held_out["logged_return"] == pytest.approx(value, abs=0.05)
    assert found.held_out["td_error"] < 0.05


def test_a_resume_is_exact_and_needs_the_same_data_wherever_it_is(tmp_path):
    whole = learn(tmp_path / "whole", steps=100)
    part = learn(tmp_path / "part", steps=100, callback=stop_at_step(40))
    assert part.steps == 40
    assert not (part.out / "replay").exists()
    np.savez(
        "log.npz", **WALKS | {"rewards": WALKS["rewards"] + (np.arange(len(WALKS["rewards"])) == 7)}
    )
    with pytest.raises(UsageError, match="not the one that this run has learned from"):
        hotlap.resume(part)
    Path("log.npz").unlink()
    with pytest.raises(UsageError, match="If it has moved, name it again with --dataset"):
        hotlap.resume(part)
    with pytest.raises(UsageError, match="Only a new run can add or drop a dataset"):
        hotlap.resume(part, dataset="none")
    np.savez_compressed("moved.npz", **WALKS)
    hotlap.resume(part, dataset="moved.npz", quiet=True)
    assert same_weights(weights(whole), weights(part))
    assert learning_rows(whole) == learning_rows(part)
    assert hotlap.resume(part, steps=107, env=Corridor, quiet=True).steps == 107
    assert "eval/return" in rows(part)[-1]


def test_its_config_is_the_same_recipe_and_each_seed_its_own_run(tmp_path):
    seeds = learn(tmp_path / "seeds", seeds=2, jobs=1)
    first, second = seeds.runs
    again = hotlap.train(config=second.out / "config.toml", quiet=True)
    assert same_weights(weights(second), weights(again))
    assert not same_weights(weights(first), weights(second))
    assert hotlap.resume(seeds, steps=60, jobs=1, quiet=True).steps == 120
    (result,) = hotlap.plot(seeds)
    assert (result.metric, result.seeds) == ("held_out/td_error", 2)


def test_a_config_cannot_name_a_minari_dataset_in_its_own_archive(learned, out):
    shutil.copytree(learned, out)
    config = out / "config.toml"
    config.write_text(config.read_text().replace(config_of(out)["dataset"], f"minari:{out}"))
    for call in lambda: hotlap.resume(out), lambda: hotlap.train(config=config):
        with pytest.raises(UsageError, match=r"cannot have code run.*again with --dataset"):
            call()


def test_an_export_acts_as_the_policy_does(learned, tmp_path):
    source = hotlap.export(learned, tmp_path / "policy.py").read_text()
    exec(source, module := {})
    mask = np.ones(3, bool)
    for place in np.arange(6, dtype=np.float32)[:, None]:
        assert module["act"](place, mask) == hotlap.load(learned).act(place, mask)


def test_the_command_takes_minaris_spaces_and_says_that_nothing_is_measured(
    tmp_path, monkeypatch, capfd, out
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    seen = {"place": np.float32([[4], [5], [6]]), "task": ["go"] * 3}
    steps = {"observations": seen, "actions": [1, 2], "rewards": [0.0, 1.0]}
    steps |= {"terminations": [False, True], "truncations": [False, False]}
    episodes = [EpisodeBuffer(**steps, infos={"action_mask": np.ones((3, 3), bool)})] * 4
    spaces = {"observation_space": Dict(place=Corridor.observation_space, task=Text(2))}
    spaces["action_space"] = Corridor.action_space
    with pytest.warns(UserWarning, match="is set to None|not provided|is None"):
        minari.create_dataset_from_buffers("corridor/end-v0", episodes, **spaces)
    settings = [f"--set={name}={value}" for name, value in SMALL.items()]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(
            [
                "train",
                "--dataset=minari:corridor/end-v0",
                "--steps=200",
                "--json",
                f"--out={out}",
                *settings,
            ]
        )
    printed = capfd.readouterr()
    assert "That is not a measured return" in printed.err
    assert "inferred" not in printed.err
    assert json.loads(printed.out)["held_out"]["logged_return"] == pytest.approx(0.9)
    assert hotlap.load(out).act({"place": [5]}, [1, 1, 1]) == 2
    with pytest.raises(UsageError, match="best"):
        hotlap.load(out, "best")


@pytest.mark.parametrize("how", [{"dataset": "log.npz"}, {"imitate": "log.npz"}], ids=list)
def test_an_environment_that_is_not_evaluated_on_is_never_reset(how, out):
    np.savez("log.npz", **WALKS)
    own = SMALL | {"steps": 20} if "dataset" in how else {"steps": 0, "imitate_updates": 2}
    hotlap.train(NoSimulator, eval_episodes=0, quiet=True, out=out, **how, **own)
    assert hotlap.load(out).act([0], [0, 0, 1]) == 2
    assert hotlap.resume(out, env=Corridor, steps=40, quiet=True).steps >= 40


class OnlySpaces(gym.Env):
    observation_space, action_space = Corridor.observation_space, Corridor.action_space


class NoStep(Corridor):
    def step(self, action):
        raise NotImplementedError


class Unplugged(Corridor):
    def step(self, action):
        raise ConnectionError("no robot")


@pytest.mark.parametrize(("env", "how"), [(OnlySpaces, "dataset"), (NoStep, "imitate")])
def test_an_environment_that_cannot_step_gives_only_its_spaces(env, how, out, capsys):
    np.savez("log.npz", **WALKS)
    own = SMALL | {"steps": 20} if how == "dataset" else {"steps": 0, "imitate_updates": 2}
    run = hotlap.train(env, quiet=True, out=out, **{how: "log.npz"}, **own)
    assert "only its spaces are used" in capsys.readouterr().err
    assert (run.eval_mean, bool(run.held_out)) == (None, how == "dataset")
    assert hotlap.load(out).act([0], [0, 0, 1]) == 2


@pytest.mark.parametrize(
    ("env", "options", "says"),
    [
        (NoStep, {"imitate": "log.npz", "steps": 4096}, "does not implement.*--steps 0"),
        (OnlySpaces, {"dataset": "log.npz", "eval_episodes": 3}, "does not implement"),
        (Unplugged, {"dataset": "log.npz"}, "(?s)no robot.*set eval_episodes=0"),
    ],
)
def test_a_run_that_needs_a_step_and_cannot_take_one_fails_at_once(env, options, says, out):
    np.savez("log.npz", **WALKS)
    with pytest.raises((UsageError, ConnectionError), match=says):
        hotlap.train(env, out=out, **options)
    assert not out.exists()


def test_images_and_mixed_actions_are_learned_from(out):
    env = AnySpaces(
        Dict(picture=Box(0, 255, (36, 36, 1), np.uint8), kind=Discrete(3)),
        Dict(gear=Discrete(2), force=Box(-1, 1, (2,))),
    )
    log = {"rewards": np.ones(8), "terminations": np.arange(8) % 2}
    for root, space in ("observations", env.observation_space), ("actions", env.action_space):
        space.seed(0)
        log |= {f"{root}/{key}": [space[key].sample() for _ in range(8)] for key in space}
    run = learn(out, arrays=log, steps=2, batch_size=4)
    assert run.held_out.keys() > {"agreement", "error"}
    assert hotlap.evaluate(run, lambda: env, episodes=1).lengths == [4]


def test_an_episode_may_end_in_a_state_that_the_log_lacks_but_not_go_on_from_one(out):
    route = {"observations": np.array([0, 4, 8, 9, 13, 14]), "actions": [1, 1, 2, 1, 2, 2]}
    last = np.arange(6) == 5
    run = learn(out, arrays=route | {"rewards": last, "terminations": last}, steps=100)
    lake = {"env": "FrozenLake-v1", "episodes": 1}
    assert hotlap.evaluate(run, **lake, env_args={"is_slippery": False}).mean == 1
    with pytest.raises(RunError, match=r"is 16.*\(one of 15\) was inferred from a dataset"):
        hotlap.evaluate(run, **lake, env_args={"desc": ["F" * 16, "S" + "F" * 15]})


@pytest.mark.parametrize(
    ("env", "options", "says"),
    [
        (None, {"arrays": SIX | {"actions": np.eye(6)}}, "seems one-hot"),
        (None, {"arrays": SIX | {"actions": np.arange(6) * 10**4}}, "too many for choices"),
        (None, {"arrays": SIX | {"actions": ["up"] * 6}}, "Save it as numbers"),
        (None, {"arrays": SIX | {"actions": np.full(6, np.nan)}}, "no finite number"),
        (None, {"arrays": SIX | {"observations.cars.length": np.ones(6)}}, "a list's length"),
        (None, {"arrays": WALKS | {"actions": WALKS["actions"] * 0 + 2}}, "the action 2 is masked"),
        (None, {"dataset": "log.csv"}, "Give FILE.npz or minari:ID"),
        (None, {"dataset": "absent.npz"}, "There is no file"),
        (None, {"algo": "dqn"}, "DQN has to try its own actions"),
        (None, {"runner": "asl"}, "nothing to collect"),
        (None, {"imitate": "log.npz"}, "do not go together"),
        (None, {"buffer_size": 10}, "buffer_size has no effect with --dataset"),
        (None, {"eval_episodes": 5}, "eval_episodes needs an environment"),
        (None, {"stop_at": 1}, "stop_at has no effect"),
        (Corridor, {"frame_stack": 2}, "cannot be applied to logged episodes"),
        (Corridor, {"dataset": None, "algo": "iql"}, "IQL needs --dataset"),
        (Corridor, {"dataset": None, "algo": "dqn", "held_out": 0.2}, "without --dataset"),
        ([Corridor, Corridor], {}, "not with a curriculum"),
        (Duel, {}, "is a game of several"),
        (Corridor, {"arrays": SIX | {"observations": np.ones(6)}}, "with --set mask=none"),
        (Dial, {"arrays": SIX}, "observation has shape"),
    ],
)
def test_what_is_ambiguous_or_does_not_exist_is_refused(env, options, says, out):
    with pytest.raises(UsageError, match=says):
        learn(out, env, **options)
    assert not out.exists()


def test_tuning_needs_an_environment_to_score_in(out):
    np.savez("log.npz", **WALKS)
    with pytest.raises(UsageError, match="Name an environment"):
        hotlap.tune(dataset="log.npz")
    with pytest.raises(UsageError, match="OnlySpaces cannot play episodes"):
        hotlap.tune(OnlySpaces, dataset="log.npz")
    options = SMALL | {"steps": 20, "eval_episodes": 1, "trials": 1, "seeds": 2, "jobs": 1}
    found = hotlap.tune(Corridor, dataset="log.npz", out=out, quiet=True, **options)
    assert hotlap.train(config=found.config, trust=True, quiet=True).updates == 20
