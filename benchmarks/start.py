"""A short run's first and second start, as ratios to importing JAX and Gymnasium.

python benchmarks/start.py
"""

import subprocess
import sys
import tempfile
import time

import harness

ROUNDS = 7
TARGET = 1.8
BARE = "-c", "import jax, gymnasium"
TRAIN = "-m", "hotlap", "train", "CartPole-v1", "--steps", "256"


def seconds(arguments, folder):
    start, variables = time.perf_counter(), harness.variables(cache=f"{folder}/cache")
    command = [sys.executable, *arguments]
    subprocess.run(command, capture_output=True, env=variables, cwd=folder, check=True)
    return time.perf_counter() - start


def one_round():
    with tempfile.TemporaryDirectory() as folder:
        return [seconds(arguments, folder) for arguments in (BARE, TRAIN, TRAIN)]


def main():
    print(harness.describe_machine())
    bare, *starts = zip(*(one_round() for _ in range(ROUNDS)), strict=True)
    print(f"Bare imports: {harness.spread(bare, '.2f')} s. The second start's target is {TARGET}.")
    for name, times in zip(("First", "Second"), starts, strict=True):
        ratios = harness.spread([a / b for a, b in zip(times, bare, strict=True)], ".2f")
        print(f"{name} start: {harness.spread(times, '.2f')} s; ratio {ratios}")


if __name__ == "__main__":
    main()
