import equinox as eqx
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from scipy import stats

from hotlap import SAC, TD3, UsageError
from hotlap.algos import td3
from hotlap.algos.off_policy import Batch
from hotlap.nets.distributions import SquashedGaussian
from hotlap.replay.layout import Transitions

from helpers import opened, rows, train_from_replay
from toy_envs import AnySpaces

UNEVEN = Box(np.float32([0, -0.1]), np.float32([5, 0.1]))
RATES = {"learning_rate": 0.1}


def started(algo):
    """A state and a batch of four transitions, with reward 1 and discount 0.5."""
    rng, spec = np.random.default_rng(0), opened(AnySpaces, args={"actions": UNEVEN}).spec
    model, seen = algo.build(spec, rng, None), (rng.standard_normal((4, 2), np.float32),)
    steps = Transitions(seen, spec.actions.zeros(4), np.ones(4), np.full(4, 0.5), seen, None)
    return algo.init(model, 1), Batch(steps, None, algo.update_noise(rng, model, 1)[0])


def constant(critics, *values):
    flat = jax.tree.map(np.zeros_like, critics)
    biases = [np.float32([value]) for value in values]
    return eqx.tree_at(lambda pair: [c.head.bias for c in pair], flat, biases)


def with_critics(model, *values):
    networks = model.networks
    return model._replace(networks=networks._replace(critic=constant(networks.critic, *values)))


def equal(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


@pytest.mark.parametrize("values", [(4, 10), (10, 4)])
def test_td3s_target_takes_the_lower_critic_and_the_error_is_the_larger(values):
    algo = TD3(hidden=[3], batch_size=4)
    state, batch = started(algo)
    state = state._replace(
        model=with_critics(state.model, 2, -1),
        extra=state.extra._replace(target=with_critics(state.model, *values).networks),
    )
    learned = jax.jit(algo.gradients)(state, batch, RATES)
    assert learned.errors.tolist() == [1 + 0.5 * 4 + 1] * 4
    assert learned.metrics["value_loss"] == 1**2 + 4**2
    adjusted = TD3(hidden=[3], batch_size=4, replay="lap").gradients(state, batch, RATES)
    assert adjusted.metrics["value_loss"] == (1 - 0.5) + (4 - 0.5)


def test_sacs_target_is_the_lower_critic_less_the_weighted_log_probability():
    algo = SAC(hidden=[3], batch_size=4, ent_coef=0.25)
    state, batch = started(algo)
    actor, critics = state.model.networks
    state = state._replace(
        model=with_critics(state.model, 0, 0),
        extra=state.extra._replace(target=constant(critics, 10, 4)),
    )
    policy = SquashedGaussian.of(actor(batch.transitions.next_observation))
    expected = 1 + 0.5 * (4 - 0.25 * policy.sample(batch.noise[0])[1])
    errors = jax.jit(algo.gradients)(state, batch, RATES).errors
    np.testing.assert_allclose(errors, expected, rtol=1e-5)


@pytest.mark.parametrize("cls", [TD3, SAC])
def test_the_actor_moves_once_in_policy_delay_steps_and_with_it_td3s_targets(cls):
    algo = cls(hidden=[3], batch_size=4, policy_delay=3)
    state, batch = started(algo)
    step = jax.jit(lambda s: algo.apply(s, algo.gradients(s, batch, RATES).grads, RATES))
    for count in range(1, 7):
        before, state = state, step(state)
        assert not equal(before.model.networks.critic, state.model.networks.critic)
        assert equal(before.model.networks.actor, state.model.networks.actor) == bool(count % 3)
        assert equal(before.extra.target, state.extra.target) == bool(count % 3 and cls is TD3)


def test_batch_norm_gives_a_state_and_its_successor_the_same_statistics():
    algo = SAC(hidden=[3], batch_size=4, batch_norm=True)
    state, batch = started(algo)
    seen, later = (np.full((4, 2), x, np.float32) for x in (1, 3))
    batch = batch._replace(transitions=batch.transitions._replace(observation=(seen,)))
    batch = batch._replace(transitions=batch.transitions._replace(next_observation=(later,)))
    reads_one = np.outer([1, 0, 0, 0], [1, 1, 1]).astype(np.float32)
    state = eqx.tree_at(
        lambda x: x.model.networks.critic[0].torso.hidden.layers[0].weight, state, reads_one
    )
    critics = jax.jit(algo.gradients)(state, batch, RATES).grads.critic
    mean, deviation, _ = critics[0].torso.hidden.norms[0].running
    assert (mean.tolist(), deviation.tolist()) == ([2] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"atoms": 11, "norm_reward": False}, "need norm_reward=true"),
        ({"batch_norm": True, "batch_size": 1}, "at least 2"),
        ({"entropy_per_dimension": 0, "target_entropy": 1}, "no effect"),
    ],
)
def test_settings_that_cannot_go_together_are_refused(settings, says):
    with pytest.raises(UsageError, match=says):
        SAC(**settings).fit(opened("Pendulum-v1").spec, 1, set(settings))


def test_smoothing_is_clipped_and_then_kept_within_the_limits():
    action, normal = np.float32([0, 0, 0.9]), np.float32([1, -9, 9])
    smoothed = td3.smoothed_action(action, normal=normal, scale=0.2, clip=0.5)
    assert smoothed.tolist() == pytest.approx([0.2, -0.5, 1])


def test_a_squashed_gaussians_density_allows_for_the_squashing():
    policy = SquashedGaussian(np.float32([[0.5], [40]]), np.float32([[-1], [0]]))
    action, log_prob = policy.sample(np.float32([[0.7], [0]]))
    x = 0.5 + 0.7 / np.e
    expected = stats.norm(0.5, 1 / np.e).pdf(x) / (1 - np.tanh(x) ** 2)
    assert (action[0, 0], np.exp(log_prob[0])) == pytest.approx((np.tanh(x), expected))
    assert np.isfinite(log_prob[1])


def test_sacs_temperature_brings_the_entropy_to_its_target(out):
    options = {"steps": 1500, "train_freq": 1, "learning_rate": "linear(2e-2, 2e-3)"}
    probe, args = "hotlap.testing:ActionReward", {"continuous": True}
    train_from_replay(probe, out, "sac", env_args=args, target_entropy=-2, **options)
    assert np.mean([row["train/entropy"] for row in rows(out)[-20:]]) == pytest.approx(-2, abs=0.2)


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_each_dimension_has_its_own_scale_in_warm_up_and_in_noise(algo, out):
    taken = []

    class Notes(AnySpaces):
        def step(self, action):
            taken.append(action.copy())
            return super().step(action)

    options = {"steps": 2000, "learning_starts": 1000, "learning_rate": 1e-9, "eval_episodes": 0}
    train_from_replay(lambda: Notes(Box(0, 0, (1,)), UNEVEN), out, algo, train_freq=100, **options)
    shares = (np.array(taken) - [2.5, 0]) / [2.5, 0.1]
    np.testing.assert_allclose(shares[:1000].std(0), 3**-0.5, rtol=0.1)
    np.testing.assert_allclose(shares[1000:].std(0), 0.1 if algo == "td3" else 0.6, rtol=0.3)
