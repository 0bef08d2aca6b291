"""Where a step's time goes, beside its floor: the bare environment, and the products at peak speed.

python benchmarks/floors.py W3 W5
"""

import argparse
import collections
import functools
import itertools
import json
import sys
import tempfile
import time
import timeit

import gymnasium as gym
import harness
import jax
import numpy as np
from workloads import WORKLOADS

import hotlap
from hotlap.envs.local import LocalEnvs
from hotlap.envs.pool import PoolEnvs
from hotlap.replay.memory import ReplayMemory
from hotlap.roles.actor import Collector
from hotlap.roles.learner import Learner

PARTS = {
    "environment": [(LocalEnvs, "step_into"), (PoolEnvs, "step_into")],
    "acting": [(Collector, "use")],
    "replay": [(ReplayMemory, "add")],
    "update": [(Learner, "learn")],
}


def dense(*widths):
    return sum(a * b for a, b in itertools.pairwise(widths))


def td3(batch, *hidden, inputs=17, actions=6):
    """Targets, both critics' gradients, and the actor's at every second update."""
    actor, critic = dense(inputs, *hidden, actions), dense(inputs + actions, *hidden, 1)
    return actor + batch * (actor + 8 * critic + (3 * actor + 2 * critic) / 2)


_CARTPOLE = dense(4, 64, 64, 2) + dense(4, 64, 64, 1)
_FIRST = 20 * 20 * 32 * 256
_NATURE = _FIRST + 9 * 9 * 64 * 512 + 7 * 7 * 64 * 576 + dense(3136, 512, 6)

# For each step of an environment. A gradient takes three passes, less one to the pixels.
MULTIPLICATIONS = {
    "W1": _CARTPOLE * (1 + 3 * 20),
    "W2": (dense(17, 64, 64, 6) + dense(17, 64, 64, 1)) * (1 + 3 * 10),
    "W3": dense(4, 64, 64, 2) * (1 + 4 * 64 / 4),
    "W4": td3(100, 300),
    "W5": td3(256, 256, 256),
    "W6": (2 * dense(4 + 64, 4 * 64) + dense(64, 64, 2) + dense(64, 64, 1)) * (1 + 3 * 20),
    "W7": _NATURE + 4 * (3 * _NATURE - _FIRST),
    "W8": _NATURE + 32 / 4 * (4 * _NATURE - _FIRST),
    "W10": _CARTPOLE * (1 + 3),
    "W11": td3(100, 64, 64, inputs=3, actions=1),
}


def peak():
    """Multiplications a second, on all cores, in the faster of XLA and NumPy."""
    x = np.ones((1024, 1024), np.float32)
    placed, product = jax.device_put(x), jax.jit(lambda x: x @ x)
    calls = (lambda: product(placed).block_until_ready(), lambda: x @ x)
    return len(x) ** 3 / min(min(timeit.repeat(call, number=1, repeat=20)) for call in calls)


def bare_step(workload):
    """Seconds for a step with nothing of Hotlap's around it."""
    rng = np.random.default_rng(0)
    if workload.env.startswith("ALE/"):
        import envpool

        env = envpool.make_gymnasium(workload.env.removeprefix("ALE/"), num_envs=workload.envs)
        actions, each = rng.integers(6, size=(500, workload.envs)), workload.envs
    else:
        env = gym.make(workload.env)
        actions, each = [env.action_space.sample() for _ in range(5000)], 1
    env.reset()
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if each == 1 and (terminated or truncated):
            env.reset()
    return (time.perf_counter() - start) / len(actions) / each


def split(workload):
    """Seconds for a step, in each part, from the end of the first update to that of the last."""
    seconds, first, last = collections.Counter(), {}, {}

    def timed(part, function):
        @functools.wraps(function)
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            now = time.perf_counter()
            seconds[part] += now - start
            seconds["steps"] += workload.envs * (part == "environment")
            if part == "update":
                (last if first else first).update(seconds, all=now)
            return result

        return call

    compiled = Collector._compiled

    def timed_acting(*arguments):
        call = compiled(*arguments)
        call.run = timed("acting", call.run)
        return call

    Collector._compiled = timed_acting
    for part, methods in PARTS.items():
        for cls, name in methods:
            setattr(cls, name, timed(part, getattr(cls, name)))
    settings = workload.settings | workload.ours | {"envs": workload.envs, "eval_episodes": 0}
    with tempfile.TemporaryDirectory() as out:
        options = {"preset": "none", "device": "cpu", "out": out, "quiet": True}
        hotlap.train(workload.env, workload.algo, steps=workload.steps, **options, **settings)
    spent = {name: last.get(name, 0) - first.get(name, 0) for name in [*PARTS, "all", "steps"]}
    steps, whole = spent.pop("steps"), spent.pop("all")
    spent |= {"the rest": whole - sum(spent.values()), "all": whole}
    return {part: value / steps for part, value in spent.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    harness.add_choices(parser, "workloads", MULTIPLICATIONS)
    parser.add_argument("--split", help="time this workload's parts, in this process")
    arguments = parser.parse_args()
    if arguments.split:
        print(json.dumps({"split": split(WORKLOADS[arguments.split])}))
        return
    speed = peak()
    print(
        f"{harness.describe_machine()}\nPeak: {2 * speed / 1e9:.0f} GFLOP/s. Microseconds a step:"
    )
    for name in arguments.workloads or MULTIPLICATIONS:
        parts = harness.last_json([sys.executable, __file__, "--split", name])["split"]
        bare, products = bare_step(WORKLOADS[name]), MULTIPLICATIONS[name] / speed
        parts |= {"bare environment": bare, "products": products, "floor": bare + products}
        print(name, "; ".join(f"{part} {1e6 * value:,.0f}" for part, value in parts.items()))


if __name__ == "__main__":
    main()
