import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from hotlap.nets.distributions import Categorical, Gaussian
from hotlap.nets.images import Convolution
from hotlap.nets.statistics import Moments


@pytest.mark.parametrize(("side", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_the_matrix_form_is_a_convolution(side, stride):
    rng = np.random.default_rng(0)
    layer, x = Convolution(rng, 3, 5, side, stride), rng.random((2, 21, 26, 3), np.float32)
    kernel = layer.kernel.weight.reshape(side, side, 3, 5)
    layout = "NHWC", "HWIO", "NHWC"
    plain = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, layout)
    np.testing.assert_allclose(layer(jnp.asarray(x)), plain, atol=1e-5)


def test_running_moments_match_all_the_valid_samples_far_from_zero():
    rng = np.random.default_rng(0)
    x = (1000 + rng.standard_normal((40, 50, 2)) * [0.01, 3]).astype(np.float32)
    valid = rng.random((40, 50)) < 0.8
    valid[3] = False
    moments = Moments.of_nothing((2,))
    for batch in zip(x, valid, strict=True):
        moments = jax.jit(lambda old, *new: old.merge(Moments.of(*new)))(moments, *batch)
    np.testing.assert_allclose(moments.mean, x[valid].mean(0, float), atol=5e-4)
    np.testing.assert_allclose(moments.variance, x[valid].var(0, float), rtol=0.01)


def test_components_of_different_sizes_are_independent_and_masked():
    logits = np.float32([[0.5, -1, 2, 100, 0]])
    policy = Categorical.of(jnp.asarray(logits), (2, 3), np.array([[1, 1, 1, 0, 1]], bool))
    first, second = special.softmax([0.5, -1]), special.softmax([2, 0])
    expected = [*first, second[0], 0, second[1]]
    np.testing.assert_allclose(policy.probabilities((2, 3))[0], expected, rtol=1e-6)
    assert policy.mode().tolist() == [[0, 0]]
    assert policy.log_prob(np.array([[1, 2]]))[0] == pytest.approx(np.log(first[1] * second[1]))
    assert policy.entropy()[0] == pytest.approx(stats.entropy(first) + stats.entropy(second))

    drawn = np.asarray(policy.sample(np.random.default_rng(0).gumbel(size=(20_000, 2, 3))))
    counts = [*np.bincount(drawn[:, 0]), *np.bincount(drawn[:, 1])]
    np.testing.assert_allclose(np.array(counts) / 20_000, expected, atol=0.01)
    assert counts[3] == 0


def test_the_gaussian_matches_scipys():
    mean, std, action = np.float32([[1, -2]]), np.float32([0.5, 3]), np.float32([[0.2, 1]])
    policy, reference = Gaussian(jnp.asarray(mean), jnp.log(std)), stats.norm(mean, std)
    assert policy.log_prob(action)[0] == pytest.approx(reference.logpdf(action).sum())
    assert policy.entropy()[0] == pytest.approx(reference.entropy().sum())
    np.testing.assert_allclose(policy.sample(np.float32([[2, -1]])), [[2, -5]], rtol=1e-6)
