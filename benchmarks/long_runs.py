"""Whether memory stays flat over a long run and over a sweep, and what checkpoints cost.

python benchmarks/long_runs.py memory
python benchmarks/long_runs.py sweep
python benchmarks/long_runs.py checkpoints
"""

import argparse
import gc
import json
import sys
import tempfile
import time

import harness
import psutil
from networks import left_to_xla

import hotlap
from hotlap.compute import programs
from hotlap.monitor.monitor import Monitor

USUAL = 100_000
# A replay grows until it is full, so these are full at the usual length.
_DQN = {"algo": "dqn", "envs": 16, "train_freq": 64, "buffer_size": USUAL // 2, "replay": "per"}
MEMORY = {
    "PPO on sync": {"n_epochs": 2},
    "DQN on sync": _DQN,
    "DQN on asl": _DQN | {"runner": "asl"},
    "A3C on hogwild": {"algo": "a3c", "envs": 16},
    "A3C on ray": {"algo": "a3c", "envs": 64, "runner": "ray"},
}
_TD3 = {"algo": "td3", "env": "Pendulum-v1", "steps": 40, "learning_starts": 32}
SWEEP = {
    "PPO": {"steps": 1024},
    "TD3, 256x256": _TD3,
    "TD3, 256x256, in XLA": _TD3 | {"network": left_to_xla},
}
CHECKPOINTS = {"PPO": {}, "DQN": {"algo": "dqn"}, "A3C": {"algo": "a3c"}}


def train(env="CartPole-v1", **options):
    with tempfile.TemporaryDirectory() as out:
        return hotlap.train(env, preset="none", out=out, quiet=True, **options)


def memory(options):
    """That of the process and its workers, with shared pages counted once."""
    sizes = []

    def weigh(event):
        if event.kind == "log" and event.step >= USUAL * (len(sizes) + 1):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            sizes.append(sum(member.memory_full_info().pss for member in family) / 1e6)

    train(steps=10 * USUAL, eval_every=USUAL // 2, eval_episodes=2, callback=weigh, **options)
    return f"MB after each {USUAL:,} steps: {', '.join(f'{size:.0f}' for size in sizes)}"


def sweep(options):
    """200 trials in this process, each with another learning rate and discount."""
    compiled, compile_anew, marks = [], programs._compile, []
    programs._compile = lambda *arguments: compiled.append(1) or compile_anew(*arguments)
    for trial in range(1, 201):
        train(learning_rate=1e-3 + trial * 1e-6, gamma=1 - trial / 2000, eval_episodes=1, **options)
        if trial in (1, 10, 50, 100, 200):
            gc.collect()
            maps, size = psutil.Process().memory_maps(grouped=False), psutil.Process().memory_info()
            marks.append(
                f"{trial}: {size.rss / 1e6:.0f} MB, {len(maps)} maps, {len(compiled)} programs"
            )
    return "after trial " + "; ".join(marks)


def checkpoints(options):
    seconds, save = [], Monitor._save

    def timed(monitor):
        start = time.perf_counter()
        save(monitor)
        seconds.append(time.perf_counter() - start)

    Monitor._save = timed
    run = train(**options)
    return f"{sum(seconds):.2f} s of {run.seconds:.1f}: {sum(seconds) / run.seconds:.1%}; target 3%"


def main():
    suites = {"memory": (memory, MEMORY), "checkpoints": (checkpoints, CHECKPOINTS)}
    suites["sweep"] = sweep, SWEEP
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--only", help="run this case, in this process")
    arguments = parser.parse_args()
    measure, cases = suites[arguments.suite]
    if arguments.only:
        print(json.dumps({"result": measure(cases[arguments.only])}))
        return
    print(harness.describe_machine())
    for name in cases:
        line = [sys.executable, __file__, arguments.suite, "--only", name]
        print(f"{name}: {harness.last_json(line)['result']}", flush=True)


if __name__ == "__main__":
    main()
