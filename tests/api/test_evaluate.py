import math

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import hotlap
from hotlap import UsageError

from helpers import TOYS, rows, train
from toy_envs import Counter, Guess, Masked, name_the_sign


def test_episode_i_is_the_same_for_every_player_and_back_end():
    def lean(observation):
        return int(observation[2] > 0)

    alone = hotlap.evaluate(lean, "CartPole-v1", episodes=7, seed=3).returns
    assert len(set(alone)) > 3
    assert hotlap.evaluate(lean, "CartPole-v1", episodes=4, seed=3).returns == alone[:4]
    assert hotlap.evaluate(lean, "CartPole-v1", episodes=7, seed=4).returns != alone
    for mode in gym.vector.AutoresetMode:
        vector = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})
        assert hotlap.evaluate(lean, vector, episodes=7, seed=3).returns == alone


def test_a_policy_scores_as_it_does_in_the_users_own_loop(out):
    train("CartPole-v1", out)
    policy = hotlap.load(out)
    batched = hotlap.evaluate(policy, "CartPole-v1", episodes=13)
    assert batched.returns == hotlap.evaluate(policy.act, "CartPole-v1", episodes=13).returns
    assert batched.lengths == batched.returns


def test_a_baseline_gets_a_paired_difference_with_its_t_interval(guess_run):
    scores = hotlap.evaluate(guess_run, episodes=30, baseline="random")
    interval = stats.ttest_rel(scores.returns, scores.baseline.returns).confidence_interval()
    assert scores.mean == 5
    assert scores.difference == pytest.approx((5 - scores.baseline.mean, *interval))
    assert scores.baseline.metrics["wrong"] == [5 - r for r in scores.baseline.returns]


def test_a_baseline_plays_the_very_same_episodes():
    def always(_):
        return 1

    scores = hotlap.evaluate(always, Guess, baseline=always)
    assert scores.std > 0
    assert scores.difference == (0, 0, 0)
    one = hotlap.evaluate(always, Guess, episodes=1, baseline=f"{TOYS}:name_the_sign")
    assert one.baseline.returns == [5]
    assert math.isnan(one.difference.low)


def test_a_function_sees_the_environments_own_observation_and_may_ask_for_the_mask():
    seen = []
    hotlap.evaluate(lambda o: seen.append(o) or 0, Guess, episodes=1, env_args={"centre": 1e9})
    assert all(0.3 <= abs(observation[0] - 1e9) <= 1 for observation in seen)
    assert hotlap.evaluate(lambda _, mask: np.flatnonzero(mask)[-1], Masked, episodes=2).mean == 10
    assert hotlap.evaluate("random", Masked).lengths == [5] * 20


def test_an_endless_episode_is_cut_and_reported(capsys):
    scores = hotlap.evaluate(name_the_sign, Counter, episodes=2, env_args={"length": -1})
    assert (scores.lengths, scores.cut) == ([10_000] * 2, [0, 1])
    assert "2 of 2 episodes had not ended after 10,000 steps" in capsys.readouterr().err
    assert hotlap.evaluate(name_the_sign, Counter, episodes=2, eval_max_steps=3).cut == []


def test_sampling_repeats_with_its_seed_and_differs_from_greedy(out):
    train(Guess, out)
    first, again = (hotlap.evaluate(out, sample=True).returns for _ in range(2))
    assert first == again != hotlap.evaluate(out).returns


def test_what_cannot_be_evaluated_is_refused(guess_run):
    with pytest.raises(UsageError, match=r"observations of CartPole-v1 .* differ"):
        hotlap.evaluate(guess_run, "CartPole-v1")
    with pytest.raises(UsageError, match="action 2 is outside the action space"):
        hotlap.evaluate(lambda _: 2, Guess)
    with pytest.raises(UsageError, match="episodes must be at least 1"):
        hotlap.evaluate(guess_run, episodes=0)
    with pytest.raises(UsageError, match="Give random, or"):
        hotlap.evaluate(guess_run, baseline="randon")


def test_an_episode_is_cut_after_so_many_equal_actions_in_a_row(out):
    def player(observation):
        return [0, 0, 1, 1, 0, 0, 0, 0, 0][int(observation[0])]

    def scores(repeats):
        return hotlap.evaluate(
            player, Counter, env_args={"length": 9}, episodes=2, eval_max_repeats=repeats
        )

    assert (scores(3).lengths, scores(3).returns, scores(3).cut) == ([7, 7], [28, 28], [0, 1])
    assert (scores(5).lengths, scores(5).cut) == ([9, 9], [])

    # Episodes that are played together are cut one by one, and a run's own limit is inherited.
    run = train("CartPole-v1", out, eval_max_repeats=3, eval_sample=True, eval_episodes=10, envs=10)
    together = hotlap.evaluate(run, episodes=10)
    assert together.mean == run.eval_mean < hotlap.evaluate(run, eval_max_repeats="none").mean
    assert min(together.lengths) == 3 < max(together.lengths)
    assert rows(run)[-1]["eval/cut"] > 5


def test_training_may_have_a_time_limit_of_its_own(out):
    options = {"env_args": {"length": 9}, "train_max_episode_steps": 2, "max_episode_steps": 5}
    last = rows(train(Counter, out, **options))[-1]
    assert (last["episode/length"], last["eval/length"]) == (2, 5)
    assert hotlap.evaluate(out, episodes=1).lengths == [5]
