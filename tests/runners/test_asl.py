import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import hotlap
from hotlap import DQN, RunError, UsageError
from hotlap.roles.actor import Collector
from hotlap.roles.learner import Learner
from hotlap.roles.replay_buffer import ReplayBuffer

from helpers import (
    config_of,
    rows,
    same_weights,
    train_from_replay,
    wait_until,
    weights,
)
from toy_envs import Counter, Faulty, Masked


def train(env, out, algo="dqn", **options):
    return train_from_replay(env, out, algo, **{"runner": "asl", "envs": 2} | options)


@pytest.fixture
def spy(monkeypatch):
    """Have `before(self, *arguments)` called before a method."""

    def install(cls, name, before):
        method = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *args: (before(*args), method(*args))[1])

    return install


@pytest.mark.parametrize(("slow", "fast"), [("actor", "learner"), ("learner", "actor")])
def test_whichever_side_is_ahead_waits_and_the_ratio_holds_throughout(slow, fast, out, spy):
    if slow == "learner":
        spy(Learner, "learn", lambda *_: time.sleep(0.006))
    pause = {"pause": 0.0015 * (slow == "actor")}
    run = train(Counter, out, steps=1216, env_args=pause, gradient_steps=2, eval_episodes=0)
    assert (run.steps, run.updates) == (1216, 2 * 1200 // 4)
    later = [row for row in rows(out) if row["step"] > 700]
    assert len(later) > 5
    for row in later:
        assert row["train/sample_ratio"] == row["updates"] * 8 / (row["step"] - 16)
        assert row["train/sample_ratio"] == pytest.approx(8 * 2 / 4, rel=0.02)
    assert later[-1][f"train/{fast}_waited"] > 2 * later[-1][f"train/{slow}_waited"]


def test_the_actor_steps_while_the_learner_is_inside_an_update(out, spy):
    taken, overlapped = [], []

    class Noted(Counter):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    def wait_for_the_actor(*_):
        if not overlapped:
            wait_until(lambda: len(taken) >= 16 + 3 * 4, seconds=20)
            time.sleep(0.1)
            overlapped.append(len(taken))

    spy(Learner, "learn", wait_for_the_actor)
    train(Noted, out, eval_episodes=0)
    assert overlapped == [16 + 3 * 4]


def test_training_goes_on_during_an_evaluation_whose_weights_are_then_saved(out):
    taken = []

    class Waits(Counter):
        def __init__(self, evaluating=False):
            super().__init__(pause=0.001)
            self.evaluating = evaluating

        def step(self, action):
            if self.evaluating:
                wait_until(lambda: len(taken) == 1000, seconds=60)
            else:
                taken.append(action)
            return super().step(action)

    train(Waits, out, steps=1000, eval_every=40, eval_env_args={"evaluating": True})
    first, last = (row["step"] for row in rows(out) if "eval/return" in row)
    assert first < last == 1000
    assert not same_weights(weights(out, first), weights(out, last))


def test_the_actor_starts_from_the_learners_weights_and_gets_new_ones_at_the_pace_set(
    tmp_path, spy
):
    used = []
    spy(Collector, "use", lambda _, leaves: used.append(leaves))
    out = train(Counter, tmp_path / "a", steps=416, publish_every=10, learning_rate=1e-3).out
    assert 9 <= len(used) <= 11
    assert max(row.get("train/staleness", 0) for row in rows(out)) < 10 + 3
    saved = weights(out)
    used.clear()
    resumed = hotlap.resume(out, steps=456, quiet=True)
    assert sorted(np.concatenate(used[0])) == sorted(np.concatenate([*saved.values()], None))
    assert (resumed.steps, resumed.updates) == (456, 110)
    assert rows(out)[-1]["train/sample_ratio"] == 2


def test_dqn_explores_by_environment_unless_it_is_given_an_epsilon(tmp_path):
    own, told = train(Masked, tmp_path / "a"), train(Masked, tmp_path / "b", epsilon=0.5)
    config = config_of(own)
    assert (config["exploring_share"], config["epsilon"]) == (
        "linear(1.0, 0.032, fraction=0.1)",
        0.01,
    )
    assert config_of(told)["exploring_share"] == "none"


class Film(gym.Env):
    """Frame `n` of an episode is filled with `n`, and each pays for its number."""

    observation_space, action_space = Box(0, 255, (36, 36), np.uint8), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frame, self.last = 0, self.np_random.integers(2, 200)
        return np.zeros((36, 36), np.uint8), {}

    def step(self, action):
        self.frame += 1
        over = self.frame == self.last
        return np.full((36, 36), self.frame, np.uint8), self.frame, over, False, {}


def test_stacks_are_whole_while_the_actor_writes_over_the_ring(out, monkeypatch):
    def env():
        return gym.wrappers.FrameStackObservation(Film(), 4)

    take, checked = ReplayBuffer.take, []

    def check(*arguments):
        layout, arrays, *_ = sampled = take(*arguments)
        batch = layout.unpack([array[0] for array in arrays])
        for back, (stack,) in enumerate([batch.next_observation, batch.observation]):
            expected = np.maximum(batch.reward[:, None] - back - np.arange(4)[::-1], 0)
            checked.append((stack == expected[..., None, None]).all())
        return sampled

    monkeypatch.setattr(ReplayBuffer, "take", check)
    train(env, out, steps=816, envs=4, buffer_size=12, n_steps=1, cnn="small", eval_episodes=0)
    assert checked == [True] * 400
    dense = weights(out)["networks.actor.torso.encoder.network.images.0.dense.weight"]
    assert dense.shape == (3 * 3 * 32, 512)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("part", ["actor", "learner", "weights"])
def test_a_failure_in_one_part_stops_the_others_and_is_reported(part, out, spy):
    env, algo, error, says = Counter, DQN(), RunError, "diverged"
    if part == "actor":
        env, error, says = lambda: Faulty("raise", at=50), ZeroDivisionError, "the user's own bug"
    elif part == "learner":
        spy(Learner, "learn", lambda *_: [][0])
        error, says = IndexError, "out of range"
    else:
        algo = DQN(learning_rate=1e30, max_grad_norm=None)
    with pytest.raises(error, match=says):
        train(env, out, algo, steps=1e9, eval_episodes=0)
    assert not {"hotlap_act", "hotlap_learn"} & {thread.name for thread in threading.enumerate()}
    assert np.isfinite(hotlap.load(out).value([1]))


@pytest.mark.parametrize(
    ("algo", "options", "says"),
    [
        ("ppo", {"runner": "asl"}, "cannot train PPO. Use --runner sync or ray"),
        ("dqn", {"publish_every": 5}, "is for the asl runner"),
        ("dqn", {"runner": "asl", "send_every": 5}, "is for DQN, TD3 and SAC on the ray runner"),
        ("dqn", {"runner": "ray", "actor_device": "cpu"}, "is for the asl runner"),
        ("a3c", {"runner": "ray", "exchange_every": "epoch"}, "is for PPO and PQN on the ray"),
        ("a3c", {"runner": "ray", "device": "gpu"}, "A3C on the ray runner works on CPUs"),
        ("dqn", {"runner": "ray", "device": "gpu"}, "finds no gpu"),
        ("dqn", {"runner": "asl", "actor_device": "gpu"}, "finds no gpu"),
        ("dqn", {"epsilon": "linear(1, 0, after=1M)"}, "would not move"),
        ("dqn", {"train_max_episode_steps": 3, "max_episode_steps": 2}, "no effect above"),
        ("dqn", {"cnn": "small"}, "there is no image"),
        ("ppo", {"norm_images": True}, "no effect without images"),
        ("dqn", {"highest_epsilon": 0.5}, "without exploring_share"),
    ],
)
def test_what_cannot_work_is_refused(algo, options, says, out):
    with pytest.raises(UsageError, match=says):
        hotlap.train(Counter, algo, out=out, **options)
    assert not out.exists()
