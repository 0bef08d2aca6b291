import dataclasses

import jax.numpy as jnp
import pytest

from hotlap import A3C, DQN, PPO, PQN, SAC, TD3, testing

from helpers import MODERN_DQN, MODERN_SAC, QUICK


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("probe", testing.PROBES)
def test_ppo_passes(probe, continuous):
    testing.check("ppo", probe, continuous=continuous)


def test_ppo_passes_in_workers_with_one_shared_network_and_no_normalisation():
    algo = PPO(shared=True, norm_obs=False, norm_reward=False, n_steps=32)
    testing.check(algo, testing.TimeLimit, workers=2)


@pytest.mark.parametrize("probe", testing.PROBES)
@pytest.mark.parametrize(
    ("runner", "continuous"), [("sync", False), ("sync", True), ("hogwild", False)]
)
def test_a3c_passes(probe, runner, continuous):
    testing.check(
        A3C(learning_rate="linear(1e-2, 1e-4)"), probe, continuous=continuous, runner=runner
    )


def test_a_time_limit_does_not_stop_the_bootstrap_of_whole_episodes():
    algo = A3C(whole_episodes=True, longest_episode=8, tau=0.2, learning_rate="linear(1e-2, 1e-4)")
    testing.check(algo, testing.TimeLimit, runner="sync")


@pytest.mark.parametrize("probe", testing.PROBES)
def test_pqn_passes(probe):
    testing.check(PQN(n_steps=8), probe)


@pytest.mark.parametrize("probe", testing.PROBES)
@pytest.mark.parametrize("runner", ["sync", "asl"])
@pytest.mark.parametrize(
    "algo",
    [DQN(target_update_interval=4, **QUICK), TD3(**QUICK), SAC(target_entropy=-3, **QUICK)],
    ids=lambda algo: algo.name,
)
def test_the_algorithms_with_replay_pass(algo, runner, probe):
    envs = 8 if runner == "asl" else 1
    testing.check(algo, probe, continuous=algo.name != "dqn", steps=3000, runner=runner, envs=envs)


@pytest.mark.parametrize("probe", testing.PROBES)
@pytest.mark.parametrize(
    "algo",
    [
        DQN(target_update_interval=4, **MODERN_DQN, **QUICK),
        SAC(target_entropy=-3, **MODERN_SAC, **QUICK),
    ],
    ids=lambda algo: algo.name,
)
def test_their_sample_efficient_forms_pass(algo, probe):
    testing.check(algo, probe, continuous=algo.name == "sac", steps=3000, compiler="native")


class TimeLimitTerminates(PPO):
    def prepare(self, state, rollout):
        ended = rollout.terminated | rollout.truncated
        return super().prepare(state, rollout._replace(terminated=ended))


class BootstrapsFromTheNextEpisode(PPO):
    def prepare(self, state, rollout):
        following = tuple(jnp.roll(x, -1, axis=0) for x in rollout.observation)
        return super().prepare(state, rollout._replace(next_observation=following))


class NeverTerminates(PPO):
    def prepare(self, state, rollout):
        return super().prepare(state, rollout._replace(terminated=rollout.terminated & False))


class LateRewards(PPO):
    def prepare(self, state, rollout):
        return super().prepare(state, rollout._replace(reward=jnp.roll(rollout.reward, 1, axis=0)))


class NoDiscount(PPO):
    def prepare(self, state, rollout):
        return PPO.prepare(dataclasses.replace(self, gamma=1.0), state, rollout)


class Descends(PPO):
    def policy_loss(self, log_prob, batch, rates):
        return super().policy_loss(log_prob, batch._replace(advantage=-batch.advantage), rates)


@pytest.mark.parametrize(
    ("mistake", "probe"),
    [
        (NeverTerminates, testing.ConstantReward),
        (LateRewards, testing.ObservationReward),
        (NoDiscount, testing.Discounting),
        (Descends, testing.ActionReward),
        (LateRewards, testing.ActionAndObservationReward),
        (TimeLimitTerminates, testing.TimeLimit),
        (BootstrapsFromTheNextEpisode, testing.TimeLimit),
    ],
)
def test_each_probe_catches_its_mistake(mistake, probe):
    with pytest.raises(AssertionError, match=probe.__name__):
        testing.check(mistake, probe, threads=1)
