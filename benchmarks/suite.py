"""What the defaults learn on small public tasks, in 100,000 steps with no preset and no setting.

python benchmarks/suite.py                           # this checkout
python benchmarks/suite.py . f6c1791 sb3 --seeds 3   # beside a commit or a folder, and SB3's PPO
python benchmarks/suite.py --first-seed 10 --only Taxi --set ent_coef=0.01   # to tune

A score is the last checkpoint's mean return on fresh episodes. Normalised, it is 0 for a poor
policy and 1 for a good one. Those of a commit and of SB3 are kept, and are measured only once.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
from scoring import episodes_for, score

STEPS = 100_000
_RESAMPLES = 2000


class Task(NamedTuple):
    poor: float
    """About that of random actions. On the cliffs, that of never arriving and never falling."""
    good: float
    """Gymnasium's threshold where there is one that can be reached, and else about the best."""


TUNED_ON = {
    "CartPole-v1": Task(20, 475),
    "MountainCar-v0": Task(-200, -110),
    "MountainCarContinuous-v0": Task(-33, 90),
    "Pendulum-v1": Task(-1200, -150),
    "FrozenLake8x8-v1": Task(0, 0.85),
    "Taxi-v4": Task(-190, 8),
    "CliffWalking-v1": Task(-1000, -13),
    "LunarLander-v3": Task(-200, 200),
    "Reacher-v5": Task(-43, -3.75),
    "Hopper-v5": Task(18, 3800),
}
HELD_OUT = {
    "Acrobot-v1": Task(-500, -100),
    "FrozenLake-v1": Task(0.01, 0.7),
    "CliffWalkingSlippery-v1": Task(-1000, -65),
    "InvertedDoublePendulum-v5": Task(50, 9100),
}
TASKS = TUNED_ON | HELD_OUT


def train_here(jobs):
    """In one process, which compiles once for each task, with whichever Hotlap it imports."""
    import hotlap

    for env, seed, settings in jobs:
        # Neither evaluations nor threads change what is learned.
        options = {"steps": STEPS, "seed": seed, "eval_episodes": 0, "threads": 1} | settings
        with tempfile.TemporaryDirectory() as out:
            hotlap.train(env, preset="none", device="cpu", out=out, quiet=True, **options)
            policy = hotlap.load(out, "last")
        print(score(policy.act, env, episodes_for(env), begin=policy.reset), flush=True)


def of_folder(folder, jobs):
    command = sys.executable, __file__, "--jobs", json.dumps(jobs)
    variables = os.environ | {"PYTHONPATH": str(Path(folder, "src").resolve())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
        yield from map(float, process.stdout)
    if process.returncode:
        sys.exit(f"The Hotlap in {folder} failed.")


def of_commit(name, jobs):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=harness.HERE.parent)

    commit = git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()
    files = [harness.kept_result([commit, STEPS, *job]) for job in jobs]
    missing = [job for job, file in zip(jobs, files, strict=True) if not file.exists()]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=git("archive", commit, "src"), cwd=folder, check=True)
        with contextlib.closing(of_folder(folder, missing)) as measured:
            for file in files:
                if not file.exists():
                    file.write_text(str(next(measured)))
                yield float(file.read_text())


def of_sb3(_, jobs):
    for env, seed, _ in jobs:
        job = {"class": "PPO", "env": env, "envs": 1, "seed": seed, "steps": STEPS, "settings": {}}
        job["eval_episodes"] = episodes_for(env)
        yield harness.run_peer_once("SB3, 1 thread", job)["eval_mean"]


def summary(scores):
    """Of (task, seed): the interval resamples each task's seeds (Agarwal et al., 2021)."""
    from hotlap.runs.curves import interquartile_mean

    draws = np.random.default_rng(0).integers(scores.shape[1], size=(_RESAMPLES, *scores.shape))
    resampled = np.take_along_axis(scores[None], draws, -1).reshape(_RESAMPLES, -1)
    low, high = np.percentile(interquartile_mean(resampled.T), [2.5, 97.5])
    middle = interquartile_mean(scores.ravel())
    return f"interquartile mean {middle:.3f} ({low:.3f} to {high:.3f}), mean {scores.mean():.3f}"


def report(subject, envs, seeds, settings):
    measure = of_sb3 if subject == "sb3" else of_folder if Path(subject).is_dir() else of_commit
    results, rows = measure(subject, [(e, seed, settings) for e in envs for seed in seeds]), []
    print(f"\n{subject}, seeds {seeds[0]} to {seeds[-1]}: normalised scores | returns")
    for env in envs:
        returns, (poor, good) = np.array([next(results) for _ in seeds]), TASKS[env]
        rows.append(np.maximum((returns - poor) / (good - poor), 0))
        each = " ".join(f"{x:.2f}" for x in rows[-1]), " ".join(f"{x:.4g}" for x in returns)
        print(f"  {env:26} {each[0]} | {each[1]}", flush=True)
    print(f"  {summary(np.array(rows))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subjects", nargs="*", help="checkouts, commits, or sb3")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="how the tasks' ids start")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--jobs", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.jobs is not None:
        train_here(arguments.jobs)
        return
    if not (envs := [env for env in TASKS if env.startswith(tuple(arguments.only))]):
        parser.error(f"--only matches none of {', '.join(TASKS)}")
    if arguments.set and "sb3" in arguments.subjects:
        parser.error("--set takes Hotlap's settings, so it does not go with sb3")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(harness.describe_machine())
    for subject in arguments.subjects or [str(harness.HERE.parent)]:
        report(subject, envs, seeds, dict(pair.split("=", 1) for pair in arguments.set))


if __name__ == "__main__":
    main()
