import dataclasses

import gymnasium as gym
import numpy as np
import pytest

import hotlap
from hotlap import PPO
from hotlap.core.settings import declared
from hotlap.testing import ActionAndObservationReward

from helpers import rows, same_weights, train, weights
from toy_envs import Doors, Guess, Masked

OTHER_VALUES = {
    "policy_lag": 1,
    "learning_rate": 0.02,
    "critic_learning_rate": 0.02,
    "n_steps": 32,
    "gamma": 0.5,
    "gae_lambda": 0.5,
    "ent_coef": 0.1,
    "vf_coef": 0.01,
    "max_grad_norm": None,
    "normalize_advantage": False,
    "norm_obs": False,
    "norm_reward": False,
    "hidden": [8],
    "critic_hidden": [8],
    "activation_fn": "elu",
    "shared": True,
    "log_std_init": -2,
    "batch_size": 10,
    "n_epochs": 3,
    "clip_range": 1e-3,
    "target_kl": 1e-9,
    "recurrent": "gru",
    "previous_action": True,
    "noisy": True,
    "noise_repeat": 8,
    "exploration_bonus": 0.1,
}


def pendulum(out, **changes):
    return train("Pendulum-v1", out, **{"learning_rate": 0.01, "eval_episodes": 0} | changes)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return pendulum(tmp_path_factory.mktemp("plain"), threads=1)


FOR_MEMORY_OR_IMAGES = {"recurrent_size", "sequence_length", "cnn"}
FOR_MEMORY_OR_IMAGES |= {"norm_images", "subtract_background"}
TESTED_APART = {"norm_obs_keys", "imitation", "sparse_rewards", "sparse_noise_repeat"}


@pytest.mark.parametrize("name", sorted(declared(PPO).keys() - FOR_MEMORY_OR_IMAGES - TESTED_APART))
def test_every_setting_changes_the_run(name, plain, out):
    changed = pendulum(out, threads=1, **{name: OTHER_VALUES[name]})
    assert not same_weights(weights(plain), weights(changed))


@pytest.mark.parametrize(("sparse", "scale"), [(True, 50), (False, 25)])
def test_a_rare_reward_is_scaled_by_its_own_size(sparse, scale, out):
    def rare():
        env = Doors()
        return gym.wrappers.TransformReward(env, lambda _: 50 * (env.steps == 4))

    train(rare, out, sparse_rewards=sparse, eval_episodes=0)
    assert hotlap.load(out)._model.reward_scale == pytest.approx(scale)


def test_training_the_critic_on_its_own_thread_changes_nothing(plain, out):
    together, apart = weights(plain), weights(pendulum(out, threads=2))
    for name, array in together.items():
        np.testing.assert_allclose(apart[name], array, atol=1e-5, err_msg=name)
    assert rows(out)[-1].keys() == rows(plain)[-1].keys()


def test_the_critics_rate_is_the_critics_alone(tmp_path):
    first, second = (
        weights(pendulum(tmp_path / str(rate), steps=32, critic_learning_rate=rate))
        for rate in (0.01, 0.02)
    )
    moved = {name for name in first if not np.array_equal(first[name], second[name])}
    assert moved == {name for name in first if name.startswith("networks.critic")}


def test_a_large_kl_ends_the_update_before_that_step(out):
    # The first minibatch of each of the two rollouts has a KL of 0.
    assert pendulum(out, threads=1, target_kl=1e-9).updates == 2


def test_each_epoch_uses_each_sample_once():
    minibatches = PPO(n_steps=5, batch_size=4, n_epochs=3).minibatches(np.random.default_rng(0), 2)
    epochs = minibatches.reshape(3, 12)
    assert minibatches.shape == (9, 4)
    assert np.sort(epochs).tolist() == 3 * [[-1, -1, *range(10)]]
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_ppo_learns_the_best_legal_actions_and_never_takes_another(out):
    run = train(Masked, out, steps=10_000, learning_rate=3e-3, ent_coef=0.1)
    assert run.eval_mean == 1 + 2 + 3 + 3 + 1


def test_observations_near_1000_are_learned_and_the_loaded_policy_acts_as_the_saved(out):
    args = {"centre": 1000.0}
    run = train(Guess, out, steps=4096, learning_rate=3e-3, env_args=args, eval_episodes=20)
    policy = hotlap.load(out, "last")
    assert run.eval_mean == hotlap.evaluate(policy, Guess, env_args=args).mean == 5
    assert weights(out)["normaliser.moments.0.samples"] == run.steps


def test_steps_that_only_reset_are_not_learned_from_or_counted(out):
    def vector():
        return gym.vector.SyncVectorEnv([ActionAndObservationReward] * 2)

    run = train(vector, out, steps=3000, learning_rate=3e-3)
    assert run.steps == rows(out)[-1]["episodes"] == weights(out)["returns.samples"]
    assert hotlap.load(out, "last").value(np.float32([1])) == pytest.approx(1, abs=0.05)


def test_from_preset_is_what_the_name_gives(tmp_path):
    algo = dataclasses.replace(PPO.from_preset("CartPole-v1"), n_epochs=2)
    common = {"steps": 512, "eval_episodes": 0, "quiet": True}
    by_object = hotlap.train("CartPole-v1", algo, out=tmp_path / "a", **common)
    by_name = hotlap.train("CartPole-v1", "ppo", out=tmp_path / "b", n_epochs=2, **common)
    assert algo != PPO(n_epochs=2)
    assert same_weights(weights(by_object), weights(by_name))
