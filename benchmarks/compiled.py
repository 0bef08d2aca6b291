"""Environments written in JAX: speed and start-up beside Rejax's, on a CPU.

python benchmarks/compiled.py    # W12, W13 and W14
"""

import argparse
from typing import NamedTuple

import harness
from harness import spread
from workloads import PLAIN_EXPLORATION


class Workload(NamedTuple):
    about: str
    env: str
    algo: str
    settings: dict
    steps_each: int
    """Of each environment."""
    envs: int


_PPO = {"learning_rate": 3e-4, "gamma": 0.99, "gae_lambda": 0.95, "clip_range": 0.2}
_PPO |= {"n_steps": 64, "n_epochs": 4, "hidden": [64, 64]}
_REPLAY = {"learning_rate": 3e-4, "gamma": 0.99, "n_steps": 1, "hidden": [64, 64]}
_REPLAY |= {"batch_size": 128, "buffer_size": 131_072, "learning_starts": 2048}
_FROM_REPLAY = "16 envs, 64x64, one batch of 128 for each step of them all"

WORKLOADS = {
    "W12": Workload(
        "PPO on gymnax's CartPole: 64 envs x 64 steps, 4 epochs of 4 minibatches, 64x64",
        "gymnax/CartPole-v1",
        "ppo",
        _PPO,
        steps_each=400 * 64,
        envs=64,
    ),
    "W13": Workload(
        f"DQN on gymnax's CartPole: {_FROM_REPLAY}",
        "gymnax/CartPole-v1",
        "dqn",
        _REPLAY | {"target_update_interval": 512},
        steps_each=32_768,
        envs=16,
    ),
    "W14": Workload(
        f"SAC on gymnax's Pendulum: {_FROM_REPLAY}",
        "gymnax/Pendulum-v1",
        "sac",
        _REPLAY | {"tau": 0.005},
        steps_each=12_288,
        envs=16,
    ),
}


def job_for(workload, seed):
    if workload.algo == "ppo":
        cadence = {
            "batch_size": workload.envs * workload.settings["n_steps"] // 4
        } | PLAIN_EXPLORATION
    else:
        cadence = {"train_freq": workload.envs}
    sizes = {"envs": workload.envs, "steps": workload.envs * workload.steps_each}
    return workload.settings | cadence | sizes | {"seed": seed}


def one_round(workload, seed):
    """For each library: steps a second, and the command's other seconds."""
    job, flags = (
        job_for(workload, seed),
        (f"--algo={workload.algo}", "--preset=none", "--device=cpu"),
    )
    with harness.train_hotlap(workload.env, job | {"eval_episodes": 0}, *flags) as result:
        results = {"Hotlap": result}
    results["Rejax"] = harness.run_rejax(
        job | {"env": workload.env, "algo": workload.algo, "seeds": 1}
    )
    return {
        name: (rate := own["steps_per_second"], own["command_seconds"] - job["steps"] / rate)
        for name, own in results.items()
    }


def report(name, count):
    """Prints the table, and returns each round's ratio."""
    workload = WORKLOADS[name]
    print(f"\n{name}  {workload.about}")
    print("| Hotlap, steps/s | Rejax | Ratio | Hotlap starts in, s | Rejax |")
    print("|---" * 5 + "|")
    rounds = [one_round(workload, seed) for seed in range(count)]
    rates, starts = (
        [[each[library][column] for each in rounds] for library in ("Hotlap", "Rejax")]
        for column in range(2)
    )
    ratios = [ours / theirs for ours, theirs in zip(*rates, strict=True)]
    cells = [*(spread(own, ",.0f") for own in rates), spread(ratios, ".2f")]
    cells += [spread(own, ".1f") for own in starts]
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for name in WORKLOADS:
        report(name, arguments.rounds)


if __name__ == "__main__":
    main()
