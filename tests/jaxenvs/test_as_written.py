"""An environment in JAX means what it does in its own library: its precision, keys and ends."""

import os
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.experimental.functional import FuncEnv

import hotlap
from hotlap.compute import compilers, xla
from hotlap.spaces.reading import SpaceOptions

from helpers import opened, rows, same_weights, stop_at_step, train, weights
from jax_envs import State

START = 1.7e9


class Counting(FuncEnv):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def initial(self, rng, params=None):
        return jnp.zeros(1)

    def transition(self, state, action, rng, params=None):
        return state + 1

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return 1.0

    def terminal(self, state, rng, params=None):
        return state[0] >= 5


class Clock(Counting):
    """In float32, a second more is the same time."""

    def __init__(self):
        self.times = jnp.arange(200) + START

    def initial(self, rng, params=None):
        return self.times[jax.random.randint(rng, (1,), 0, 2)]

    def observation(self, state, rng, params=None):
        return state - START

    def reward(self, state, action, next_state, rng, params=None):
        return (next_state - state)[0]

    def terminal(self, state, rng, params=None):
        return False


@pytest.mark.parametrize("options", [{}, {"compiler": "xla", "seeds": 2}])
def test_float64_is_kept_in_training_and_in_evaluation(out, options):
    with jax.enable_x64(True):
        run = train(Clock, out, max_episode_steps=5, **options)
    for each in run.runs or [run]:
        assert (each.eval_mean, rows(each.out)[-1]["episode/return"]) == (5, 5)


class Keyed(Counting):
    def initial(self, rng, params=None):
        return jnp.asarray(START), jax.random.wrap_key_data(rng)

    def transition(self, state, action, rng, params=None):
        return state[0] + 1, jax.random.split(state[1])[0]

    def observation(self, state, rng, params=None):
        return jax.random.uniform(state[1], (1,))

    def terminal(self, state, rng, params=None):
        return state[0] >= START + 5


def test_a_state_with_float64_and_a_typed_key_resumes_exactly(tmp_path):
    with jax.enable_x64(True):
        whole = train(Keyed, tmp_path / "whole", eval_episodes=0)
        train(Keyed, tmp_path / "cut", eval_episodes=0, callback=stop_at_step(32))
        resumed = hotlap.resume(tmp_path / "cut", env=Keyed, quiet=True)
    assert same_weights(weights(whole), weights(resumed))
    assert rows(whole)[-1]["episode/length"] == 5


def test_the_functions_of_a_funcenv_share_the_key_of_a_step():
    class Coin(Counting):
        def initial(self, rng, params=None):
            return jax.random.uniform(rng, (1,))

        def transition(self, state, action, rng, params=None):
            return self.initial(rng)

        def observation(self, state, rng, params=None):
            return state - self.initial(rng)

        def reward(self, state, action, next_state, rng, params=None):
            return self.terminal(next_state, rng)

        def terminal(self, state, rng, params=None):
            return (state == self.initial(rng))[0]

    with opened(Coin) as envs:
        step = envs.step(np.zeros(1, int))
    assert (step.observation[0].item(), step.next_observation[0].item()) == (0, 0)
    assert (step.reward[0], step.terminated[0]) == (1, True)


@pytest.mark.parametrize(("mask", "found"), [([1.0, 0.0], True), ([0, -1e9], False)])
def test_an_observation_is_a_mask_only_if_it_holds_zeros_and_ones(mask, found):
    class Masked(Counting):
        observation_space = gym.spaces.Dict(action_mask=gym.spaces.Box(-1e9, 1, (2,)))

        def observation(self, state, rng, params=None):
            return {"action_mask": jnp.array(mask)}

    with opened(Masked) as envs:
        assert (bool(envs.spec.mask), bool(envs.notices)) == (found, not found)


class Timed:
    """As in Brax. It ends after `length` steps, and may say so in a key of its info."""

    action_size = 1

    def __init__(self, length=2, flag="other", camera=None):
        self.length, self.flag, self.camera = length, flag, camera

    def reset(self, key):
        return self._at(jnp.zeros(1))

    def step(self, state, action):
        return self._at(state.obs["count"] + 1)

    def _at(self, count):
        done = (count[0] >= self.length) * 1.0
        seen = {"pixels/view_0": jnp.zeros((40, 40, 3), self.camera)} if self.camera else {}
        return State({"count": count, **seen}, done, done, {}, {self.flag: done})


@pytest.mark.parametrize(("flag", "is_cut"), [("time_out", 1), ("truncation", 1), ("other", 0)])
def test_a_time_out_that_a_brax_task_flags_is_a_truncation(flag, is_cut):
    with opened(Timed, args={"flag": flag}) as envs:
        _, last = (envs.step(np.zeros((1, 1), np.float32)) for _ in range(2))
    assert (last.terminated[0], last.truncated[0]) == (not is_cut, is_cut)


