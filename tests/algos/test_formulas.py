import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hotlap.algos import losses, ppo
from hotlap.algos.optimiser import Adam
from hotlap.nets import statistics


def column(*numbers):
    return jnp.array(numbers)[:, None]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # The errors are 1 + 0.5*20 - 10 = 1, 2 + 0.5*40 - 20 = 2 and 3 + 0.5*60 - 30 = 3.
        (False, False, [1 + 0.25 * (2 + 0.25 * 3), 2 + 0.25 * 3, 3]),
        (False, True, [1 + 0.25 * 2, 2, 3]),
        (True, False, [1 + 0.25 * -18, -18, 3]),
        (True, True, [1 + 0.25 * -18, -18, 3]),
    ],
)
def test_termination_stops_the_bootstrap_and_any_ending_cuts_the_trace(
    terminated, truncated, expected
):
    advantage = losses.generalised_advantage(
        column(1.0, 2.0, 3.0),
        value=column(10.0, 20.0, 30.0),
        next_value=column(20.0, 40.0, 60.0),
        terminated=column(False, terminated, False),
        truncated=column(False, truncated, False),
        gamma=0.5,
        gae_lambda=0.5,
    )
    assert advantage[:, 0].tolist() == expected


def test_discounted_sums_start_again_with_each_episode():
    carried, sums = losses.discounted_sums(
        jnp.array([4.0]), column(1.0, 1.0, 1.0), ended=column(False, True, False), gamma=0.5
    )
    assert (carried.tolist(), sums[:, 0].tolist()) == ([1], [3, 2.5, 1])


def test_clipping_takes_away_only_the_gain_of_moving_far():
    ratio, advantage = jnp.array([1.1, 2, 0.5, 2, 0.5]), jnp.array([1.0, 1, 1, -1, -1])
    loss = ppo.clipped_surrogate(jnp.log(ratio), advantage=advantage, clip_range=0.2)
    np.testing.assert_allclose(loss, [-1.1, -1.2, -0.5, 2, 0.8], rtol=1e-6)


def test_the_kl_estimate_averages_to_the_true_kl():
    old, new = np.array([0.2, 0.8]), np.array([0.6, 0.4])
    estimate = ppo.approximate_kl(jnp.log(new / old))
    assert float(old @ estimate) == pytest.approx(old @ np.log(old / new), rel=1e-5)


def test_samples_that_do_not_count_stay_out_of_every_average():
    x, valid = jnp.array([1.0, 3, 1000]), jnp.array([True, True, False])
    assert statistics.mean(x, valid) == 2
    assert statistics.standardise(x, valid)[:2].tolist() == [-1, 1]
    assert statistics.standardise(x, jnp.array([False, True, False]))[1] == 3
    assert statistics.explained_variance(jnp.array([1.5, 2.5, 0]), target=x, valid=valid) == 0.75


@pytest.mark.parametrize("norm", [0.5, 100.0])
def test_adam_and_its_clipping_are_those_of_optax(norm):
    ours = Adam(1e-5, norm)
    theirs = optax.chain(optax.clip_by_global_norm(norm), optax.adam(0.1, eps=1e-5))
    found = wanted = {"a": jnp.ones((2, 3)), "b": jnp.zeros(2)}
    own, other = ours.init(found), theirs.init(wanted)
    for size in 0, 3, -0.01, 1:
        grads = {"a": size * jnp.arange(6.0).reshape(2, 3), "b": jnp.full(2, size**2 / 2)}
        found, own = ours.step(found, grads, own, 0.1)
        moves, other = theirs.update(grads, other)
        wanted = optax.apply_updates(wanted, moves)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), found, wanted)


def test_huber_is_half_the_square_up_to_1_and_then_linear():
    errors = jnp.array([0, 0.5, -1, 3])
    assert losses.huber(errors).tolist() == [0, 0.125, 0.5, 2.5]
    assert jax.grad(lambda x: losses.huber(x).sum())(errors).tolist() == [0, 0.5, -1, 1]


def test_running_statistics_within_a_network_follow_the_batch_and_not_adam():
    network = {"weight": jnp.ones(2), "seen": statistics.Moments.of_nothing((2,))}
    moments = Adam().init(network)
    batch = statistics.Moments(jnp.full(2, 7.0), jnp.full(2, 3.0), jnp.float32(1))
    moved, _ = Adam().step(network, {"weight": jnp.ones(2), "seen": batch}, moments, 0.5)
    assert moments.mu.shape == (2,)
    np.testing.assert_allclose(moved["weight"], [0.5, 0.5], rtol=1e-4)
    jax.tree.map(np.testing.assert_allclose, moved["seen"], batch)
    kept, _ = Adam().step(moved, jax.tree.map(jnp.zeros_like, moved), moments, 0.5)
    jax.tree.map(np.testing.assert_array_equal, kept["seen"], moved["seen"])
