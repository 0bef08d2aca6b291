"""The bonus for observations that are new in their episode."""

import dataclasses

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces

import hotlap
from hotlap import UsageError
from hotlap.algos import novelty
from hotlap.runs.folder import RunFolder

from helpers import learning_rows, normal, opened, rows, same_weights, stop_at_step, train, weights
from toy_envs import AnySpaces, Counter, Doors


def bonuses(features, ended):
    """Of one environment."""
    given = novelty._UNVISITED[None], np.float32(features)[:, None], np.bool_(ended)[:, None]
    return np.ravel(jax.jit(novelty.elliptical_bonus)(*given)[1])


def test_the_bonus_is_one_over_the_episodes_visits_and_the_ridge():
    a, b, *_ = np.eye(64)
    found = bonuses([a, a, b, 0 * a, a, a, a], ended=[0, 0, 0, 0, 1, 0, 0])
    np.testing.assert_allclose(found, [10, 1 / 1.1, 10, 0, 1 / 2.1, 10, 1 / 1.1], rtol=1e-5)


def test_the_bonus_is_the_papers_also_late_in_a_long_episode():
    features = (normal(3, 64) / 8)[np.arange(10_000) % 3]
    found = bonuses(features, np.zeros(10_000))
    for step, rounding in (1, 1e-5), (5, 1e-5), (500, 1e-3), (9999, 0.05):
        earlier, x = np.float64(features[:step]), features[step]
        wanted = x @ np.linalg.solve(earlier.T @ earlier + 0.1 * np.eye(64), x)
        assert found[step] == pytest.approx(wanted, rel=rounding)


def test_a_step_is_paid_for_being_newer_than_others_of_its_age():
    bonus, age = np.float32([[10, 10, 9], [1, 3, 99]]), np.float32([[1, 1, 50], [2, 2, 2]])
    found = jax.jit(novelty.relative_to_age)(bonus, age=age, valid=bonus < 99)
    np.testing.assert_allclose(found, [[0, 0, 0], [-0.5, 0.5, 0]], atol=1e-6)


def test_a_change_in_any_part_of_an_observation_is_new():
    space = spaces.Dict(
        vector=spaces.Box(-1e6, 1e6, (2,)),
        choice=spaces.Discrete(1000),
        grid=spaces.Box(0, 5, (5, 5, 2), np.uint8),
        pixels=spaces.Box(0, 255, (36, 36, 3), np.uint8),
        things=spaces.Sequence(spaces.Box(0, 1, (2,))),
        seed=0,
    )
    with opened(lambda: AnySpaces(space)) as envs:
        spec = envs.spec
    algo = hotlap.PPO(exploration_bonus=1, cnn="slim").fit(spec, 5, {"cnn"})
    model = algo.build(spec, np.random.default_rng(0), None)
    usual, other = (
        space.sample() | {"things": (space["things"].feature_space.sample(),)} for _ in "ab"
    )
    steps = [[usual] * 5] * 4 + [[usual | {key: other[key]} for key in space]]
    seen = tuple(map(np.stack, zip(*map(spec.observations.stack, steps), strict=True)))
    never = np.zeros((5, 5), bool)
    rollout = hotlap.envs.base.Rollout(seen, None, None, never, never, seen, ~never, *[None] * 3)
    _, found, _ = jax.jit(lambda *given: algo.init(given[0], 5).local[1].see(*given))(
        model, rollout
    )
    assert (found[3] < 0.5).all()
    assert (found[4] > 3).all()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tells(hotlap.PPO):
    """With gamma=0, a target is the step's own reward and bonus."""

    def prepare(self, state, rollout):
        samples, metrics = super().prepare(state, rollout)
        paid = samples.value_target - rollout.reward.ravel() / state.model.reward_scale
        return samples, metrics | {"mean": paid.mean(), "deviation": paid.std()}


def test_the_bonus_pays_nothing_for_staying_alive_and_leaves_the_tasks_rewards_alone(tmp_path):
    def first_update(rate, unit):
        def env():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1", 7), lambda x: unit * x)

        out = tmp_path / str(rate)
        run = train(env, out, Tells, gamma=0, steps=32, exploration_bonus=rate, eval_episodes=0)
        assert (weights(run)["returns.mean"], weights(run)["returns.deviation"] < 1) == (unit, True)
        return rows(run)[-1]

    small, large = first_update(0.1, 1), first_update(0.3, 1000)
    assert large["train/mean"] == pytest.approx(0, abs=1e-5)
    assert large["train/deviation"] == pytest.approx(3 * small["train/deviation"], rel=1e-3)
    assert small["train/deviation"] > 0.01
    assert large["episode/return"] == 7000


class Hall(gym.Env):
    """Only its far end pays, and random steps do not get there in time."""

    observation_space, action_space = spaces.Box(0, 30, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.steps = max(self.place + action - 1, 0), self.steps + 1
        arrived = self.place == 30
        return np.float32([self.place]), float(arrived), arrived, self.steps == 40, {}


@pytest.mark.parametrize(("algo", "own"), [("ppo", {"sparse_noise_repeat": "none"}), ("pqn", {})])
@pytest.mark.parametrize(("rate", "score"), [("linear(0.1, 0)", 1), (0, 0)])
def test_a_far_reward_is_found_with_the_bonus_and_not_without(algo, own, rate, score, out):
    options = {"steps": 20_000, "eval_episodes": 1, "quiet": True, "threads": 1}
    run = hotlap.train(Hall, algo, out=out, exploration_bonus=rate, **options | own)
    assert run.eval_mean == score


def test_a_run_with_a_bonus_masks_a_memory_and_a_lag_resumes_exactly(tmp_path):
    options = {"exploration_bonus": "linear(1, 0)", "log_every": 1, "eval_episodes": 0}
    options |= {"recurrent": "gru", "policy_lag": 1, "n_steps": 7}
    whole = train(Doors, tmp_path / "whole", **options)
    cut = train(Doors, tmp_path / "cut", callback=stop_at_step(28), **options)
    assert 0 < cut.updates < whole.updates
    hotlap.resume(cut, env=Doors, quiet=True)
    assert same_weights(weights(whole), weights(cut))
    assert learning_rows(whole) == learning_rows(cut)


def test_a_resume_changes_the_rate_but_cannot_add_or_remove_the_bonus(tmp_path):
    plain = train(Counter, tmp_path / "plain")
    stored = RunFolder(plain).checkpoints.open("last").state()["runner"]["learner"]["arrays"]
    assert [name for name in stored if name.startswith("local")] == ["local"]
    paid = train(Counter, tmp_path / "paid", exploration_bonus=0.1)
    for run, rate in (plain, 0.1), (paid, "none"):
        with pytest.raises(UsageError, match="exploration_bonus cannot change"):
            hotlap.resume(run, steps=96, exploration_bonus=rate)
    hotlap.resume(paid, steps=96, exploration_bonus=0, quiet=True)
    assert rows(paid)[-1]["train/exploration_bonus"] == 0
