import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import hotlap
from hotlap import DQN, SAC, TD3, Agent, UsageError
from hotlap.testing import ActionReward

from helpers import SMALL_REPLAY
from toy_envs import Masked

SMALL = {name: SMALL_REPLAY[name] for name in ("hidden", "batch_size", "learning_starts")}
ONE = Box(0, 9, (1,))


def drive(agent, env, steps, seed=0):
    """The user's own loop. Returns the actions."""
    actions, (observation, info) = [], env.reset(seed=seed)
    for _ in range(steps):
        actions.append(agent.act(observation, mask=info.get("action_mask")))
        after, reward, terminated, truncated, info = env.step(actions[-1])
        ends = {"terminated": terminated, "truncated": truncated}
        mask = info.get("action_mask")
        agent.observe(observation, actions[-1], reward, after, next_mask=mask, **ends)
        agent.learn()
        observation, info = env.reset() if terminated or truncated else (after, info)
    return np.array(actions)


def agent_for(env, algo, **options):
    return Agent(algo, env.observation_space, env.action_space, **options)


def test_an_agent_learns_the_values_of_legal_actions():
    own = {"gamma": 0.5, "learning_rate": "linear(1e-2, 1e-4)", "target_update_interval": 100}
    agent = agent_for(Masked(), DQN(hidden=[32], learning_starts=100, **own), steps=6000)
    drive(agent, Masked(), 6000)
    assert agent.steps == 6000
    assert agent.q_values([3])[[0, 3]] == pytest.approx([0.5, 3.5], abs=0.3)
    assert agent.q_values([3], 3) == pytest.approx(agent.q_values([3])[3])
    assert agent.act([3], [1, 1, 0, 0], deterministic=True) in (0, 1)


@pytest.mark.parametrize("cls", [TD3, SAC])
def test_an_agent_works_in_the_environments_own_units(cls):
    env = gym.wrappers.RescaleAction(ActionReward(continuous=True), np.float32(10), np.float32(20))
    agent = agent_for(env, cls(hidden=[32], batch_size=32, learning_starts=200, learning_rate=1e-2))
    actions = drive(agent, env, 800)
    assert all(map(env.action_space.contains, actions))
    assert agent.act([0], deterministic=True) > 19
    assert agent.q_values([0], [17.5]) == pytest.approx(0.5, abs=0.15)
    assert agent.q_values([0]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("name", "algo"),
    [
        ("Taxi-v4", DQN(replay="per", n_steps=3, noisy=True, epsilon="linear(1, 0)", **SMALL)),
        ("Pendulum-v1", TD3(replay="lap", buffer_size=30, **SMALL)),
        ("Pendulum-v1", SAC(noise_repeat=100, **SMALL)),
    ],
)
def test_a_loaded_agent_goes_on_exactly_as_the_saved_one_does(name, algo, tmp_path):
    env, path = gym.make(name), tmp_path / "new folder" / "agent"
    agent = agent_for(env, algo, steps=200)
    drive(agent, env, 20)
    agent.save(path)
    drive(agent, env, 31)
    agent.save(path)
    loaded, ordinary = Agent.load(path), tmp_path / "ordinary"
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    assert np.array_equal(drive(agent, env, 60, seed=1), drive(loaded, env, 60, seed=1))
    seen = env.observation_space.sample()
    assert np.array_equal(agent.q_values(seen), loaded.q_values(seen))


def test_what_was_handed_over_is_learned_though_the_arrays_change_afterwards():
    agent = Agent(DQN(learning_rate=1e-2, n_steps=2, train_freq=1, **SMALL), ONE, Discrete(2))
    seen, action = np.zeros(1, np.float32), np.zeros((), int)
    for _ in range(600):
        seen[0], action[...] = 1, 1
        agent.observe(seen, action, 2.0, seen, terminated=True)
        seen[0], action[...] = 5, 0
        agent.learn()
    assert agent.q_values([1], 1) == pytest.approx(2, abs=0.05)


def test_no_return_spans_two_steps_that_do_not_follow_one_another():
    algo = DQN(learning_rate=1e-2, n_steps=2, train_freq=1, target_update_interval=20, **SMALL)
    agent = Agent(algo, ONE, Discrete(1))
    for _ in range(400):
        agent.observe([0], 0, 1.0, [1], terminated=False)
        agent.observe([1], 0, 0.0, [2], terminated=True)
        agent.observe([0], 0, 1.0, [1], terminated=False)  # The user gives this episode up.
        agent.observe([3], 0, 5.0, [4], terminated=True)
        agent.learn()
    assert agent.q_values([0], 0) == pytest.approx(1, abs=0.1)