@pytest.mark.filterwarnings("ignore:Brax System")
def test_the_fall_of_braxs_pendulum_is_terminal_though_it_is_flagged_as_a_time_out():
    from brax.envs.inverted_pendulum import InvertedPendulum

    class Falling(Timed, InvertedPendulum):
        """Its physics would take long to compile."""

    with opened(Falling, args={"flag": "time_out", "length": 1}) as envs:
        step = envs.step(np.zeros((1, 1), np.float32))
    assert (step.terminated[0], step.truncated[0]) == (True, False)


def test_the_cut_at_braxs_usual_limit_is_reported_and_can_be_lifted(capsys):
    options = {"env_args": {"length": 1100}, "episodes": 1}
    assert list(hotlap.evaluate("random", Timed, **options).cut) == [0]
    assert "had not ended after 1,000 steps" in capsys.readouterr().err
    scores = hotlap.evaluate("random", Timed, max_episode_steps=2000, **options)
    assert (scores.mean, list(scores.cut)) == (1, [])


@pytest.mark.parametrize("camera", ["uint8", "float32"])
def test_a_camera_of_braxs_is_an_image_except_in_a_run_that_began_without(camera):
    with opened(Timed, args={"camera": camera}) as envs:
        assert "pixels/view_0: image (40, 40, 3)" in str(envs.spec.observations)
        assert (envs.observation[1].dtype, envs.notices) == (camera, [])
    with opened(Timed, args={"camera": camera}, reading=SpaceOptions(revision=3)) as envs:
        assert "image" not in str(envs.spec.observations)


@pytest.mark.parametrize(("compiler", "native"), [("auto", True), ("auto", False), ("xla", False)])
def test_a_table_is_an_argument_and_stays_out_of_the_cache(out, compiler, native, monkeypatch):
    if not native:
        monkeypatch.setattr(compilers, "_LARGEST", 0)
    prices = np.random.default_rng(0).random(5000, np.float32)
    look_up, texts, real = jax.jit(lambda day: jnp.asarray(prices)[day]), [], xla._compile

    class Market(Counting):
        def reward(self, state, action, next_state, rng, params=None):
            def add(day, total):
                return total + jax.lax.cond(day > 0, look_up, lambda _: 0.0, day)

            return jax.lax.fori_loop(0, 3, add, 0.0)

    def noting(traced, lowered, *rest):
        texts.append(lowered.as_text())
        return real(traced, lowered, *rest)

    monkeypatch.setattr(xla, "_compile", noting)
    run = train(Market, out, compiler=compiler)
    assert run.eval_mean == pytest.approx(5 * prices[1:3].sum())
    assert any("tensor<5000xf32>" in text for text in texts) != native
    assert not any(prices[:4].tobytes().hex().upper() in text for text in texts)
    # A longer name is that of an entry which another test's process is still writing.
    cached = list(Path(os.environ["HOTLAP_CACHE"]).glob("?" * 64 + ".compiled"))
    assert cached
    assert not any(prices[100:200].tobytes() in file.read_bytes() for file in cached)


class Unstable(Counting):
    """One episode in 25 grows huge, and is NaN two steps later."""

    def initial(self, rng, params=None):
        return jnp.array([0, jax.random.bernoulli(rng, 0.04)], float)

    def transition(self, state, action, rng, params=None):
        return state.at[0].add(1)

    def observation(self, state, rng, params=None):
        return jnp.where(state[1] * state[0] == 3, jnp.nan, state[:1])

    def reward(self, state, action, next_state, rng, params=None):
        return jnp.where(state[1], 1e30, 1.0)


ROLLOUTS = {"algo": "ppo", "n_steps": 3, "n_epochs": 1}
REPLAY = {"algo": "dqn", "n_steps": 3, "hidden": [8], "learning_starts": 192, "train_freq": 64}


@pytest.mark.parametrize(
    "options",
    [
        ROLLOUTS,
        ROLLOUTS | {"compiler": "xla"},
        {"algo": "a3c", "whole_episodes": True, "longest_episode": 5},
        REPLAY | {"compiler": "native"},
        REPLAY | {"compiler": "xla"},
    ],
    ids=["scan", "loop", "whole episodes", "replay from Python", "replay in the loop"],
)
def test_a_rare_blow_up_is_counted_and_nothing_is_learned_from_its_episode(out, options):
    """Each is three steps long, and with an end after three, no rollout holds only a part."""
    usual = {"envs": 64, "steps": 768, "max_episode_steps": 3, "eval_episodes": 0, "quiet": True}
    run = hotlap.train(Unstable, out=out, preset="none", **usual | options)
    last = rows(run)[-1]
    assert 2 < last["episode/blow_ups"] < 25
    assert last["recent/return_max"] == 3
    losses = [x for row in rows(run) for key, x in row.items() if key.endswith("loss")]
    assert losses
    assert max(map(abs, losses)) < 100
    assert abs(hotlap.load(run).value([1.0])) < 100
