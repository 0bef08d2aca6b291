"""W15: seconds from the command to a return of 900 on Playground's CartpoleBalance, on a CPU.

python benchmarks/playground.py

Both sides run PPO, compile everything anew, and are evaluated alike.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import harness

ENV = "playground/CartpoleBalance"
GOAL = {"score": 900, "every": 16_384, "episodes": 10, "seconds": 150}
STEPS = 512 * GOAL["every"]

HOTLAP = {"envs": 64, "n_steps": 32, "batch_size": 256, "n_epochs": 8, "gamma": 0.99}
HOTLAP |= {"learning_rate": 1e-3, "train_max_episode_steps": 200}
BRAX = {"num_envs": 64, "unroll_length": 32, "batch_size": 16, "num_minibatches": 4}
BRAX |= {"num_updates_per_batch": 8, "discounting": 0.99, "learning_rate": 1e-3}
BRAX |= {"reward_scaling": 0.1, "entropy_cost": 0.0, "num_resets_per_eval": 1}
BRAX |= {"clipping_epsilon": 0.2, "max_grad_norm": 0.5}
BRAX["normalize_observations"] = False  # With it, no settings that were tried reached the goal.
BRAX["network_factory"] = {
    "policy_hidden_layer_sizes": [64, 64],
    "value_hidden_layer_sizes": [64, 64],
    "distribution_type": "normal",
    "noise_std_type": "log",
    "init_noise_std": 0.6,
}


def hotlap_finish(seed):
    settings = HOTLAP | {"seed": seed, "steps": STEPS, "stop_at": GOAL["score"]}
    settings |= {"eval_every": GOAL["every"], "eval_episodes": GOAL["episodes"]}
    with harness.train_hotlap(ENV, settings, "--preset=none", "--device=cpu") as result:
        metrics = Path(result["out"], "metrics.jsonl")
        last = json.loads(metrics.read_text().splitlines()[-1])
        reached_at = metrics.stat().st_mtime if last["eval/return"] >= GOAL["score"] else math.inf
    return reached_at - result["started"], last["step"]


def brax_finish(seed, xla_flags=""):
    job = {"env": ENV, "seed": seed, "device": "cpu", "goal": GOAL, "xla_flags": xla_flags}
    result = harness.run_brax(job | {"settings": BRAX | {"num_timesteps": STEPS}})
    return result.get("reached_at", math.inf) - result["started"], result["steps"]


SIDES = {
    "Hotlap": hotlap_finish,
    "Brax": brax_finish,
    # Hotlap chooses XLA's older code generator by itself, and a user of Brax can too.
    "Brax, older generator": lambda seed: brax_finish(seed, "--xla_cpu_use_fusion_emitters=false"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="tune on 10 and up")
    seeds, medians = parser.parse_args().seeds, []
    print(harness.describe_machine())
    for name, finish in SIDES.items():
        finishes = list(map(finish, seeds))
        medians.append(statistics.median(seconds for seconds, _ in finishes))
        each = "; ".join(f"{seconds:.1f} s at {steps:,}" for seconds, steps in finishes)
        ratio = f"{medians[-1] / medians[0]:.2f}" if max(medians) < math.inf else "not known"
        print(f"{name:<24}{each}; ratio of medians {ratio}", flush=True)


if __name__ == "__main__":
    main()