def test_steps_that_never_follow_one_another_are_all_learned_from():
    algo = DQN(learning_rate=1e-2, n_steps=3, train_freq=1, gamma=0.5, **SMALL)
    agent = Agent(dataclasses.replace(algo, target_update_interval=20), ONE, Discrete(1))
    for _ in range(300):
        agent.observe([0], 0, 1.0, [2], terminated=False)
        agent.observe([4], 0, 3.0, [4], terminated=True)
        agent.observe([2], 0, 4.0, [2], terminated=True)
        agent.learn()
    assert agent.q_values([0], 0) == pytest.approx(1 + 0.5 * 4, abs=0.2)


def test_a_mask_in_the_observation_is_found(tmp_path):
    env = Masked("obs:action_mask")
    agent = agent_for(env, DQN(**SMALL))
    drive(agent, env, 40)  # Masked refuses an illegal action.
    agent.save(tmp_path)
    seen, _ = env.reset()
    assert {int(agent.act(seen)) for agent in [Agent.load(tmp_path)] * 50} == {0, 1}


def test_an_agent_says_when_its_rate_has_run_out_or_an_action_is_beyond_the_limits():
    env = ActionReward(continuous=True)
    agent = agent_for(env, TD3(learning_rate="linear(1e-2, 0)", **SMALL), steps=20)
    drive(agent, env, 20)
    with pytest.raises(UsageError, match="nothing is learned after step 20"):
        drive(agent, env, 1)
    with pytest.raises(UsageError, match="outside the action space"):
        agent.observe([0], [50.0], 0, [0], terminated=True)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda agent: agent.act([0]), "needs mask="),
        (lambda agent: agent.act([0], [0, 0]), "allows no action"),
        (lambda agent: agent.act([0, 0], [1, 1]), r"has shape \(2,\)"),
        (lambda agent: agent.observe([0], 0, 1, [0], terminated=False), "needs next_mask="),
        (lambda agent: agent.observe([0], 2, 1, [0], terminated=True), "outside the action space"),
        (lambda agent: agent.observe([0], 0, np.nan, [0], terminated=True), "reward is nan"),
        (lambda agent: agent.observe([0], 0, 1, [np.inf], terminated=True), "is inf"),
        (lambda _: Agent(hotlap.PPO(), ONE, Discrete(2)), "Use DQN, TD3 or SAC"),
        (lambda _: Agent("td3", ONE, Discrete(2)), "needs continuous actions"),
        (lambda _: Agent.load("nowhere"), "not a whole saved agent"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_kept_of_it(call, says):
    agent = Agent(DQN(**SMALL), ONE, Discrete(2))
    agent.act([0], mask=[1, 0])
    with pytest.raises(UsageError, match=says):
        call(agent)
    assert agent.steps == 0


def test_saving_overwrites_nothing_but_an_earlier_save_and_a_cut_file_is_refused(tmp_path):
    agent, notes = Agent(DQN(**SMALL), ONE, Discrete(2)), tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(UsageError, match="not a saved agent"):
        agent.save(notes)
    assert notes.read_text() == "mine"
    agent.save(tmp_path)
    file = tmp_path / "agent.safetensors"
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UsageError, match="not a whole saved agent"):
        Agent.load(tmp_path)


def test_noise_for_one_call_stands_in_for_the_algorithms_own():
    td3, dqn = Agent(TD3(**SMALL), ONE, Box(-10, 10, (1,))), Agent(DQN(**SMALL), ONE, Discrete(9))
    assert td3.act([1], noise=0) == td3.act([1], deterministic=True)
    assert np.std([td3.act([1], noise=0.01) for _ in range(400)]) == pytest.approx(0.1, rel=0.15)
    assert {dqn.act([1], noise=0) for _ in range(50)} == {dqn.act([1], deterministic=True)}
    assert {dqn.act([1], [1, 1] + [0] * 7, noise=1) for _ in range(50)} == {0, 1}
    for call, says in {
        lambda: dqn.act([1], [1] * 9, noise=2): "epsilon must be at most 1",
        lambda: td3.act([1], noise="linear(1, 0)"): "must be a .*number",
        lambda: td3.act([1], noise=1, deterministic=True): "no effect",
        lambda: Agent(SAC(**SMALL), ONE, ONE).act([1], noise=1): "SAC .* takes no noise",
        lambda: td3.learn(learning_rate=0): "above 0",
        lambda: td3.learn(batch_size=0): "at least 1",
        lambda: dqn.q_values([1], both=True): "one critic",
    }.items():
        with pytest.raises(UsageError, match=says):
            call()


