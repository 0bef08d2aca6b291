"""Goal environments with default settings, and with the same settings but no hindsight.

pip install highway-env==1.12.2 gymnasium-robotics==1.4.2
python benchmarks/goals.py                 # all: about 65 minutes on one core
python benchmarks/goals.py bits --seeds 1
"""

import argparse
import resource
import statistics
from typing import NamedTuple

import harness

import hotlap
from hotlap.config.code import ALGORITHMS


class Case(NamedTuple):
    env: str
    algo: str
    steps: int
    success: str
    """The key of `info` that is true at a step that reaches the goal."""


CASES = {
    "bits": Case("tasks:BitFlipping", "dqn", 60_000, "is_success"),
    "parking": Case("highway_env:parking-v0", "sac", 80_000, "is_success"),
    "maze": Case("gymnasium_robotics:PointMaze_Medium-v3", "sac", 160_000, "success"),
}


def report(case, seed, her):
    settings = {"seed": seed, "steps": case.steps, "threads": 1, "eval_episodes": 0}
    settings |= {"metrics": f"{case.success}:max"}
    if not her:
        same = ALGORITHMS[case.algo].goal_defaults.items()
        settings |= {k: list(v) if isinstance(v, tuple) else v for k, v in same} | {"her": "false"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with harness.train_hotlap(case.env, settings, f"--algo={case.algo}") as run:
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        scores = hotlap.evaluate(run["out"], case.env, episodes=100, checkpoint="last")
    print(
        f"  seed {seed}, {'with' if her else 'no'} hindsight: "
        f"{statistics.mean(scores.metrics[case.success]):.0%} succeed, return {scores.mean:.2f}; "
        f"trained for {seconds:.0f} s of CPU time",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    harness.add_choices(parser, "cases", CASES)
    parser.add_argument("--seeds", type=int, default=3, help="use seeds 0 to this less one")
    parser.add_argument("--controls", type=int, default=1, help="the same, with no hindsight")
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for name in arguments.cases or CASES:
        print(name)
        for her, seeds in (True, arguments.seeds), (False, arguments.controls):
            for seed in range(seeds):
                report(CASES[name], seed, her)


if __name__ == "__main__":
    main()
