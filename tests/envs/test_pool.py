"""The envpool back end, on the real envpool."""

import gymnasium as gym
import numpy as np
import pytest

import hotlap
from hotlap import UsageError
from hotlap.envs.episodes import parse_metrics

from helpers import config_of, opened, same_weights, train, weights
from toy_envs import Counter


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "HalfCheetah-v5", "FrozenLake-v1"])
def test_a_policy_fits_both_back_ends(name):
    pool, plain = opened(name, backend="envpool"), opened(name)
    assert (pool.spec, pool.time_limit) == (plain.spec, plain.time_limit)


def test_every_record_is_a_step_that_gymnasium_would_take():
    envs, rng = opened("CartPole-v1", 3, backend="envpool", limit=20), np.random.default_rng(0)
    reference, lengths, endings = gym.make("CartPole-v1").unwrapped, np.zeros(3, int), set()
    for _ in range(100):
        actions = rng.integers(2, size=3)
        step = envs.step(actions)
        lengths += 1
        assert step.valid.all()
        for row in range(3):
            reference.reset()
            reference.state = step.observation[0][row]
            after, reward, fell, *_ = reference.step(actions[row])
            np.testing.assert_allclose(step.next_observation[0][row], after, atol=1e-5)
            assert (step.reward[row], step.truncated[row]) == (reward, lengths[row] == 20)
            assert step.terminated[row] == fell or step.truncated[row]
        for episode in step.episodes:
            assert episode.score == episode.length == lengths[episode.env]
            assert np.abs(envs.observation[0][episode.env]).max() <= 0.05
            endings.add(bool(step.truncated[episode.env]))
            lengths[episode.env] = 0
    assert endings == {False, True}


def test_arguments_and_metrics_are_envpools_own():
    metrics = parse_metrics(["reward_run:sum"])
    args = {"ctrl_cost_weight": 0.0}
    envs = opened("HalfCheetah-v5", 2, args=args, backend="envpool", limit=3, metrics=metrics)
    episodes = [envs.step(np.ones((2, 6), np.float32)) for _ in range(3)][-1].episodes
    assert [e.metrics["reward_run"] for e in episodes] == pytest.approx([e.score for e in episodes])
    assert episodes[0].score != episodes[1].score


def test_a_run_repeats_is_scored_on_the_same_episodes_and_resumes(tmp_path, capsys):
    first, second = (train("CartPole-v1", tmp_path / name, backend="envpool") for name in "ab")
    assert same_weights(weights(first), weights(second))
    assert config_of(first)["backend"] == "envpool"
    few, many = (hotlap.evaluate(first, episodes=n, checkpoint="last").returns for n in (2, 5))
    assert few == many[:2]
    assert np.mean(few) == first.eval_mean
    assert hotlap.resume(first, steps=96, quiet=True).steps == 96
    assert "2 of the 2 episodes under way" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "options", "says"),
    [
        (Counter, {}, "cannot run your own Counter"),
        ("hotlap/JobScheduling-v0", {}, "envpool does not have"),
        ("CartPole-v1", {"workers": 2}, "Leave out --workers"),
        ("CartPole-v1", {"mask": "legal"}, "no action masks on envpool"),
        ("HalfCheetah-v5", {"env_args": {"ctrl_cost": 1}}, "Did you mean ctrl_cost_weight"),
        ("HalfCheetah-v5", {"env_args": {"frame_skip": "x"}}, "could not build HalfCheetah-v5"),
    ],
)
def test_what_envpool_cannot_do_is_refused(env, options, says, out):
    with pytest.raises(UsageError, match=says):
        train(env, out, backend="envpool", **options)
    assert not out.exists()
