import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import hotlap
from hotlap import PQN, UsageError
from hotlap.core.settings import declared

from helpers import opened, rollouts, same_weights, train, weights
from toy_envs import AnySpaces, Film, Masked

VALUES = np.float32([1, 2, 4, 8])


def targets(env, steps):
    """The actions and targets of a rollout, where each action has one value in every state."""
    with opened(env) as envs:
        algo = PQN(n_steps=steps, gamma=0.5, q_lambda=0.5, norm_reward=False, epsilon=0)
        algo = algo.fit(envs.spec, 1, set())
        model = algo.build(envs.spec, np.random.default_rng(0), None)
        head = model.networks.actor.head.linear
        head.weight[...], head.bias[...] = 0, VALUES
        rollout = next(rollouts(algo, model, envs, {"epsilon": 0.0}))
    samples = jax.jit(lambda *x: algo.prepare(*x)[0])(algo.init(model, 1), rollout)
    valid = np.asarray(samples.valid)
    return samples.action[valid, 0].tolist(), samples.value_target[valid].tolist()


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("truncate", "expected"),
    [
        # The best legal values are 2, 4, 8, 8, 2 and then 4. The reward is the action.
        # G = reward + (best value + next G) / 4, and at a cut G = reward + best value / 2.
        (False, [3.37109375, 5.484375, 5.9375, 3.75, 1.0]),
        (True, [3.37890625, 5.515625, 6.0625, 4.25, 3.0]),
    ],
)
def test_the_target_mixes_rewards_with_the_best_legal_values(truncate, expected, mode):
    def vector():
        return SyncVectorEnv([lambda: Masked(truncate=truncate)], autoreset_mode=mode)

    actions, found = targets(vector if mode else lambda: Masked(truncate=truncate), 7)
    assert actions[:5] == [1, 2, 3, 3, 1]
    assert found[:5] == pytest.approx(expected)


def test_a_rollouts_end_bootstraps_from_the_next_states_legal_actions():
    assert targets(Masked, 1) == ([1], [1 + 4 / 2])


OTHER_VALUES = {
    "policy_lag": 1,
    "noise_repeat": 8,
    "exploration_bonus": 0.1,
    **{"learning_rate": 0.1, "n_steps": 8, "gamma": 0.5, "q_lambda": 0.1, "epsilon": 0.5},
    **{"batch_size": 8, "n_epochs": 3, "max_grad_norm": 1e-4, "hidden": [5], "recurrent": "gru"},
    **{"norm_obs": False, "norm_reward": False, "activation_fn": "tanh", "previous_action": True},
}
FOR_MEMORY_OR_IMAGES = {"recurrent_size", "sequence_length", "cnn"}
FOR_MEMORY_OR_IMAGES |= {"norm_images", "subtract_background"}
TESTED_APART = {"norm_obs_keys", "imitation", "sparse_rewards"}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return weights(train(Masked, tmp_path_factory.mktemp("plain"), "pqn", eval_episodes=0))


@pytest.mark.parametrize("name", sorted(declared(PQN).keys() - FOR_MEMORY_OR_IMAGES - TESTED_APART))
def test_every_setting_changes_the_run_and_no_action_is_illegal(name, plain, out):
    changed = train(Masked, out, "pqn", eval_episodes=0, **{name: OTHER_VALUES[name]})
    assert not same_weights(plain, weights(changed))


def test_it_learns_the_values_of_pictures_that_differ_only_in_brightness(out):
    options = {"cnn": "small", "gamma": 1, "steps": 1600, "batch_size": 8, "eval_every": 0}
    policy = hotlap.load(train(Film, out, "pqn", **options), "last")
    values = [policy.value(np.full((37, 41, 3), shade, np.uint8)) for shade in (0, 45, 85)]
    assert values == pytest.approx([1 + 2 + 3, 2 + 3, 3], abs=0.4)


@pytest.mark.parametrize("actions", [Box(-1, 1), MultiDiscrete([99, 99])])
def test_other_actions_are_refused(actions, out):
    with pytest.raises(UsageError, match=r"PQN .* choices.*ppo"):
        train(lambda: AnySpaces(actions=actions), out, "pqn")
