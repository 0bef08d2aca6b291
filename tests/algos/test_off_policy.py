"""What DQN, TD3 and SAC have in common."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from hotlap import DQN, SAC, TD3, RunError, UsageError
from hotlap.algos.off_policy import OffPolicy
from hotlap.core import machine
from hotlap.core.settings import declared

from helpers import config_of, rows, same_weights, train_from_replay, weights
from toy_envs import AnySpaces, Counter, Guess

OTHER_VALUES = {
    "learning_rate": 0.02,
    "critic_learning_rate": 0.02,
    "gamma": 0.5,
    "n_steps": 2,
    "buffer_size": 10,
    "learning_starts": 24,
    "batch_size": 5,
    "train_freq": 2,
    "gradient_steps": 2,
    "tau": 0.5,
    "replay": "lap",
    "priority_alpha": 1,
    "priority_beta": 0,
    "max_grad_norm": 1e-3,
    "adam_epsilon": 1,
    "hidden": [4],
    "critic_hidden": [4],
    "activation_fn": "tanh",
    "target_update_interval": 8,
    "epsilon": 1,
    "noise_repeat": 8,
    "exploring_share": 0,
    "highest_epsilon": 0,
    "double": False,
    "dueling": True,
    "noisy": True,
    "td_loss": "mse",
    "policy_delay": 3,
    "action_noise": 0.5,
    "target_policy_noise": 0.01,
    "target_noise_clip": 0.01,
    "ent_coef": 0.1,
    "target_entropy": 5,
    "entropy_per_dimension": 5,
    "ent_coef_init": 0.1,
    "clipped_double_q": 0.5,
    "batch_norm": True,
    "norm_reward": True,
    "atoms": 11,
    "layer_norm": True,
    "quantiles": 4,
    "munchausen": 0.9,
}
# The rest are read by code that all three share, so DQN stands for them.
OWN = {"learning_rate", "tau", "max_grad_norm", "priority_beta"}
SETTINGS = [
    (cls.name, name)
    for cls in (DQN, TD3, SAC)
    for name in declared(cls)
    # The tests of asl, structured spaces, imitation, Munchausen targets and hindsight cover these.
    if name not in ("cnn", "norm_obs", "norm_obs_keys", "imitation", "temperature", "her")
    if cls is DQN or name in OWN or name not in declared(OffPolicy)
]


def short(algo, out, **changes):
    env = "Taxi-v4" if algo == "dqn" else "Pendulum-v1"
    own = {"target_update_interval": 32, "exploring_share": 1, "envs": 4} if algo == "dqn" else {}
    options = {"replay": "per", "learning_rate": 0.05, "eval_episodes": 0, **own}
    return weights(train_from_replay(env, out, algo, **options | changes))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    runs = {}
    return lambda algo: (
        runs.get(algo) or runs.setdefault(algo, short(algo, tmp_path_factory.mktemp(algo)))
    )


@pytest.mark.parametrize(("algo", "name"), SETTINGS)
def test_every_setting_changes_the_run(algo, name, plain, out):
    assert not same_weights(plain(algo), short(algo, out, **{name: OTHER_VALUES[name]}))


@pytest.mark.parametrize("algo", ["dqn", "td3", "sac"])
def test_the_same_seed_gives_the_same_weights(algo, plain, out):
    assert same_weights(plain(algo), short(algo, out))


@pytest.mark.parametrize(("envs", "train_freq", "each"), [(1, 4, 1), (8, 2, 1), (3, 4, 2)])
def test_gradient_steps_follow_the_steps_of_all_environments(envs, train_freq, each, out):
    options = {"envs": envs, "train_freq": train_freq, "gradient_steps": each}
    run = train_from_replay(Counter, out, "dqn", steps=96, learning_starts=24, **options)
    assert (run.steps, run.updates) == (96, 72 // train_freq * each)


def test_loss_adjusted_replay_has_no_priority_below_1_where_the_huber_loss_is_square():
    errors = np.float32([0.5, -32])
    assert TD3(replay="lap").priorities(errors).tolist() == pytest.approx([1, 4])
    assert TD3(replay="per").priorities(errors).tolist() == pytest.approx([0.5**0.6, 8], rel=1e-5)


def test_importance_weights_are_annealed_over_the_run(out):
    train_from_replay(Counter, out, "dqn", replay="per")
    betas = [row["train/priority_beta"] for row in rows(out)]
    assert betas == sorted(betas)
    assert (betas[0], betas[-1]) == pytest.approx((0.4, 1), abs=0.04)


@pytest.mark.parametrize(
    ("algo", "actions", "options", "says"),
    [
        ("td3", Discrete(3), {}, "needs continuous actions.*dqn or ppo"),
        ("sac", Box(np.float32([0, -np.inf]), 1), {}, "dimension 1 .* unbounded.*--algo ppo"),
        ("dqn", Box(-1, 1), {}, "discrete choices.*sac, td3 or ppo"),
        ("dqn", MultiDiscrete([99, 99]), {}, "every combination.*--algo ppo"),
        ("dqn", Discrete(2), {"priority_alpha": 0.5}, "no effect with replay=uniform"),
        ("td3", Box(-1, 1), {"replay": "lap", "priority_beta": 1}, "without replay=per"),
        ("sac", Box(-1, 1), {"ent_coef": 0.1, "target_entropy": 0}, "no effect"),
        ("dqn", Discrete(2), {"learning_starts": 64}, "nothing would be learned"),
        ("dqn", Discrete(2), {"buffer_size": 10**13}, "buffer_size=[0-9]+ or less"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(algo, actions, options, says, out):
    with pytest.raises(UsageError, match=says):
        train_from_replay(lambda: AnySpaces(None, actions), out, algo, **options)
    assert not out.exists()


def test_a_replay_beyond_the_free_memory_is_refused_with_a_size_that_fits(monkeypatch, out):
    monkeypatch.setattr(machine, "usable_memory", lambda: 400_000_000)
    with pytest.raises(UsageError, match=r"needs 2\.00 GB") as refusal:
        train_from_replay(Counter, out, "dqn", buffer_size="100M")
    fits = re.search(r"buffer_size=(\d+)", str(refusal.value))[1]
    assert config_of(train_from_replay(Counter, out, "dqn", buffer_size=fits))["buffer_size"] > 1e6


@pytest.mark.parametrize(("algo", "actions"), [("dqn", Discrete(3, start=-1)), ("sac", Box(0, 2))])
def test_nested_observations_with_an_image_train(algo, actions, out):
    space = Dict(picture=Box(0, 255, (3, 36, 36), np.uint8), kind=Discrete(3), x=Box(0, 1, (2,)))
    options = {"buffer_size": 100, "steps": 24, "eval_episodes": 1}
    run = train_from_replay(lambda: AnySpaces(space, actions), out, algo, **options)
    assert (run.updates, run.eval_mean) == (2, 4)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_loss_that_is_not_finite_stops_the_run(out):
    with pytest.raises(RunError, match="diverged at step 20"):
        train_from_replay(Guess, out, "dqn", replay="per", n_steps=5, env_args={"offset": 2e38})
