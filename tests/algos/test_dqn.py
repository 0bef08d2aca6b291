import contextlib
import hashlib
import json

import equinox as eqx
import jax
import numpy as np
import pytest

import hotlap
from hotlap import DQN
from hotlap.algos.off_policy import Batch
from hotlap.algos.records import State
from hotlap.nets import heads, layers
from hotlap.nets.noise import factorised
from hotlap.replay.layout import Transitions

from helpers import MODERN_DQN, config_of, opened, rows, train_from_replay
from toy_envs import Counter, Masked


def with_q(algo, q, spec=None):
    """A model for Masked whose action values are `q` in every state."""
    model = algo.build(spec or opened(Masked).spec, np.random.default_rng(0), None)
    bias = np.float32([np.mean(q), *q] if algo.dueling else q)
    model = jax.tree.map(np.zeros_like, model)
    return eqx.tree_at(lambda model: model.networks.actor.head.linear.bias, model, bias)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
def test_the_target_ignores_an_illegal_action_whose_value_is_100(double, dueling):
    algo = DQN(double=double, dueling=dueling, hidden=[2])
    state = State(with_q(algo, [0, 3, 1, 100]), None, with_q(algo, [0, 4, 6, 100]).networks)
    seen, legal = (np.zeros((2, 1), np.float32),), np.array([[0, 1, 1, 0], [1, 1, 1, 1]], bool)
    steps = Transitions(seen, np.zeros((2, 1), int), np.ones(2), np.full(2, 0.5), seen, legal)
    errors = algo.gradients(state, Batch(steps, None, None), {}).errors
    assert errors.tolist() == [1 + 0.5 * (4 if double else 6), 1 + 0.5 * 100]


