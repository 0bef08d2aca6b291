"""An update gives the same result however it is shared out."""

import dataclasses

import jax
import numpy as np
import pytest

import hotlap
from hotlap.algos.records import ALONE, Across
from hotlap.nets.statistics import Moments, pooled

from helpers import learning_rows, opened, rollouts, train, weights
from toy_envs import Counter

ACROSS = Across(lambda tree: jax.lax.psum(tree, "learner"))


def on_each_learner(function, *arguments):
    return jax.vmap(function, axis_name="learner")(*map(np.float32, arguments))


def test_a_mean_across_learners_is_weighted_by_their_samples():
    assert on_each_learner(ACROSS.mean, [4, 8, 99], [1, 3, 0]).tolist() == [7, 7, 7]


@pytest.mark.parametrize("unit", [1, 2.0**-90, 2.0**100])
def test_pooled_moments_are_those_of_all_the_samples(unit):
    x, valid = 1000 + np.float32([[1, 2, 9], [5, 7, 3]]), np.array([[1, 1, 0], [1, 1, 1]], bool)
    first, second = map(Moments.of, np.float32(unit) * x, valid)
    given = []
    pooled(first, lambda sums: given.append(sums) or sums)
    both = pooled(second, lambda sums: jax.tree.map(np.add, sums, given[0]))
    np.testing.assert_allclose(both, [1003.6 * unit, 4.64**0.5 * unit, 5], rtol=1e-4)


@pytest.mark.parametrize(("by_epoch", "exchanges"), [(False, 6), (True, 3)])
def test_learners_exchange_once_a_minibatch_or_an_epoch_and_end_alike(by_epoch, exchanges):
    envs = opened("CartPole-v1", 2)
    algo = hotlap.PPO(n_steps=8, batch_size=4, n_epochs=3, hidden=[3], norm_obs=False)
    algo = dataclasses.replace(algo, norm_reward=False).fit(envs.spec, 2, set())
    model = jax.device_put(algo.build(envs.spec, np.random.default_rng(0), None))
    halves = jax.tree.map(
        lambda x: np.moveaxis(x, 1, 0)[:, :, None], next(rollouts(algo, model, envs))
    )
    order, calls = algo.minibatches(np.random.default_rng(0), 1), []

    def total(vector):
        jax.debug.callback(lambda: calls.append(1))
        return ACROSS.total(vector)

    def update(batch, across):
        return algo.update(algo.init(model, 1), batch, order, algo.final_rates(), across)

    def on_both(across):
        return jax.jit(jax.vmap(lambda batch: update(batch, across), axis_name="learner"))(halves)

    shared, alone = on_both(Across(total, by_epoch=by_epoch)), on_both(ALONE)
    jax.effects_barrier()
    assert (len(calls), shared.gradient_steps.tolist()) == (exchanges, [6, 6])
    for first, second in jax.tree.leaves((shared.state.model, shared.state.optimiser)):
        np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*alone.state.model.networks.critic.head.weight)
    assert not np.equal(*shared.metrics["value_loss"]), "each reports its own"


def test_absorbing_two_workers_contributions_is_one_update_on_both_their_rollouts():
    envs, rates = opened("CartPole-v1", 2), {"learning_rate": 0.01, "ent_coef": 0.01}
    algo = hotlap.A3C(norm_obs=False, norm_reward=False, hidden=[3]).fit(envs.spec, 2, set())
    model = jax.device_put(algo.build(envs.spec, np.random.default_rng(0), None))
    both = next(rollouts(algo, model, envs))
    both.valid[4:, 0] = False

    def run(method, batch, size):
        arguments = algo.init(model, size), batch, algo.minibatches(None, size), rates
        return jax.jit(lambda *arguments: method(*arguments, ALONE))(*arguments)

    halves = (jax.tree.map(lambda x, i=i: x[:, i : i + 1], both) for i in range(2))
    rows = np.stack([run(algo.contribute, half, 1).output for half in halves])
    shared, alone = run(algo.absorb, rows, 2).state, run(algo.update, both, 2).state
    for found, wanted in zip(*(jax.tree.leaves(x.optimiser) for x in (shared, alone)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tied(hotlap.PPO):
    """Its actor's step reads the critic, which another thread trains."""

    def apply(self, state, grads, rates):
        scale = 1 + 100 * abs(state.model.networks.critic.head.bias[0])
        return super().apply(state, grads, rates | {"learning_rate": 1e-3 * scale})


@pytest.mark.parametrize("algo", [hotlap.PPO, Tied])
def test_a_thread_each_for_actor_and_critic_changes_no_result(algo, tmp_path):
    one, two = (train(Counter, tmp_path / str(n), algo, threads=n, batch_size=8) for n in (1, 2))
    assert learning_rows(one) == [pytest.approx(row, abs=1e-6) for row in learning_rows(two)]
    for name, array in weights(one).items():
        np.testing.assert_allclose(weights(two)[name], array, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("limit", [2, 15])
def test_each_next_value_is_that_of_the_steps_own_next_observation(limit):
    """With a limit of 2, the cuts are more than one lot."""
    with opened("CartPole-v1", 3, limit=limit) as envs:
        algo = hotlap.PPO(n_steps=40, hidden=[3]).fit(envs.spec, 3, set())
        model = jax.device_put(algo.build(envs.spec, np.random.default_rng(0), None))
        rollout = next(rollouts(algo, model, envs))
    found = jax.jit(type(model).predict)(model, rollout).next_value
    wanted = jax.jit(jax.vmap(lambda x: model(x, None, None).value))(rollout.next_observation)
    assert rollout.truncated.any()
    np.testing.assert_allclose(found[~rollout.terminated], wanted[~rollout.terminated], atol=1e-6)
