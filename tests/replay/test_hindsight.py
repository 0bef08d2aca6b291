import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

import hotlap
from hotlap import UsageError
from hotlap.envs.base import join
from hotlap.replay import hindsight
from hotlap.replay.layout import Transitions
from hotlap.roles.actor import ActorStep
from hotlap.roles.replay_buffer import ReplayBuffer, relabelling

from helpers import (
    SMALL_REPLAY,
    config_of,
    opened,
    same_weights,
    stop_at_step,
    train,
    train_from_replay,
    transitions_added,
    weights,
)
from toy_envs import Corridor, CorridorWithAnEnd


def relabelled(env, n_steps=1, steps=120, her=True, workers=0, **args):
    """Hindsight's transitions, with a discount of 0.5, from episodes that go right by 1 or 2."""
    with opened(env, 2, workers, args) as envs:
        take = relabelling(hotlap.DQN(n_steps=n_steps, gamma=0.5, her=her).data(), envs)
        for step in range(steps):
            envs.step(np.full(2, 1 + step // 60 % 2))
        found = take()
    return Transitions(*map(join, zip(*found, strict=True))) if found else None


def table(kept):
    """From each start and goal, to the return, the discount and the place that it leads to."""
    (start, goal, _), (end, same_goal, _) = kept.observation, kept.next_observation
    assert np.array_equal(goal, same_goal)
    columns = (np.ravel(x).tolist() for x in (start, goal, kept.reward, kept.discount, end))
    rows = set(zip(*columns, strict=True))
    assert len({row[:2] for row in rows}) == len(rows)
    return {row[:2]: row[2:] for row in rows}


ONE_STEP = {
    **{(0, 1): (1, 0.5, 1), (0, 2): (-1, 0.5, 1), (0, 3): (-1, 0.5, 1)},
    **{(1, 2): (1, 0.5, 2), (1, 3): (-1, 0.5, 2), (2, 3): (1, 0.5, 3)},
}
TWO_STEPS = {
    **{(0, 1): (0.5, 0.25, 2), (0, 2): (-0.5, 0.25, 2), (0, 3): (-1.5, 0.25, 2)},
    **{(1, 2): (0.5, 0.25, 3), (1, 3): (-0.5, 0.25, 3), (2, 3): (1, 0.5, 3)},
}
TWO_STEPS_WITH_AN_END = {
    **{(0, 1): (1, 0, 1), (0, 2): (-0.5, 0, 2), (0, 3): (-1.5, 0.25, 2)},
    **{(1, 2): (1, 0, 2), (1, 3): (-0.5, 0, 3), (2, 3): (1, 0, 3)},
}


@pytest.mark.parametrize(
    ("env", "n_steps", "expected"),
    [
        (Corridor, 1, ONE_STEP),
        (Corridor, 2, TWO_STEPS),
        (CorridorWithAnEnd, 2, TWO_STEPS_WITH_AN_END),
    ],
)
def test_each_step_gets_four_later_goals_with_their_own_returns_and_ends(env, n_steps, expected):
    kept = relabelled(env, n_steps, steps=60)
    assert table(kept) == expected
    assert len(kept.reward) == 4 * 2 * 60


def test_an_end_at_the_real_goal_is_no_end_for_another():
    rules = hindsight.GoalFunctions(CorridorWithAnEnd())
    seen = [{"achieved_goal": [place], "desired_goal": [1]} for place in (0, 1)]
    episode = [hindsight.TimeStep(seen[0], {}), hindsight.TimeStep(seen[1], {}, None, 1, 1.0, True)]
    assert hindsight.Relabeller(rules, episode).n_step(0, [5], 3, 0.5) == (-1, 0.5, 1)


@pytest.mark.parametrize("env", [Corridor, CorridorWithAnEnd])
def test_a_crash_keeps_its_penalty_and_its_end_for_every_goal(env):
    found = table(relabelled(env, 2, steps=60, wall=3))
    assert (found[2, 3], found[1, 3]) == ((1 - 8, 0, 3), (-1 + 0.5 * (1 - 8), 0, 3))
    assert found[0, 3] == TWO_STEPS[0, 3]


def test_each_step_is_asked_about_with_its_own_info_and_keeps_its_action_and_masks():
    kept = relabelled(Corridor, toll=0.25)
    (start, goal, _), end = kept.observation, kept.next_observation[0]
    assert np.array_equal(kept.action.ravel(), (end - start).ravel())
    assert np.array_equal(kept.reward, (np.where(goal == end, 1, -1) - 0.25 * end).ravel())
    assert np.array_equal(kept.mask[:, :1], start % 2 == 0)
    assert np.array_equal(kept.next_mask[:, :1], end % 2 == 0)


def test_a_reward_wrapper_applies_to_new_goals_too():
    kept = relabelled(lambda: gym.wrappers.TransformReward(Corridor(), lambda x: 10 * x), steps=60)
    assert table(kept) == {key: (10 * r, *rest) for key, (r, *rest) in ONE_STEP.items()}


def test_workers_relabel_as_the_parent_would():
    assert table(relabelled(CorridorWithAnEnd, 2, 60, workers=1)) == TWO_STEPS_WITH_AN_END


def test_an_endless_episode_is_relabelled_in_parts(monkeypatch):
    monkeypatch.setattr(hindsight, "_MAX_STEPS", 5)
    kept = relabelled(Corridor, steps=12, length=1000)
    assert sorted(kept.observation[0].ravel()) == sorted([*range(10)] * 8)


class Doubling(gym.Wrapper):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, 2 * reward, *rest


class NeverEnding(gym.Wrapper):
    def compute_terminated(self, *_):
        return True


class OnlyBatches(gym.Wrapper):
    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=1)


@pytest.mark.parametrize(
    ("wrapper", "says"),
    [
        (Doubling, "paid -2, where compute_reward gives -1"),
        (NeverEnding, "did not terminate"),
        (OnlyBatches, "AxisError"),
    ],
)
def test_an_episode_that_the_rules_do_not_explain_is_never_relabelled(wrapper, says, capsys):
    assert relabelled(lambda: wrapper(Corridor()), steps=9, her="auto") is None
    assert capsys.readouterr().err.count(says) == 1
    with pytest.raises(UsageError, match=says):
        relabelled(lambda: wrapper(Corridor()), steps=9)


def test_an_episode_that_blows_up_is_left_out():
    assert relabelled(Corridor, steps=9, blows_up_at=3) is None


def test_each_relabelled_step_has_a_priority_of_its_own_and_earns_no_update():
    algo = hotlap.DQN(replay="per", n_steps=1, learning_starts=0, train_freq=1, batch_size=300)
    with opened(Corridor) as envs:
        buffer, action = ReplayBuffer(algo.data(), envs.spec, 1), np.ones(1, int)
        buffer.relabelled = relabelling(algo.data(), envs)
        buffer.add([ActorStep(envs.step(action), action) for _ in range(3)])
    assert (buffer.steps, buffer.pending, len(buffer.memory.storage)) == (3, 3, 15)
    rng, rates = np.random.default_rng(0), {"priority_beta": 1}
    batch = buffer.take(rng, rates)
    rewards = batch.layout.unpack([x[0] for x in batch.arrays]).reward
    assert set(rewards) == {-1, 1}
    buffer.learned(np.where(rewards > 0, 1e9, 0))
    assert set(batch.layout.unpack([x[0] for x in buffer.take(rng, rates).arrays]).reward) == {1}


@pytest.mark.parametrize("her", ["auto", False])
def test_only_hindsight_learns_the_values_of_goals_that_are_never_set(her, out):
    options = {"steps": 3000, "hidden": [32, 32], "batch_size": 32, "train_freq": 1, "gamma": 0.5}
    options |= {"learning_rate": "linear(1e-2, 1e-4)", "target_update_interval": 50, "n_steps": 1}
    run = train_from_replay(CorridorWithAnEnd, out, "dqn", her=her, epsilon=1, **options)
    seen = {"observation": [0], "achieved_goal": [0]}
    value = functools.partial(hotlap.load(run, "last").value, mask=[True] * 3)
    values = [value(seen | {"desired_goal": [goal]}) for goal in (2, 4)]
    assert np.allclose(values, [1, -0.5], atol=0.25) == bool(her)


@pytest.mark.parametrize(("algo", "replay"), [("dqn", "per"), ("sac", "uniform"), ("td3", "lap")])
def test_a_resume_inside_an_episode_is_exact(algo, replay, tmp_path, monkeypatch):
    monkeypatch.setattr(hindsight, "_MAX_STEPS", 5)
    args = {"length": 11, "continuous": algo != "dqn"}
    options = {"env_args": args, "replay": replay, "n_steps": 2, "envs": 2, "log_every": 8}
    run = functools.partial(train_from_replay, Corridor, algo=algo, eval_episodes=0, **options)
    whole = weights(run(tmp_path / "whole"))
    part = run(tmp_path / "part", callback=stop_at_step(40))
    assert part.steps == 40
    assert same_weights(whole, weights(hotlap.resume(part, env=Corridor, quiet=True)))


def test_asl_relabels_too(out):
    run = train_from_replay(Corridor, out, "dqn", runner="asl", envs=2)
    assert transitions_added(run) == run.steps + 4 * (run.steps // 6 * 6)


@pytest.mark.parametrize(
    ("given", "n_steps"), [({}, 1), ({"her": False}, 3), ({"n_steps": 3}, 3), ({"her": True}, 1)]
)
def test_hindsight_has_its_own_defaults_unless_they_are_set(given, n_steps, out):
    run = train_from_replay(Corridor, out, "dqn", **given)
    assert config_of(run)["n_steps"] == n_steps
    hotlap.load(run)


def test_a_run_from_before_hindsight_resumes_without_it(tmp_path):
    whole = train_from_replay(Corridor, tmp_path / "whole", "dqn", her=False, log_every=8)
    options = {"her": False, "log_every": 8, "callback": stop_at_step(32)}
    part = train_from_replay(Corridor, tmp_path / "part", "dqn", **options)
    file = part.out / "config.toml"
    text = file.read_text()
    assert "\nher = false" in text
    file.write_text(text.replace("\nher = false", ""))
    assert same_weights(weights(whole), weights(hotlap.resume(part, env=Corridor, quiet=True)))


def changed(**keys):
    env = Corridor()
    space = Dict(env.observation_space.spaces | keys)
    blank = {key: part.sample() for key, part in keys.items()}
    return gym.wrappers.TransformObservation(env, lambda seen: seen | blank, space)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        lambda: SyncVectorEnv([Corridor]),
        lambda: changed(achieved_goal=Discrete(3)),
        lambda: changed(achieved_goal=Dict(x=Discrete(3)), desired_goal=Dict(x=Discrete(3))),
        lambda: changed(camera=Box(0, 255, (36, 36, 1), np.uint8)),
    ],
)
def test_her_true_is_refused_where_steps_cannot_be_relabelled(env, out):
    with pytest.raises(UsageError, match="her=true needs a Gymnasium environment"):
        train_from_replay(env, out, "dqn", her=True)


def test_an_agent_refuses_her_true():
    with pytest.raises(UsageError, match="An Agent has no compute_reward"):
        hotlap.Agent(hotlap.DQN(her=True), Corridor().observation_space, Discrete(3))


@pytest.mark.parametrize(
    ("env", "says"),
    [
        (Corridor, "4 later goals for each step; with no compute_terminated"),
        (lambda: SyncVectorEnv([Corridor]), "off: it needs a Gymnasium environment, not a vector"),
    ],
)
def test_the_start_says_whether_hindsight_is_on(env, says, out, capsys):
    hotlap.train(env, "dqn", out=out, **SMALL_REPLAY)
    assert f"hindsight     {says}" in capsys.readouterr().err


def test_ppo_on_a_goal_environment_names_the_algorithm_to_use(out, capsys):
    train(Corridor, out, quiet=False)
    assert "off: --algo dqn has it" in capsys.readouterr().err