def test_munchausen_targets_add_the_log_policy_and_heed_both_masks():
    algo, gap = DQN(munchausen=0.5, temperature=2, hidden=[2]), 2 * np.log(3)
    state = State(with_q(algo, [0] * 4), None, with_q(algo, [-900, 4, 4 + gap, 100]).networks)
    seen, legal = (np.zeros((3, 1), np.float32),), np.tile([True, True, True, False], (3, 1))
    later = np.array([[1, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
    taken, discount = np.array([[1], [0], [2]]), np.float32([0.5, 0.5, 0])
    steps = Transitions(seen, taken, np.ones(3), discount, seen, later, mask=legal)
    # The policy is (0, 1/4, 3/4, 0). Its soft value is 2 log(exp(4 / 2) + 3 exp(4 / 2)).
    bonus, soft = np.array([np.log(1 / 4), -1 / 0.03, np.log(3 / 4)]), [4 + 2 * np.log(4), 4, 0]
    errors = jax.jit(algo.gradients)(state, Batch(steps, None, None), {}).errors
    np.testing.assert_allclose(errors, 1 + bonus + discount * soft, rtol=1e-5)


def test_quantiles_are_dueling_one_by_one_and_their_mean_is_the_value():
    head = heads.QHead(np.random.default_rng(0), 1, opened(Counter).spec.actions, 1, True, False, 2)
    head = eqx.tree_at(lambda x: x.linear.bias, head, np.float32([10, 20, 1, 2, 3, 8]))
    policy = head(np.zeros((1, 1), np.float32), None, None, None)
    assert policy.returns_of(np.array([[1]])).tolist() == [[11, 23]]
    assert policy.q.tolist() == [[13, 17]]


def test_a_states_value_heeds_the_mask_in_its_observation():
    algo, spec = DQN(hidden=[2]), opened(Masked, args={"place": "obs:mask"}).spec
    policy = hotlap.Policy(algo, spec, jax.device_put(with_q(algo, [0, 3, 1, 100], spec)))
    assert policy.value({"x": [0], "mask": [1, 1, 0, 0]}) == 3
    assert policy.value({"x": [0], "mask": [0, 0, 0, 0]}) == 100


@pytest.mark.parametrize(
    ("share", "expected"),
    [(1, [0.8, 0.6, 0.4, 0.2, 0]), (0.6, [0.8, 0.4, 0, 0, 0]), (0.032, [0.8, 0, 0, 0, 0])],
)
def test_a_share_of_the_environments_explores_and_always_one(share, expected):
    algo = DQN(hidden=[2], exploring_share=share)
    rates = {"exploring_share": share, "epsilon": 0}
    noise = algo.noise(np.random.default_rng(0), with_q(algo, [0] * 4), rates, 5000, 5)
    np.testing.assert_allclose(noise.any(-1).mean(0), expected, atol=0.02)


def test_dueling_values_have_the_states_value_as_their_mean():
    assert heads.dueling_values(np.float32([[10, 1, 2, 6]])).tolist() == [[8, 9, 13]]


def test_a_random_action_has_the_chance_epsilon_and_is_uniform_over_the_legal_ones():
    algo, size = DQN(hidden=[2]), 30_000
    model = with_q(algo, [-5, 3, 1, 100])
    noise = algo.noise(np.random.default_rng(0), model, {"epsilon": 0.3}, size)
    mask = np.tile([True, True, True, False], (size, 1))
    action, _ = algo.act(model, (np.zeros((size, 1)),), mask, None, noise)
    shares = np.bincount(action[:, 0], minlength=4) / size
    np.testing.assert_allclose(shares, [0.1, 0.8, 0.1, 0], rtol=0.06)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_steps": 3, "dueling": True, "noisy": True, "replay": "per", "envs": 2},
        MODERN_DQN | {"replay": "per"},
    ],
)
def test_dqn_learns_the_values_of_legal_actions_and_never_takes_another(options, out):
    common = {"steps": 6000, "target_update_interval": 100, "gamma": 0.5, "batch_size": 32}
    rate = "linear(1e-2, 1e-4)"
    run = train_from_replay(Masked, out, "dqn", learning_rate=rate, hidden=[32], **common | options)
    assert run.eval_mean == 1 + 2 + 3 + 3 + 1
    policy = hotlap.load(out, "last")
    assert policy.value([3], [1, 0, 0, 1]) == pytest.approx(3 + 0.5 * 1, rel=0.1)
    with pytest.raises(hotlap.UsageError, match="needs one to act"):
        policy.act([0])


@pytest.mark.parametrize(
    ("tau", "before", "now", "share"), [(1, 3, 9, 0), (1, 9, 10, 1), (0.5, 9, 21, 0.75)]
)
def test_the_target_moves_once_for_each_interval_of_steps(tau, before, now, share):
    algo = DQN(tau=tau, target_update_interval=10, hidden=[2])
    state = State(with_q(algo, [8] * 4), None, with_q(algo, [0] * 4).networks)
    moved = algo.prepare(state, algo.elapsed(before, now))
    assert moved.extra.actor.head.linear.bias.tolist() == [8 * share] * 4


def test_epsilon_may_fall_exponentially(out):
    train_from_replay(Counter, out, "dqn", epsilon="exponential(1, 0.01, fraction=0.5)")
    by_step = {row["step"]: row["train/epsilon"] for row in rows(out)}
    assert (by_step[20], by_step[64]) == pytest.approx((0.1, 0.01))


def test_noisy_layers_explore_in_place_of_epsilon_and_are_quiet_in_evaluation(out):
    train_from_replay(Counter, out, "dqn", noisy=True, steps=20)
    policy = hotlap.load(out)
    assert config_of(out)["epsilon"] == 0
    assert len({int(policy.act([1])) for _ in range(200)}) == 1
    assert len({int(policy.act([1], deterministic=False)) for _ in range(200)}) == 2


def test_factorised_noise_is_the_outer_product_of_its_two_vectors():
    rng = np.random.default_rng(0)
    layer, x = layers.Linear.new(rng, 3, 2, noisy=True), rng.standard_normal((1, 3))
    noise = factorised(rng, 1, 5)
    weight = layer.weight + layer.spread.weight * np.outer(noise[0, :3], noise[0, 3:])
    bias = layer.bias + layer.spread.bias * noise[0, 3:]
    np.testing.assert_allclose(layer(x, noise), x @ weight + bias, rtol=1e-5)


def test_a_stored_last_update_that_is_past_the_present_step_leaves_the_target_alone():
    assert hotlap.DQN().elapsed(10_000, 64) == {"target_share": 0}


@contextlib.contextmanager
def forged(run):
    """The last checkpoint's buffer, which is written back with a fitting checksum."""
    path = max(run.glob("checkpoints/*/state.json"))
    del (header := json.loads(path.read_text()))["sha256"]
    yield header["state"]["runner"]["buffer"]
    digest = hashlib.sha256(json.dumps(header).encode()).hexdigest()
    path.write_text(json.dumps(header | {"sha256": digest}))


def test_a_stored_debt_of_updates_is_held_to_what_the_steps_can_have_earned(out):
    before = train_from_replay(Counter, out, "dqn", steps=64, train_freq=4, gradient_steps=1)
    with forged(out) as buffer:
        buffer["owed"] = 2**62
    assert hotlap.resume(out, steps=72, quiet=True).updates == before.updates + 64 + 2


def test_a_stored_window_that_holds_no_observation_is_refused(out):
    train_from_replay("CartPole-v1", out, "dqn", steps=64, n_steps=3)
    with forged(out) as buffer:
        buffer["replay"]["windows"]["windows"][0][0] = [{}]
    with pytest.raises(hotlap.HotlapError, match="do not fit"):
        hotlap.resume(out, steps=72, quiet=True)


def loss_of(algo):
    """Of one transition whose error is 3."""
    model, seen = with_q(algo, [0, 0, 0, 0]), (np.zeros((1, 1), np.float32),)
    steps = Transitions(seen, np.zeros((1, 1), int), np.float32([3]), np.zeros(1), seen, None)
    state = State(model, None, model.networks)
    return jax.jit(algo.gradients)(state, Batch(steps, None, None), {}).metrics["value_loss"]


def test_td_loss_is_hubers_or_the_square():
    assert [loss_of(algo) for algo in (DQN(), DQN(td_loss="MSE"))] == [2.5, 9]
    with pytest.raises(hotlap.UsageError, match="td_loss has no effect with replay=lap"):
        DQN(td_loss="mse", replay="lap").fit(opened(Masked).spec, 1, {"td_loss"})


def test_remote_actors_have_their_own_parts_of_one_spread_of_epsilons():
    rates = {"epsilon": 0.0, "exploring_share": 0.625}
    own = (DQN().rates_of_actor(rates, rows, 8) for rows in (range(3), range(3, 8)))
    first, second = (DQN().epsilons(each, 0).ravel().tolist() for each in own)
    assert (first, second) == (pytest.approx([0.8, 0.6, 0.4]), pytest.approx([0.2, 0, 0, 0, 0]))
