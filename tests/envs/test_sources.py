import importlib.util
import threading

import gymnasium as gym
import pytest

from hotlap import UsageError
from hotlap.envs.resolving import _say_once, resolve, resolve_recorded

from helpers import TOYS, opened, run_script
from toy_envs import Counter


@pytest.mark.parametrize("text", ["CartPole-v1", "cartpole-v1", "CartPole", " cartpole "])
def test_an_id_is_understood_in_any_case_and_without_its_version(text):
    assert resolve(text).name == "CartPole-v1"


@pytest.mark.parametrize("name", ["LunarLander-v3", "HalfCheetah-v5"])
def test_the_extras_environments_step(name):
    with opened(name) as envs:
        actions = envs.spec.actions
        assert envs.step(actions.decode(actions.zeros(1))).reward[0] != 0


@pytest.mark.parametrize("env", [f"{TOYS}:Counter", "toy_envs:make_counter", Counter])
def test_classes_and_factories_take_arguments_in_workers(env):
    with opened(env, 2, workers=1, args={"length": 1}) as envs:
        assert envs.step(envs.spec.actions.zeros(2)[:, 0]).terminated.all()


class OldGym(Counter):
    def reset(self):
        return self.count


@pytest.mark.parametrize(
    ("env", "args", "says"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("CartPole-v1", {"sutton_barto_rewards": True}, "Did you mean sutton_barto_reward"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "could not be built with .*5x5"),
        ("absent.py:Env", {}, "no file .*absent.py"),
        ("absent_module:Env", {}, "no module 'absent_module'"),
        ("flappy-bird:Flappy-v0", {}, "such as flappy_bird"),
        (f"{TOYS}:Countr", {}, "Did you mean Counter"),
        (str(TOYS), {}, "Name the class"),
        (Counter(), {}, "not an instance"),
        (object, {}, "Gymnasium API"),
        (OldGym, {}, "Gymnasium API"),
        (lambda env=Counter(): env, {}, "same environment each time"),  # noqa: B008
    ],
)
def test_a_bad_environment_is_refused_with_a_remedy(env, args, says):
    with pytest.raises(UsageError, match=says):
        opened(env, 2, args=args)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r'pip install "\.\[box2d\]"'):
        resolve("LunarLander-v3").build()


def test_what_cannot_reach_a_worker_is_refused():
    with pytest.raises(UsageError, match="cannot be sent to another process"):
        opened(Counter, workers=1, args={"length": threading.Lock()})


def test_a_module_may_register_the_id(tmp_path, monkeypatch):
    (tmp_path / "registers_it.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Counter')"
    )
    monkeypatch.chdir(tmp_path)
    try:
        assert resolve("registers_it:Mine-v0").name == "registers_it:Mine-v0"
        with opened("registers_it:Mine-v0", workers=1) as envs:
            assert envs.spec.actions.choices == (2,)
    finally:
        del gym.registry["Mine-v0"]


@pytest.mark.parametrize("entry", ["Own", "f'{__name__}:Own'"])
def test_a_file_may_register_the_id_of_its_own_class(entry, tmp_path):
    file = tmp_path / "own.py"
    file.write_text(
        "import gymnasium, toy_envs\nclass Own(toy_envs.Counter): pass\n"
        f"gymnasium.register('Own-v0', {entry})"
    )
    try:
        with opened(f"{file}:Own-v0", workers=1) as envs:
            assert envs.spec.actions.choices == (2,)
    finally:
        del gym.registry["Own-v0"]


def test_workers_serve_a_script_with_no_main_guard_and_import_no_jax(tmp_path):
    script = """
import sys, gymnasium as gym, numpy as np, hotlap
print("top of the script")

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 1, float("jax" in sys.modules), True, False, {}

gym.register("ByClass-v0", Mine)
gym.register("ByName-v0", "__main__:Mine")
for env in (Mine, "ByClass-v0", "ByName-v0", lambda: gym.make("ByName-v0")):
    print(hotlap.train(env, steps=8, envs=1, workers=1, n_steps=8, eval_episodes=1).eval_mean)
"""
    done = run_script(script, tmp_path)
    assert done.stdout.splitlines() == ["top of the script", *4 * ["0.0"]], done.stderr


def test_a_recorded_class_is_imported_aloud_and_a_recorded_function_is_not_called(capsys):
    _say_once.cache_clear()
    for _ in range(2):
        assert isinstance(resolve_recorded("toy_envs:Counter").build(), Counter)
    assert capsys.readouterr().err.count("Importing toy_envs") == 1
    for name in ("toy_envs:make_counter", "os:abort", "__main__:<lambda>"):
        with pytest.raises(UsageError, match="Name it again with --env"):
            resolve_recorded(name)
