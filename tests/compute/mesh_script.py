"""What holds on two devices.

JAX_NUM_CPU_DEVICES=2 python mesh_script.py equal|images|probes
"""

import sys

import numpy as np

import hotlap
from hotlap import DQN, PPO, PQN, SAC, testing
from hotlap.compute import xla

from helpers import QUICK, stop_at_step, train, train_from_replay, weights
from jax_envs import Corridor, in_jax
from traffic import Traffic

PROGRAMS, build = [], xla.XlaCode.__init__
xla.XlaCode.__init__ = lambda self, *given: build(self, *given) or PROGRAMS.append(self)


def last_update():
    return next(code for code in reversed(PROGRAMS) if code.updated)


def assert_alike(run, other):
    for name, array in weights(run).items():
        np.testing.assert_allclose(array, weights(other)[name], atol=1e-4, err_msg=name)


def equal():
    """To one device, across a resume on the other number; and seeds, each to itself alone."""
    options = {"eval_episodes": 0, "log_every": 32, "hidden": [8], "envs": 2}
    for start, algo, env, first, own in (
        (train, "ppo", "CartPole-v1", 2, {}),
        (train, "pqn", "CartPole-v1", 1, {"exploration_bonus": 0.1}),
        (train_from_replay, "sac", "Pendulum-v1", 1, {}),
        (train_from_replay, "dqn", Corridor, 2, {"compiler": "xla"}),
    ):
        one = start(env, f"{algo}/one", algo, **options | own)
        PROGRAMS.clear()
        stop = stop_at_step(32)
        half = start(env, f"{algo}/both", algo, devices=first, callback=stop, **options | own)
        assert 0 < half.updates < one.updates
        assert_alike(one, hotlap.resume(half, devices=3 - first, quiet=True))
        assert any("all-reduce" in code.function.as_text() for code in PROGRAMS)
    seeds = start(env, "seeds", algo, seeds=2, **options | own)
    assert last_update().places[0].shard_shape((2,)) == (1,)
    assert_alike(one, seeds.runs[0])


def images():
    """The actor's device passes them to the other, and gets the weights back, with no host."""
    options = {"eval_episodes": 0, "log_every": 32, "checkpoint_every": 0, "steps": 128, "envs": 2}
    options |= {"env_args": {"size": 36}, "cnn": "slim", "hidden": []}
    for start, algo, own in (
        (train, "ppo", {"policy_lag": 1}),
        (train_from_replay, "dqn", {"buffer_size": 48}),
    ):
        one, traffic = start("ALE/Pong-v5", f"{algo}/one", algo, **options | own), Traffic()
        own |= {"devices": 2, "callback": traffic.between(64, 96)}
        assert_alike(one, start("ALE/Pong-v5", f"{algo}/two", algo, **options | own))
        assert 32 * 36**2 < sum(traffic.up) + sum(traffic.down) < 32 * (36**2 + 200)


def probes():
    for algo, steps in (
        (PPO(), 30_000),
        (PQN(n_steps=8), 30_000),
        (DQN(target_update_interval=4, **QUICK), 3000),
        (SAC(target_entropy=-3, **QUICK), 3000),
    ):
        for probe in testing.ActionAndObservationReward, testing.TimeLimit:
            for env in probe, in_jax(probe):
                testing.check(algo, env, continuous=algo.name == "sac", steps=steps, devices=2)


{"equal": equal, "images": images, "probes": probes}[sys.argv[1]]()
print("done")
