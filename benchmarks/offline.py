"""IQL with default settings against cloning, on logs that this records, and then online.

python benchmarks/offline.py                 # all: about 11 minutes on one core
python benchmarks/offline.py maze --seeds 1

IQL is given the log alone. Each score is that of the last checkpoint, on 100 fresh episodes.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import harness
import numpy as np
from tasks import Inventory, Maze

import hotlap

train = functools.partial(hotlap.train, preset="none", threads=1, eval_episodes=0, quiet=True)
_COLUMNS = "observations", "actions", "rewards", "next_observations", "terminations", "truncations"


def episode(env, choose, seed, longest=None, **options):
    (seen, info), steps = env.reset(seed=seed, options=options or None), []
    while not (steps and (steps[-1]["terminations"] or steps[-1]["truncations"])):
        mask = info.get("action_mask")
        after, reward, terminated, truncated, info = env.step(action := choose(seen, mask))
        row = seen, action, reward, after, terminated, truncated or len(steps) + 1 == longest
        steps.append(dict(zip(_COLUMNS, row, strict=True)))
        steps[-1] |= {} if mask is None else {"action_masks": mask}
        seen = after
    return steps


def while_learning(task, steps, each, seed, folder):
    """Episodes of ten policies of an unfinished PPO run, from the untrained one on."""
    env, episodes, seeds = (
        gym.make(task) if isinstance(task, str) else task(),
        [],
        itertools.count(),
    )

    def record(event):
        if event.kind == "checkpoint" and len(episodes) < 10 * each:
            policy = hotlap.load(event.out, event.step, seed=seed)
            choose = functools.partial(policy.act, deterministic=False)
            episodes.extend(episode(env, choose, 10**6 * seed + next(seeds)) for _ in range(each))

    train(task, "ppo", steps=steps, seed=seed, callback=record, out=folder / "recorder")
    return episodes


def short_walks(seed, folder):
    """Of 10 random steps, from anywhere. The goal is 24 steps from the start."""
    rng = np.random.default_rng(seed)
    cells = np.argwhere(np.isin([list(row) for row in Maze.ROWS], [".", "S"]))
    starts = map(tuple, rng.choice(cells, 2000))
    return [episode(Maze(), lambda *_: rng.integers(4), seed, 10, cell=cell) for cell in starts]


CASES = {
    "inventory": (Inventory, functools.partial(while_learning, Inventory, 20_480, 50)),
    "pendulum": ("Pendulum-v1", functools.partial(while_learning, "Pendulum-v1", 51_200, 20)),
    "maze": (Maze, short_walks),
}


def returns_of(episodes):
    return np.array([sum(step["rewards"] for step in steps) for steps in episodes])


def saved(episodes, path):
    steps = [step for each in episodes for step in each]
    np.savez(path, **{name: np.array([step[name] for step in steps]) for name in steps[0]})
    return path


def score(run, env, checkpoint="last"):
    return hotlap.evaluate(run, env, episodes=100, checkpoint=checkpoint).mean


def compare(name, seed, folder):
    env, record = CASES[name]
    episodes = record(seed, folder)
    best = [episodes[i] for i in np.argsort(-returns_of(episodes))[: len(episodes) // 10]]
    log, found = saved(episodes, folder / "log.npz"), {}
    found["log"], found["its best tenth"] = returns_of(episodes).mean(), returns_of(best).mean()
    for label, file in ("clone", log), ("clone of that tenth", saved(best, folder / "best.npz")):
        clone = train(env, "ppo", imitate=file, steps=0, seed=seed, out=folder / label)
        found[label] = score(clone, env)
    before = time.process_time()
    run = train(dataset=log, seed=seed, out=folder / "iql")
    found["IQL's CPU seconds"], found["IQL"] = time.process_time() - before, score(run, env)
    if name != "maze":
        kept = {"checkpoint_every": 1000, "keep_checkpoints": 20}
        online = train(env, init_from=run, steps=15_000, seed=seed, out=folder / "online", **kept)
        scores = [score(online, env, step) for step in (6000, 7000, 10_000, 15_000)]
        found["then online"], found["its lowest"] = scores[-1], min(scores)
    print(f"  seed {seed}: {', '.join(f'{k} {x:,.2f}' for k, x in found.items())}", flush=True)


_WRITE_A_LOG = """
import sys, numpy as np
rng, steps = np.random.default_rng(0), int(sys.argv[2])
seen, actions = (rng.random((steps + 1, width), np.float32) for width in (39, 8))
np.savez(
    sys.argv[1], observations=seen[:-1], actions=actions[:-1], rewards=seen[1:, 0],
    terminations=np.arange(steps) % 500 == 499, truncations=np.zeros(steps, bool),
)
"""


def memory(folder):
    """Another process writes the log, since a child's peak starts from its parent's."""
    for steps in 10**4, 10**6:
        log = folder / f"{steps}.npz"
        subprocess.run([sys.executable, "-c", _WRITE_A_LOG, log, str(steps)], check=True)
        words = (
            "train",
            "--dataset",
            log,
            "--steps=1000",
            "--set=threads=1",
            "--out",
            folder / str(steps),
        )
        command = [sys.executable, "-m", "hotlap", *words]
        run = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=harness.variables())
        _, status, used = os.wait4(run.pid, 0)
        assert status == 0
        print(
            f"  {steps:,} steps, {log.stat().st_size / 1e6:,.0f} MB: a peak of "
            f"{used.ru_maxrss * 1024 / 1e6:,.0f} MB, and {sum(used[:2]):.1f} s of CPU time"
        )


def main():
    parser, names = argparse.ArgumentParser(description=__doc__.splitlines()[0]), ["memory", *CASES]
    harness.add_choices(parser, "cases", names)
    parser.add_argument("--seeds", type=int, default=3, help="use seeds 0 to this less one")
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for name in sorted(arguments.cases or names, key=names.index):
        print(name, flush=True)
        for seed in range(1 if name == "memory" else arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                memory(Path(folder)) if name == "memory" else compare(name, seed, Path(folder))


if __name__ == "__main__":
    main()