def test_a_rate_and_a_batch_size_for_one_call_do_what_the_settings_would():
    def values_after(algo, *calls):
        agent = Agent(algo, ONE, ONE)
        for step, own in enumerate([{}] * 16 + list(calls)):
            agent.observe([step % 9], [1], step, [2], terminated=False)
            agent.learn(**own)
        return agent.q_values([3], [1], both=True), agent

    usual, own = TD3(replay="per", **SMALL), {"learning_rate": 0.01, "batch_size": 5}
    other = dataclasses.replace(usual, **own)
    expected, agent = values_after(other, {}, {}, {})
    assert np.array_equal(values_after(usual, own, own, own)[0], expected)
    assert (expected.shape, expected.min()) == ((2,), agent.q_values([3], [1]))
    assert expected[0] != expected[1]
    back = {"learning_rate": usual.learning_rate, "batch_size": 8}
    assert np.array_equal(values_after(usual, own, {})[0], values_after(other, {}, back)[0])


def test_an_agent_that_picks_obeys_a_mask_in_the_observation_and_does_not_read_it():
    spaces = gym.spaces
    seen = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(0, 1, (1,))), action_mask=spaces.MultiBinary(3)
    )
    agent = hotlap.Agent(hotlap.DQN(hidden=[8]), seen, spaces.Discrete(3), picks="jobs")
    first, last = (
        {"jobs": [[0.1], [0.5], [0.9]], "action_mask": x} for x in np.eye(3, dtype=int)[::2]
    )
    assert [agent.act(x, deterministic=True) for x in (first, last)] == [0, 2]
    assert np.array_equal(agent.q_values(first), agent.q_values(last))


@pytest.mark.parametrize(
    ("name", "algo"), [("CartPole-v1", DQN(**SMALL)), ("Pendulum-v1", TD3(**SMALL))]
)
def test_an_agents_policy_is_a_copy_and_its_file_gives_the_same(name, algo, tmp_path, monkeypatch):
    env, file = gym.make(name), tmp_path / "agent.safetensors"
    drive(agent := agent_for(env, algo), env, 30)
    agent.save(tmp_path)
    seen, policy = env.reset(seed=1)[0], agent.policy
    action, value = agent.act(seen, deterministic=True), np.max(agent.q_values(seen))
    returns = hotlap.evaluate(agent, name, episodes=2).returns
    drive(agent, env, 30)
    assert agent.policy.value(seen) != pytest.approx(value)
    monkeypatch.setattr("hotlap.roles.replay_buffer.ReplayBuffer.__init__", None)
    for each in (policy, hotlap.load(file)):
        assert each.spec.mask is None
        assert each.act(seen) == pytest.approx(action)
        assert each.value(seen) == pytest.approx(value)
    assert hotlap.evaluate(file, name, episodes=2, baseline=policy).difference.mean == 0
    assert hotlap.evaluate(file, name, episodes=2).returns == returns
    for words, call in {
        "Name an environment": lambda: hotlap.evaluate(file),
        "Name an environment to": lambda: hotlap.play(file, video=tmp_path / "a.gif"),
        "Leave out checkpoint": lambda: hotlap.load(file, "best"),
        "Did you mean .*agent.safetensors": lambda: hotlap.load(tmp_path),
        "not a whole saved agent": lambda: hotlap.load(__file__),
    }.items():
        with pytest.raises(UsageError, match=words):
            call()


def test_an_agents_policy_finds_masks_wherever_an_environment_gives_them(tmp_path):
    drive(agent := agent_for(Masked(), DQN(**SMALL)), Masked(), 5)
    agent.save(file := tmp_path / "argument")
    with pytest.raises(UsageError, match="Pass mask= with the environment's action mask"):
        agent.policy.act([0])
    for place in ("action_mask", "legal_action_mask", "method"):  # Each refuses an illegal action.
        assert hotlap.evaluate(file, Masked, env_args={"place": place}).lengths == [5] * 20
    with pytest.raises(UsageError, match="gives no action mask"):
        hotlap.evaluate(agent, Masked, env_args={"place": "elsewhere"})

    env = Masked("obs:mask")
    drive(agent := agent_for(env, DQN(**SMALL)), env, 5)
    agent.save(file := tmp_path / "key")
    assert hotlap.load(file).act({"x": [0], "mask": [0, 0, 1, 0]}) == 2
    assert hotlap.evaluate(agent, Masked, env_args={"place": "obs:mask"}).lengths == [5] * 20
