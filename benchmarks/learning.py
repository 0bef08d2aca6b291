"""What Hotlap learns: the last checkpoint's mean return on fresh episodes, for every seed.

python benchmarks/learning.py defaults    # no preset, beside Stable-Baselines3's defaults
python benchmarks/learning.py presets
python benchmarks/learning.py features    # runners, memory, priorities and baselines
python benchmarks/learning.py few-steps   # the preset sample-efficient
python benchmarks/learning.py jax         # the presets of environments written in JAX
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import harness
from scoring import episodes_for, score

import hotlap
from hotlap import presets
from hotlap.envs import registry
from hotlap.games import scheduling

DEFAULTS_STEPS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "Pendulum-v1": 200_000,
    "LunarLander-v3": 200_000,
    "HalfCheetah-v5": 200_000,
}


class Case(NamedTuple):
    name: str
    score_of_seed: Callable[[int], float]
    seeds: int = 3


def hotlap_score(env, flags, seed):
    with harness.train_hotlap(env, {"seed": seed, "eval_episodes": 0}, *flags) as result:
        policy = hotlap.load(result["out"], "last")
    return score(policy.act, env, episodes_for(env), begin=policy.reset)


def peer_score(env, steps, seed):
    job = {"class": "PPO", "env": env, "envs": 1, "seed": seed, "steps": steps, "settings": {}}
    job["eval_episodes"] = episodes_for(env)
    return harness.run_peer_once("SB3, 1 thread", job)["eval_mean"]


def ours(env, flags, seeds=3):
    return Case(f"{env} {flags}", functools.partial(hotlap_score, env, flags.split()), seeds)


def defaults():
    for env, steps in DEFAULTS_STEPS.items():
        yield ours(env, f"--preset=none --steps={steps}")
        yield Case(f"{env} SB3", functools.partial(peer_score, env, steps))
    for env in ("CartPole-v1", "Acrobot-v1"):
        yield ours(env, "--algo=dqn --preset=none --steps=100k", seeds=5)


def tuned():
    for preset in presets.every():
        is_plain = preset.env and not registry.family_of(preset.env) and "*" not in preset.env
        for algo in preset.algorithms if is_plain else ():
            five = preset.name == "cartpole" and algo in ("ppo", "a3c")
            yield ours(preset.env, f"--algo={algo} --preset={preset.name}", 5 if five else 3)
    yield ours("LunarLander-v3", "--algo=ppo --set=policy_lag=1 --set=threads=1")


def few_steps():
    for env in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"):
        yield ours(env, "--preset=sample-efficient --set=threads=1", seeds=1)
    for env, steps in (("LunarLander-v3", "30k"), ("CartPole-v1", "5k")):
        yield ours(env, f"--preset=sample-efficient --set=threads=1 --steps={steps}", seeds=5)
    yield ours("LunarLander-v3", "--preset=sample-efficient --set=threads=1 --algo=ppo")


def features():
    for runner in ("sync", "ray"):
        yield ours("CartPole-v1", f"--algo=a3c --runner={runner}", seeds=5)
    flags = "--steps=200k --set=hidden=64 --set=batch_size=256 --set=gae_lambda=0.9"
    flags += " --set=learning_rate=linear(1e-3,5e-5)"
    for memory in ("lstm", "none"):
        yield ours("tasks:CartPoleNoVelocity-v1", f"{flags} --set=recurrent={memory}")
    flags = "--algo=pqn --steps=300k --set=hidden=64 --set=epsilon=linear(1,0.2,fraction=0.2)"
    for memory in (" --set=recurrent=gru --set=previous_action=true", ""):
        yield ours("tasks:CartPoleNoVelocity-v1", flags + memory, seeds=5)
    for replay in ("per", "lap"):
        yield ours("Pendulum-v1", f"--algo=td3 --set=replay={replay}")
    yield ours("HalfCheetah-v5", "--algo=td3 --set=replay=per")
    flags = "--algo=td3 --steps=300k --set=replay=per --set=batch_size=100 --set=learning_rate=1e-3"
    flags += " --set=learning_starts=10k --set=train_freq=8 --set=gradient_steps=8"
    yield ours("Hopper-v5", flags, seeds=1)
    yield ours("CartPole-v1", "--algo=dqn --set=replay=per")
    env = "hotlap/JobScheduling-v0"
    for rule in (scheduling.first_free, scheduling.random_legal):
        yield Case(f"{env} {rule.__name__}", lambda _, rule=rule: score(rule, env, 100), seeds=1)


def in_jax():
    def score_of_seed(env, played_on, seed):
        with harness.train_hotlap(env, {"seed": seed, "eval_episodes": 0}) as result:
            print(f"  seed {seed}: {result['steps']:,} steps, {result['command_seconds']:.0f} s")
            return hotlap.evaluate(result["out"], played_on, episodes=100, checkpoint="last").mean

    cartpole = "gymnax/CartPole-v1"
    yield Case(
        f"{cartpole}, on Gymnasium", functools.partial(score_of_seed, cartpole, "CartPole-v1")
    )
    for env in (cartpole, "gymnax/Breakout-MinAtar", "playground/CartpoleBalance"):
        yield Case(env, functools.partial(score_of_seed, env, None))


def main():
    suites = {"defaults": defaults, "presets": tuned, "features": features, "jax": in_jax}
    suites["few-steps"] = few_steps
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--seeds", type=int, help="use seeds 0 to this less one")
    parser.add_argument("--only", nargs="*", default=[], help="words that a case's name must have")
    arguments = parser.parse_args()
    words = [word.casefold() for word in arguments.only]
    cases = [c for c in suites[arguments.suite]() if all(w in c.name.casefold() for w in words)]
    if not cases:
        parser.error(f"no case of {arguments.suite} has {' and '.join(words)} in its name")
    print(harness.describe_machine())
    for case in cases:
        scores = [case.score_of_seed(seed) for seed in range(arguments.seeds or case.seeds)]
        each = ", ".join(f"{value:,.1f}" for value in scores)
        print(f"{case.name}\n  mean {statistics.mean(scores):,.1f}; seeds: {each}", flush=True)


if __name__ == "__main__":
    main()
