"""Train each algorithm on each of its runners under a sampling profiler's timer of 1 kHz.

Each runs in the main thread and in another, with a small network, one that threads share, and one
that XLA compiles. On `sync`, the weights have to be those of a run with no timer.

python benchmarks/profiled.py
"""

import concurrent.futures
import functools
import signal
import sys
import tempfile
from pathlib import Path

from networks import left_to_xla

import hotlap
from hotlap.config.code import FROM_SCRATCH

ROLLOUTS = {"steps": 2048, "envs": 4, "n_steps": 128}
REPLAY = {"steps": 200, "learning_starts": 100, "batch_size": 512}
EPOCHS = ROLLOUTS | {"batch_size": 512, "n_epochs": 4}
OWN = {"ppo": EPOCHS, "pqn": EPOCHS, "a3c": ROLLOUTS}
NETWORKS = {"small": {"hidden": [32, 32]}, "large": {"hidden": [256, 256]}}
NETWORKS["XLA"] = NETWORKS["large"] | {"network": left_to_xla}


def weights_after(algo, runner, network):
    env = "CartPole-v1" if algo in ("dqn", "pqn") else "Pendulum-v1"
    options = OWN.get(algo, REPLAY) | NETWORKS[network] | {"runner": runner, "preset": "none"}
    options |= {"workers": 1} if runner in ("hogwild", "ray") else {}
    with tempfile.TemporaryDirectory() as out:
        hotlap.train(env, algo, out=out, quiet=True, eval_episodes=0, **options)
        return max(Path(out).glob("checkpoints/*/model.safetensors")).read_bytes()


def main():
    signals, differing = [], 0
    signal.signal(signal.SIGPROF, lambda *_: signals.append(1))
    for algo, cls in FROM_SCRATCH.items():
        for runner in cls.runners:
            for network in ["large"] if runner == "ray" else NETWORKS:
                train = functools.partial(weights_after, algo, runner, network)
                calm = train() if runner == "sync" else None
                signals.clear()
                signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
                found = train(), concurrent.futures.ThreadPoolExecutor().submit(train).result()
                signal.setitimer(signal.ITIMER_PROF, 0)
                differing += bool(calm) and found != (calm, calm)
                verdict = f"the same weights: {found == (calm, calm)}" if calm else "trained"
                print(f"{algo} on {runner}, {network}, {len(signals):,} signals: {verdict}")
    sys.exit(differing)


if __name__ == "__main__":
    main()
