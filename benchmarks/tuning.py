"""What `hotlap tune` gains in ten minutes, and its trials an hour beside Optuna with SB3.

python benchmarks/tuning.py gain     # about 35 minutes
python benchmarks/tuning.py rate     # about six minutes

A gain is checked here again, on five seeds and on episodes that the search never had.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

import hotlap

TASKS = "LunarLander-v3", "Hopper-v5", "FrozenLake8x8-v1"
RATE_TASK, RATE_STEPS, RATE_TRIALS = "CartPole-v1", 20_000, 120
FRESH_SEED = 5000


def gain(env, seconds, folder):
    options = {"preset": "none", "quiet": True}
    began = time.perf_counter()
    found = hotlap.tune(env, max_seconds=seconds, out=folder / "search", **options)
    print(f"{env}: {len(found.trials)} trials in {time.perf_counter() - began:.0f} s")
    print(f"  {found.settings}")
    for each in found.checks[-2:]:
        print(f"  its final, {each.name}: {describe(each.score)}")
    print(f"  its gain: {describe(found.gain)}", flush=True)
    options |= {"seed": FRESH_SEED, "seeds": 5, "eval_episodes": 0}
    usual = hotlap.train(env, out=folder / "defaults", **options)
    tuned = hotlap.train(config=found.config, out=folder / "tuned", **options)
    episodes = 20 if env.startswith("Hopper") else 100
    both = hotlap.evaluate([usual, tuned], episodes=episodes, seed=FRESH_SEED).runs
    for name, each in zip(("defaults", "tuned"), both, strict=True):
        seeds = "; ".join(f"{scores.mean:.4g}" for scores in each.seeds)
        print(f"  again, {name}: {describe(each.score)}, from {seeds}")
    print(f"  again, the gain: {describe(both[1].over(both[0]))}", flush=True)


def describe(interval):
    return "{:.4g} ({:.4g} to {:.4g})".format(*interval)


def rate(folder):
    """Both have PPO's ranges, eight environments, TPE, the same stops, and a process on each core.

    The time is from the command to the last trial's end, with no compilation cache.
    """
    job = {"env": RATE_TASK, "steps": RATE_STEPS, "trials": RATE_TRIALS, "jobs": os.cpu_count()}
    job |= {"ranges": dict(hotlap.PPO.ranges), "file": str(folder / "peer.log")}
    own = [sys.executable, "-m", "hotlap", "tune", RATE_TASK, "--preset=none", "--seeds=2"]
    own += [f"--steps={RATE_STEPS}", f"--trials={RATE_TRIALS}", f"--out={folder / 'own'}"]
    peer = [harness.peers_python(), harness.HERE / "peer_optuna.py", json.dumps(job)]
    rates = {}
    for name, command in ("Hotlap", own), ("Optuna with SB3", peer):
        began, variables = time.perf_counter(), os.environ | {"HOTLAP_CACHE": "off"}
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=variables, **pipes) as process:
            ends = [(time.perf_counter(), x) for x in process.stderr if x.startswith("Trial ")]
        if process.returncode or len(ends) != RATE_TRIALS:
            sys.exit(f"{name} failed after {len(ends)} trials.")
        rates[name] = 3600 * len(ends) / (ends[-1][0] - began)
        stopped = sum("stopped early" in line for _, line in ends)
        print(f"{name}: {rates[name]:,.0f} trials an hour; {stopped} of {len(ends)} stopped early")
    print(f"Ratio: {rates['Hotlap'] / rates['Optuna with SB3']:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["gain", "rate"])
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for env in arguments.tasks if arguments.what == "gain" else [None]:
        with tempfile.TemporaryDirectory() as folder:
            gain(env, arguments.seconds, Path(folder)) if env else rate(Path(folder))


if __name__ == "__main__":
    main()
