import numpy as np
import pytest
from scipy import stats

from hotlap.policy.comparison import Comparison, Contender, difference
from hotlap.policy.scores import Scores


def contender(name, returns):
    return Contender(name, [Scores(list(row), [1] * len(row), {}, []) for row in returns])


def test_two_fixed_policies_get_the_paired_interval():
    first, second = [3.0, 5, 4, 9], [1.0, 5, 2, 4]
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert difference([first], [second]) == pytest.approx((2.25, *expected), 1e-4)


def test_where_episodes_do_not_vary_the_seeds_get_welchs_interval():
    first, second = np.array([[1.0], [2], [3]]), np.array([[5.0], [6], [7]])
    expected = stats.ttest_ind(first[:, 0], second[:, 0], equal_var=False).confidence_interval()
    assert difference(first.repeat(9, 1), second.repeat(9, 1)) == pytest.approx(
        (-4, *expected), 1e-4
    )


def test_one_episode_gives_no_interval():
    assert np.isnan(difference([[1.0]], [[0.0]])[1:]).all()
    assert np.isnan(difference([[1.0], [2.0], [3.0]], [[0.0]])[1:]).all()


@pytest.mark.parametrize(("shape", "winner"), [((2, 10), None), ((3, 9), None), ((3, 10), "won")])
def test_a_verdict_needs_three_seeds_and_ten_episodes(shape, winner):
    both = contender("won", np.ones(shape)), contender("lost", np.zeros(shape))
    assert Comparison(both).winner == winner


@pytest.mark.parametrize("spreads", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.3, 0.5, 1)])
def test_the_interval_holds_the_truth_whatever_the_noise_comes_from(spreads):
    """From the seeds, from what each episode does to each side, or from single episodes."""
    rng = np.random.default_rng(0)

    def side(seeds):
        shapes = (seeds, 1), (1, 20), (seeds, 20)
        return sum(x * rng.normal(size=shape) for x, shape in zip(spreads, shapes, strict=True))

    gaps = [
        difference(side(5) + (hard := 9 * rng.normal(size=20)), side(3) + hard) for _ in range(600)
    ]
    assert 0.93 < np.mean([gap.low < 0 < gap.high for gap in gaps]) < 0.995


def test_a_winner_is_rare_among_many_that_are_equal_and_found_where_there_is_one():
    rng = np.random.default_rng(0)

    def winner(lead):
        returns = rng.normal(size=(6, 3, 10)) + np.eye(6)[2, :, None, None] * lead
        return Comparison([contender(str(i), own) for i, own in enumerate(returns)]).winner

    assert sum(winner(0) is not None for _ in range(100)) <= 5
    assert winner(2) == "2"
