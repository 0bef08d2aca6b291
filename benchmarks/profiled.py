"""Train each algorithm on each of its runners under a sampling profiler's timer of 1 kHz.

Each runs in the main thread and in another, with a small network and with one that XLA compiles.
On `sync`, the weights have to be those of a run with no timer.

python benchmarks/profiled.py
"""

import concurrent.futures
import functools
import signal
import sys
import tempfile
from pathlib import Path

import hotlap
from hotlap.api.code import ALGORITHMS

ROLLOUTS = {"steps": 2048, "envs": 4, "n_steps": 128}
REPLAY = {"steps": 200, "learning_starts": 100, "batch_size": 512}
EPOCHS = ROLLOUTS | {"batch_size": 512, "n_epochs": 4}
OWN = {"ppo": EPOCHS, "pqn": EPOCHS, "a3c": ROLLOUTS}


def weights_after(algo, runner, width):
    env = "CartPole-v1" if algo in ("dqn", "pqn") else "Pendulum-v1"
    options = OWN.get(algo, REPLAY) | {"runner": runner, "hidden": [width] * 2, "preset": "none"}
    options |= {"workers": 1} if runner in ("hogwild", "ray") else {}
    with tempfile.TemporaryDirectory() as out:
        hotlap.train(env, algo, out=out, quiet=True, eval_episodes=0, **options)
        return max(Path(out).glob("checkpoints/*/model.safetensors")).read_bytes()


def main():
    signals, differing = [], 0
    signal.signal(signal.SIGPROF, lambda *_: signals.append(1))
    for algo, cls in ALGORITHMS.items():
        for runner in cls.runners:
            for width in (256,) if runner == "ray" else (32, 256):
                train = functools.partial(weights_after, algo, runner, width)
                calm = train() if runner == "sync" else None
                signals.clear()
                signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
                found = train(), concurrent.futures.ThreadPoolExecutor().submit(train).result()
                signal.setitimer(signal.ITIMER_PROF, 0)
                differing += bool(calm) and found != (calm, calm)
                verdict = f"the same weights: {found == (calm, calm)}" if calm else "trained"
                print(f"{algo} on {runner}, {width} wide, {len(signals):,} signals: {verdict}")
    sys.exit(differing)


if __name__ == "__main__":
    main()
