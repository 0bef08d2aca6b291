import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import hotlap
from hotlap.games import scheduling

ID = "hotlap/JobScheduling-v0"


def test_it_follows_the_gymnasium_api():
    check_env(scheduling.JobScheduling(types=1), skip_render_check=True)
    assert gym.make(ID).action_space.n == 30


def test_only_some_machines_run_each_type_and_the_others_refuse_it():
    env = scheduling.JobScheduling()
    _, info = env.reset(seed=0)
    assert env.can_run.any(1).all()
    assert not env.can_run.all(1).any()
    with pytest.raises(ValueError, match="cannot run"):
        env.step(info["action_mask"].argmin())


def test_a_job_earns_1_by_its_deadline_and_costs_its_lateness_after():
    env, rewards = scheduling.JobScheduling(), set()
    (seen, info), cut = env.reset(seed=0), False
    while not cut:
        machine = scheduling.first_free(seen, info["action_mask"])
        ends = seen["backlog"][machine] + seen["size"][0] / env.speed[seen["type"], machine]
        late = ends - seen["deadline"][0]
        seen, reward, _, cut, info = env.step(machine)
        assert reward == pytest.approx(1 if late <= 0 else -min(late, 1), abs=1e-5)
        assert seen in env.observation_space
        rewards.add(np.sign(reward))
    assert rewards == {-1, 1}


def test_the_first_free_machine_beats_a_random_legal_one():
    baseline = "hotlap.games.scheduling:random_legal"
    scores = hotlap.evaluate(scheduling.first_free, ID, episodes=5, baseline=baseline)
    assert scores.difference.low > 50
