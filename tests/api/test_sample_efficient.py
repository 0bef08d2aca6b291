"""The preset that chooses its algorithm, and that algorithm's parts beside other features."""

import time

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from market import PICKS, Market

import hotlap
from hotlap import DQN, SAC, Agent, UsageError
from hotlap.config.plan import Request, plan_to_train
from hotlap.replay.layout import Layout
from hotlap.replay.parcels import Sender

from helpers import (
    MODERN_DQN,
    MODERN_SAC,
    config_of,
    opened,
    same_weights,
    stop_at_step,
    train_from_replay,
    weights,
)
from toy_envs import AnySpaces, Counter, Masked

PRESET = "sample-efficient"
ONE, PIXELS = Box(-1, 1, (1,)), Box(0, 255, (36, 36, 1), np.uint8)


class Screen(AnySpaces):
    def __init__(self):
        super().__init__(PIXELS, ONE)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}


@pytest.mark.parametrize(
    ("actions", "algo"),
    [
        (ONE, "sac"),
        (Discrete(3), "dqn"),
        (Dict(how=ONE, what=Discrete(2)), "ppo"),
        (Box(-np.inf, np.inf, (1,)), "ppo"),
    ],
)
def test_the_action_space_chooses_the_algorithm(actions, algo):
    plan = plan_to_train(Request(AnySpaces, preset=PRESET, env_args={"actions": actions}))
    assert plan.algo == type(plan.algo).from_preset(PRESET)
    assert (plan.algo.name, plan.preset) == (algo, PRESET)


def test_settings_are_those_of_the_chosen_algorithm_and_one_that_is_named_is_kept():
    assert plan_to_train(Request(Counter, preset=PRESET, set={"epsilon": 0.5})).algo.epsilon == 0.5
    assert plan_to_train(Request(Counter, "ppo", preset=PRESET)).algo.name == "ppo"
    with pytest.raises(UsageError, match="DQN has no setting 'atoms'"):
        plan_to_train(Request(Counter, preset=PRESET, set={"atoms": 11}))


def test_a_run_that_starts_from_one_with_the_preset_has_it_too(tmp_path):
    sizes = {"steps": 12, "learning_starts": 8, "batch_size": 4, "eval_episodes": 0, "quiet": True}
    first = hotlap.train(Counter, preset=PRESET, out=tmp_path / "first", **sizes)
    second = hotlap.train(Counter, init_from=first, out=tmp_path / "second", **sizes)
    assert config_of(second)["preset"] == PRESET


def test_looking_at_the_spaces_closes_a_copy_but_not_the_only_object():
    class Notes(Counter):
        def close(self):
            closed.append(self)

    closed, only = [], Notes()
    plan_to_train(Request(lambda: only, preset=PRESET))
    assert not closed
    plan_to_train(Request(Notes, preset=PRESET))
    assert len(closed) == 1


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Screen, {"critic_hidden": [8], "cnn": "slim"}),
        (lambda: Market(priced=False), {"replay": "per", **PICKS}),
    ],
    ids=["sac on pixels", "dqn with picks and masks"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(env, options, tmp_path):
    options = options | {"preset": PRESET, "compiler": "native", "eval_episodes": 0}
    whole = train_from_replay(env, tmp_path / "whole", None, **options)
    part = train_from_replay(env, tmp_path / "part", None, callback=stop_at_step(32), **options)
    assert (part.steps < whole.steps, config_of(whole)["preset"]) == (True, PRESET)
    assert same_weights(weights(whole), weights(hotlap.resume(part, env=env, quiet=True)))


def test_scaled_rewards_change_nothing_but_the_unit_of_values():
    def value_after_learning(reward):
        algo = SAC(hidden=[8], batch_size=8, learning_starts=8, **MODERN_SAC)
        agent = Agent(algo, ONE, ONE)
        for step in range(24):
            seen = np.float32([step / 24])
            agent.observe(seen, agent.act(seen), reward * step, seen, terminated=step % 3 == 0)
            metrics = agent.learn()
        return metrics["q"]

    assert value_after_learning(1024) == pytest.approx(1024 * value_after_learning(1), rel=1e-3)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_transition_keeps_the_mask_of_its_first_step(n_steps):
    with opened(Masked, last_masks=True) as envs:
        sender = Sender(Layout(envs.spec, masks=True), n_steps, 0.5, 1, 8)
        rng, masks = np.random.default_rng(0), {}
        for _ in range(8):
            masks[envs.observation[0].item()] = envs.mask[0].tolist()
            action = envs.spec.random(rng, envs.observation, envs.mask)
            sender.add(envs.step(envs.spec.actions.decode(action)), action)
    sent = sender.take().transitions
    assert sent.mask.tolist() == [masks[seen.item()] for seen in sent.observation[0]]
    assert sent.mask.tolist() != sent.next_mask.tolist()


def test_an_agent_with_munchausen_targets_asks_for_both_masks():
    agent, legal = Agent(DQN(hidden=[8], **MODERN_DQN), ONE, Discrete(2)), [1, 0]
    step = [0], agent.act([0], legal), 1, [0]
    agent.observe(*step, terminated=False, mask=legal, next_mask=legal)
    with pytest.raises(UsageError, match="needs mask= too"):
        agent.observe(*step, terminated=False, next_mask=legal)


def test_check_recommends_it_for_costly_steps_only(monkeypatch):
    class Slow(Counter):
        def step(self, action):
            time.sleep(0.005)
            return super().step(action)

    monkeypatch.setattr("hotlap.api.check._SECONDS", 0.2)
    assert f"ms: --preset {PRESET}" in hotlap.check(Slow).facts["advice"]
    assert "advice" not in hotlap.check(Counter).facts
