import json

import gymnasium as gym
import numpy as np
import pytest

import hotlap
from hotlap import UsageError, cli
from hotlap.api import check

from helpers import TOYS
from toy_envs import Counter, Faulty, Guess, Lonely, Masked, Unrepeatable


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr("hotlap.envs.check.survey._MOST_STEPS", 500)
    monkeypatch.setattr(check, "_SECONDS", 60)


class GlobalDice(Counter):
    def step(self, action):
        return np.float32([np.random.rand()]), *super().step(action)[1:]  # noqa: NPY002


class Remembers(Counter):
    """Each episode since the seed pays more than the one before."""

    def reset(self, *, seed=None, options=None):
        self.episodes = 0 if seed is not None else self.episodes + 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.episodes), *rest


class OddMask(Guess):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"legal_moves": [1, 0]}


def narrow():
    env = Guess()
    env.observation_space = gym.spaces.Box(0, 0.1, (1,), np.float64)
    return env


def unseeded():
    env = Guess()
    env.reset = lambda seed=None, options=None: Guess.reset(env)
    return env


@pytest.mark.parametrize(
    ("env", "facts"),
    [
        ("CartPole-v1", {"algorithms": "ppo, a3c, dqn, pqn", "rewards": "1 to 1, mean 1"}),
        (
            "Pendulum-v1",
            {"algorithms": "ppo, a3c, td3, sac", "lengths": "200.0 to 200.0, mean 200.0"},
        ),
        (
            lambda: Masked(truncate=True),
            {"action mask": "info['action_mask']", "legal actions": "50% on average"},
        ),
    ],
)
def test_a_sound_environment_is_described_and_has_no_findings(env, facts):
    report = hotlap.check(env)
    assert report.findings == []
    assert report.facts.items() >= (facts | {"resume": "is exact"}).items()


@pytest.mark.parametrize(
    ("env", "says", "remedy"),
    [
        (lambda: Counter(10**9), "No episode ended", "max_episode_steps"),
        (Guess, "terminated after exactly 5", "truncated"),
        (lambda: Guess(offset=1e5), "Rewards reach", "norm_reward=true"),
        (lambda: gym.wrappers.TransformReward(Guess(), lambda _: 0), "was 0", "progress"),
        (Unrepeatable, "two different episodes", "self.np_random"),
        (GlobalDice, "could not be played again", "draw from self.np_random"),
        (lambda: Remembers(400), "could not be played again", "nothing across episodes"),
        (OddMask, "looks like an action mask", "--set mask=legal_moves"),
        (narrow, "not within the observation space", "declared space"),
        (unseeded, "Gymnasium's checker says", "super().reset(seed=seed)"),
    ],
)
def test_a_doubtful_environment_gets_a_warning_with_its_remedy(env, says, remedy):
    report = hotlap.check(env)
    assert report.ok
    assert any(says in f.text and remedy in f.remedy for f in report.findings), report.findings


@pytest.mark.parametrize(
    ("fault", "says"),
    [("nan reward", "step 2 of its episode, the reward is nan"), ("raise", "toy_envs.py")],
)
def test_what_would_stop_training_is_an_error_and_ends_with_status_1(fault, says, capfd):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["check", f"{TOYS}:Faulty", f"--env-arg=fault={fault}", "--json"])
    report = json.loads(capfd.readouterr().out)
    assert (report["ok"], report["facts"]["actions"]) == (False, "one of 2")
    assert says in report["findings"][0]["text"]


def test_the_old_api_is_refused_with_how_to_adapt_it():
    with pytest.raises(UsageError, match="needs the Gymnasium API"):
        hotlap.check(Faulty, env_args={"fault": "old"})


def test_other_back_ends_and_single_instances_are_checked_too():
    assert hotlap.check(Lonely).facts["resume"] == "is exact"
    vector = hotlap.check(gym.vector.SyncVectorEnv([Counter] * 2))
    for report in (vector, hotlap.check("CartPole-v1", backend="envpool")):
        assert (report.ok, report.facts["same seed"]) == (True, "gives the same episode")
        assert "anew" in report.facts["resume"]
