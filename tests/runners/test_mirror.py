"""Images from the host stay on the device. With `compiler=xla`, a CPU takes a GPU's path."""

import collections
import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import hotlap
from hotlap.envs.base import blew_up
from hotlap.monitor.history import History
from hotlap.roles import buffers
from hotlap.roles.replay_buffer import ReplayBuffer
from hotlap.roles.rollout_buffer import RolloutBuffer

from helpers import (
    rows,
    stop_at_step,
    train,
    train_from_replay,
    weights,
)
from traffic import Traffic

GAME, SIDE, ENVS = "ALE/Breakout-v5", 36, 2
FRAME = SIDE * SIDE
USUAL = {"compiler": "xla", "threads": 1, "envs": ENVS, "cnn": "slim", "hidden": []}
USUAL |= {"eval_episodes": 0, "log_every": 32, "checkpoint_every": 0}
ATARI = USUAL | {"env_args": {"size": SIDE}}
REPLAY = {"buffer_size": 48, "n_steps": 3, "replay": "per"}


class Static(gym.Env):
    """Random pictures. Episodes end, are cut or blow up, and a mask leaves two of three actions."""

    observation_space = Dict(
        stack=Box(0, 255, (3, SIDE, SIDE), np.uint8), x=Box(-np.inf, np.inf, (1,))
    )
    action_space, stacks_frames = Discrete(3), True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = collections.deque([np.zeros((SIDE, SIDE), np.uint8)] * 3, 3)
        return self.look(0)

    def step(self, action):
        luck = self.np_random.integers(12)
        seen, info = self.look(action)
        return (
            seen,
            np.nan if self.np_random.integers(70) == 0 else float(action),
            luck == 0,
            luck == 1,
            info,
        )

    def look(self, action):
        self.frames.append(self.np_random.integers(256, size=(SIDE, SIDE), dtype=np.uint8))
        # Now and then it is not the stack that it claims to be.
        self.frames.rotate(int(self.np_random.integers(8) == 0))
        seen = {"stack": np.array(self.frames), "x": np.float32([action])}
        return seen, {"action_mask": np.arange(3) != self.np_random.integers(3)}


def start(env, out, algo, **options):
    return (train_from_replay if algo == "dqn" else train)(env, out, algo, **options)


def assert_alike(run, other):
    """XLA may round a program that gathers its images otherwise than one that is given them."""
    for name, array in weights(run).items():
        np.testing.assert_allclose(array, weights(other)[name], atol=1e-5, err_msg=name)


@pytest.fixture
def on_the_host(monkeypatch):
    """Calls a function while the device has no room."""

    def call(function, *arguments, **named):
        with monkeypatch.context() as patch:
            patch.setattr(buffers, "free_memory", lambda _: 0)
            return function(*arguments, **named)

    return call


@pytest.fixture
def batches(monkeypatch):
    """Copies of all that the buffers give."""
    given = []

    def noted(take):
        def noting(*arguments):
            given.append(jax.tree.map(np.array, batch := take(*arguments)))
            return batch

        return noting

    for kind in (RolloutBuffer, ReplayBuffer):
        monkeypatch.setattr(kind, "take", noted(kind.take))
    return given


def assert_both_halves_equal(batches):
    half = len(batches) // 2
    first, second = map(jax.tree.leaves, (batches[:half], batches[half:]))
    assert half > 5
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


@pytest.mark.parametrize(("algo", "options"), [("ppo", {}), ("dqn", REPLAY)])
def test_atari_trains_as_on_the_host_through_lost_lives_and_time_limits(
    algo, options, on_the_host, batches, tmp_path, capsys
):
    run = functools.partial(start, GAME, max_episode_steps=45, steps=192, **ATARI)
    mirrored = run(tmp_path / "device", algo, **options)
    assert not capsys.readouterr().err
    plain = on_the_host(run, tmp_path / "host", algo, **options)
    assert "Images stay on the host" in capsys.readouterr().err
    assert_both_halves_equal(batches)
    assert_alike(mirrored, plain)
    assert {row["episode/length"] for row in rows(plain) if "episode/length" in row} == {45}
    assert algo == "dqn" or any(rollout.terminated.any() for rollout in batches)


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("ppo", {"policy_lag": 1, "recurrent": "gru", "recurrent_size": 4, "noisy": True}),
        ("dqn", REPLAY | {"train_freq": 6, "buffer_size": 60}),
    ],
)
def test_a_run_moves_between_the_device_and_the_host_and_ends_the_same(
    algo, options, on_the_host, batches, tmp_path, monkeypatch
):
    monkeypatch.setattr(History, "count_blow_ups", lambda *_: None)
    run = functools.partial(start, Static, algo=algo, steps=192, **USUAL | options)
    plain = on_the_host(run, tmp_path / "host")
    moved = run(tmp_path / "moved", callback=stop_at_step(64))
    on_the_host(hotlap.resume, moved, quiet=True, callback=stop_at_step(96))
    hotlap.resume(moved, quiet=True)
    assert_both_halves_equal(batches)
    assert_alike(moved, plain)
    assert algo == "dqn" or any(blew_up(rollout).any() for rollout in batches)


@pytest.mark.parametrize(
    ("algo", "options", "updates", "gathers"),
    [("ppo", {}, 1, 2), ("ppo", {"policy_lag": 1}, 1, 2), ("dqn", REPLAY, 8, 8)],
)
def test_a_step_is_one_call_that_takes_the_newest_frames_and_gives_the_actions(
    algo, options, updates, gathers, out
):
    """Over 16 steps of each environment, in which no game ends."""
    traffic = Traffic()
    start(GAME, out, algo, steps=128, callback=traffic.between(64, 96), **ATARI | options)
    assert len(traffic.calls) == 16 + gathers + updates
    assert traffic.up.count(ENVS * FRAME) == 16
    # The rest is noise, the numbers of frames, and an update's rewards, flags and actions.
    assert sum(traffic.up) - 32 * FRAME < 32 * 200
    # An update gives its metrics, and for priorities an error for each sample.
    assert traffic.down.count(ENVS * 4) >= 16
    assert sum(traffic.down) - 32 * 4 <= updates * 48


def test_on_asl_each_frame_crosses_once_for_both_the_actor_and_the_learner(out, batches):
    options = ATARI | REPLAY | {"env_args": {"size": SIDE, "life_loss": False}}
    with Traffic() as traffic:
        run = start(GAME, out, "dqn", runner="asl", publish_every=2, **options)
    # Before the steps' frames come a blank for each environment, and its first.
    assert sum(size for size in traffic.up if size % FRAME == 0) == (run.steps + 2 * ENVS) * FRAME
    pairs = np.concatenate([batch.arrays[-1][0] for batch in batches])
    assert (pairs[:, 0, -1] == pairs[:, 1, 0]).all(), "three steps lie between them"
    assert pairs.any((-2, -1)).all()
    assert (pairs[:, 0] != pairs[:, 1]).any()
