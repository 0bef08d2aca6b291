"""Trials in one process share their code, and each still gets its own numbers."""

import collections
import dataclasses
import gc
import math
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hotlap
from hotlap.compute import compilers, programs
from hotlap.nets.encoders import UserEncoder
from hotlap.replay.ring import Ring
from hotlap.roles.learner import Learner
from hotlap.spaces.observations import Observations

from helpers import rows, same_weights, train, train_from_replay, weights
from toy_envs import Guess


class Features(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, shape, *, key):
        self.layer = eqx.nn.Linear(shape[0], 3, key=key)

    def __call__(self, x):
        return BOOST * self.layer(x)


BOOST = 1.0


@pytest.fixture
def compiled(monkeypatch):
    made, real = [], programs._compile
    monkeypatch.setattr(programs, "_compile", lambda *a: made.append(a[0].function) or real(*a))
    return made


def forget(monkeypatch):
    monkeypatch.setattr(programs, "_recent", collections.deque())


@pytest.mark.parametrize(
    ("algo", "env", "first", "then"),
    [
        (
            "ppo",
            Guess,
            {"network": Features},
            {"gae_lambda": 0.5, "vf_coef": 1, "max_grad_norm": 2},
        ),
        ("dqn", Guess, {}, {"tau": 0.3, "target_update_interval": 8, "learning_starts": 20}),
        ("pqn", Guess, {}, {"q_lambda": 0.3, "epsilon": 0.2}),
        ("td3", "Pendulum-v1", {}, {"target_policy_noise": 0.3, "adam_epsilon": 1e-3}),
        ("sac", "Pendulum-v1", {"ent_coef": 0.2}, {"ent_coef": 0.5, "tau": 0.1}),
    ],
)
def test_other_numbers_compile_nothing_and_take_effect(
    algo, env, first, then, compiled, tmp_path, monkeypatch
):
    start = train if algo in ("ppo", "pqn") else train_from_replay
    first = first | {"eval_episodes": 0}
    start(env, tmp_path / "first", algo, **first)
    compiled.clear()
    then = first | then | {"learning_rate": "linear(0.01, 0.002)", "gamma": 0.7, "seed": 3}
    reused = weights(start(env, tmp_path / "then", algo, **then))
    assert compiled == []
    forget(monkeypatch)
    assert same_weights(reused, weights(start(env, tmp_path / "fresh", algo, **then)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branches(hotlap.PPO):
    weight: float = 1.0

    def policy_loss(self, log_prob, batch, rates):
        return -log_prob * (
            batch.advantage if isinstance(self.weight, float) and self.weight else 0
        ), {}


def test_a_variant_that_branches_on_a_number_is_compiled_for_each(tmp_path):
    heads = [
        weights(train(Guess, tmp_path / str(x), Branches, weight=x, ent_coef=0, threads=1))
        for x in (1, 0)
    ]
    assert [head["networks.actor.head.linear.bias"].any() for head in heads] == [True, False]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Boosted(hotlap.PPO):
    def policy_loss(self, log_prob, batch, rates):
        return -log_prob * (batch.advantage + BOOST), {}


def test_a_variant_sees_a_changed_global_and_is_compiled_again_only_then(
    tmp_path, monkeypatch, compiled
):
    built, build = [], compilers.build
    monkeypatch.setattr(compilers, "build", lambda *given: built.append(1) or build(*given))
    algo = Boosted(n_steps=16)

    def trained(name):
        compiled.clear()
        built.clear()
        return weights(train(Guess, tmp_path / name, algo, threads=1, eval_episodes=8, envs=4))

    first = trained("first")
    assert len(compiled) == 3  # Acting, the update, and all the evaluations.
    assert same_weights(first, trained("again"))
    assert built == []
    monkeypatch.setitem(globals(), "BOOST", 5.0)
    assert not same_weights(first, trained("changed"))
    assert built == [1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeedsTheValue(hotlap.PPO):
    def policy_loss(self, log_prob, batch, rates):
        return -log_prob * batch.advantage, {"seen": math.sqrt(self.gamma)}


def test_a_variant_that_needs_the_value_of_a_setting_gets_it(tmp_path):
    for root in (0.25, 0.5):
        run = train(Guess, tmp_path / str(root), NeedsTheValue, gamma=root**2, threads=1, hidden=[])
        assert rows(run)[-1]["train/seen"] == root


@pytest.mark.parametrize("module", [__name__, "hotlap.algos.ppo"])
def test_an_empty_subclass_learns_what_its_parent_does_in_any_module(module, tmp_path):
    child = type("Child", (hotlap.PPO,), {"__module__": module})
    runs = (train(Guess, tmp_path / x.__name__, x, eval_episodes=0) for x in (hotlap.PPO, child))
    assert same_weights(*map(weights, runs))


def test_a_network_whose_code_has_changed_is_compiled_again(tmp_path, monkeypatch):
    first = train_from_replay(Guess, tmp_path / "a", "dqn", network=Features)
    before = hotlap.load(first, network=Features).value([1])
    monkeypatch.setitem(globals(), "BOOST", 50.0)
    assert hotlap.load(first, network=Features).value([1]) != before


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallsBack(hotlap.PPO):
    def policy_loss(self, log_prob, batch, rates):
        seen = jax.pure_callback(lambda: np.float32(self.gamma), jnp.float32(0))
        return -log_prob * batch.advantage, {"seen": seen}


def test_a_callback_reads_the_settings_of_its_own_run(tmp_path):
    for gamma in (0.25, 0.5):
        run = train(Guess, tmp_path / str(gamma), CallsBack, gamma=gamma, threads=1, hidden=[])
        assert rows(run)[-1]["train/seen"] == gamma


def test_networks_that_differ_only_in_their_gradients_or_inner_constants_are_told_apart():
    def encoder(slope=1.0, constant=1.0):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(lambda x: (x, None), lambda _, g: (slope * g,))

        def network(shape, key):
            inner = eqx.nn.Lambda(jax.jit(lambda x: same(x) + np.full(3, constant)))
            return eqx.nn.Sequential([eqx.nn.Linear(1, 3, key=key), inner])

        layout = Observations.of(Guess().observation_space)
        return UserEncoder(np.random.default_rng(0), layout.fields, network).run

    assert encoder() == encoder()
    assert encoder() not in (encoder(slope=0.0), encoder(constant=2.0))


def test_code_that_is_no_longer_used_is_freed(tmp_path, monkeypatch, without_native_code):
    monkeypatch.setattr(programs, "_recent", recent := collections.deque(maxlen=2))
    train_from_replay(Guess, tmp_path / "a", "dqn", hidden=[2], eval_episodes=0)
    client, old = recent[0].signature.placement.device.client, [weakref.ref(c.code) for c in recent]
    gc.collect()
    executables = len(client.live_executables())
    train_from_replay(Guess, tmp_path / "b", "dqn", hidden=[3], eval_episodes=0)
    gc.collect()
    assert [code() for code in old] == [None] * 2
    assert len(client.live_executables()) == executables


@pytest.mark.parametrize("runner", ["sync", "asl"])
def test_a_finished_run_is_freed_without_waiting_for_the_garbage_collector(runner, out):
    def alive():
        return sum(type(thing) in (Ring, Learner) for thing in gc.get_objects())

    def watch(event):
        if not during:
            during.append(alive())

    gc.collect()
    before, during = alive(), []
    gc.disable()
    try:
        train_from_replay(Guess, out, "dqn", runner=runner, callback=watch)
        assert during[0] > before == alive()
    finally:
        gc.enable()
