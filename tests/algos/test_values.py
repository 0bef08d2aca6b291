"""The forms of a value, batch normalisation, and the size of returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hotlap.algos import losses
from hotlap.algos.off_policy import Batch
from hotlap.algos.optimiser import Adam
from hotlap.nets.batch_norm import BatchNorm, training
from hotlap.nets.layers import Layers
from hotlap.nets.statistics import Moments, ReturnSize
from hotlap.replay.layout import Transitions


def batch_of(reward, discount, weight=None):
    steps = Transitions(None, None, np.float32(reward), np.float32(discount), None, None)
    return Batch(steps, weight, None)


def test_importance_weights_apply_to_each_sample_before_the_mean():
    batch, zeros = batch_of([1, 3], [0, 0], np.float32([1, 0.1])), np.zeros((2, 1), np.float32)
    loss, grads = jax.value_and_grad(lambda q: batch.td_loss(losses.Scalar(False), q, zeros)[0])(
        zeros
    )
    assert (loss, *grads[:, 0]) == pytest.approx([(1 + 0.9) / 2, -1, -0.3])


def test_a_terminal_state_adds_nothing_whatever_its_values():
    later = np.float32([[9], [9]])
    loss, (_, errors) = batch_of([0.5, -32], [0, 0]).td_loss(losses.Scalar(True), 0 * later, later)
    assert (loss, errors.tolist()) == ((0.125 + 31.5) / 2, [0.5, -32])


def test_a_return_is_shared_by_the_atoms_beside_it_and_one_beyond_them_goes_to_the_last():
    shares = losses.Atoms(3).project(np.float32([[-9, 0, 1]]), np.float32([[0.2, 0.3, 0.5]]))
    assert shares[0].tolist() == pytest.approx([0.2, 0.3 + 0.5 * 0.8, 0.5 * 0.2])


def test_atoms_learn_the_shifted_and_shrunk_distribution_by_cross_entropy():
    outputs, later = np.log(np.float32([[[0.25, 0.5, 0.25]], [[0.2, 0.2, 0.6]]]))
    loss, (q, error) = batch_of([1], [0.5]).td_loss(losses.Atoms(3), outputs, later, bonus=1)
    # The atoms -5, 0 and 5 go to -1, 1.5 and 4. That leaves 0.04, 0.42 and 0.54 on them.
    assert loss == pytest.approx(0.42 * np.log(2) + 0.58 * np.log(4))
    assert (q[0], error[0]) == pytest.approx((0, 1 + 0.5 * (2 + 1)), abs=1e-6)


def test_a_quantile_is_charged_by_its_level_for_being_low_and_by_the_rest_for_being_high():
    outputs, later = np.float32([[[0, 3]], [[-1, 6]]])
    loss, (q, error) = batch_of([1], [0.5]).td_loss(losses.Quantiles(2), outputs, later)
    # The targets are 0.5 and 4, and the levels a quarter and three quarters.
    assert loss == (0.25 * (0.125 + 3.5) + 0.25 * 2 + 0.75 * 0.5) / 4
    assert (q[0], error[0]) == (1.5, 2.25 - 1.5)


def test_batch_norm_uses_the_batch_in_training_and_else_its_running_statistics():
    running = Moments(*np.float32([1, 0.999**0.5, 1]))
    layer, x = BatchNorm(np.float32([2]), np.float32([10]), running), np.float32([[0], [20]])
    assert training(layer)(x)[:, 0].tolist() == pytest.approx([8, 12], rel=1e-5)
    assert layer(x)[:, 0].tolist() == pytest.approx([8, 48])


def test_batch_norms_gradient_is_that_of_its_formula():
    x, weight, (gain, shift, *_) = np.random.default_rng(0).normal(size=(3, 4, 3)).astype("f")

    def own(x, gain, shift):
        return (training(BatchNorm(gain, shift, Moments.of_nothing((3,))))(x) * weight).sum()

    def plain(x, gain, shift):
        return (((x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-3) * gain + shift) * weight).sum()

    found, expected = (jax.jit(jax.grad(f, (0, 1, 2)))(x, gain, shift) for f in (own, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize(("before", "share"), [(0, 1), (1, 0.5), (1e6, 0.01)])
def test_a_step_moves_the_running_statistics_and_leaves_weights_of_length_1(before, share):
    @jax.jit
    def stepped(net):
        grads = jax.grad(lambda net: training(net)(x, None)[0].sum())(net)
        return Adam().step(net, grads, Adam().init(net), 0.5)[0]

    x = np.float32([[1, 2], [3, 0], [0, 7]])
    net = Layers(np.random.default_rng(0), (2, 3), "tanh", None, False, False, batch_norm=True)
    net.norms[0].running.samples[...] = before
    old, new = net.layers[0].weight, stepped(net)
    np.testing.assert_allclose(new.norms[0].running.mean, share * (x @ old).mean(0), rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm([old, new.layers[0].weight], axis=1), 1, rtol=1e-5)
    assert not np.allclose(old, new.layers[0].weight, atol=0.01)


@pytest.mark.parametrize(
    ("reward", "discount", "size"),
    [
        ([1, -7], [0.9, 0.9], 5 * 10),
        ([1, -7], [0.8, 0], 5 / 0.6),
        ([2, 2], [1, 1], 2 * 1000),
        ([0, 0], [0, 0], 1),
        ([0] * 99 + [-10], [0] * 100, 10 / 2),
    ],
)
def test_the_size_of_returns_is_a_rewards_times_the_steps_that_count(reward, discount, size):
    seen = ReturnSize.of_nothing().having_seen(np.float32(reward), np.float32(discount))
    assert seen.root_mean_square == pytest.approx(size, rel=1e-5)


@pytest.mark.parametrize(("zeros", "size"), [(3, 3), (99_999, 6 / 100)])
def test_the_size_of_rewards_is_at_least_a_hundredth_of_the_largest(zeros, size):
    reward = np.float32([0] * zeros + [-6])
    seen = ReturnSize.of_nothing(discounted=False).having_seen(reward, reward)
    assert seen.root_mean_square == pytest.approx(size, rel=1e-5)
