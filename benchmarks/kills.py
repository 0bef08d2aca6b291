"""Runs that are killed with SIGKILL at random moments, and resumed, against runs left alone.

python benchmarks/kills.py --kills 100

Half the kills come at a random time while training. The others come at a random one of a save's
operations on files. It needs fork, so it does not run on Windows.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import harness
import numpy as np

import hotlap
from hotlap.api import resume, train  # noqa: F401  (once, and not in each life)
from hotlap.runs.folder import RunFolder

_REPLAY = {"hidden": [8], "batch_size": 8, "learning_starts": 16, "train_freq": 4, "envs": 2}
_REPLAY |= {"buffer_size": 150}
CASES = {
    "ppo": ("CartPole-v1", {"envs": 2, "n_steps": 16, "n_epochs": 2, "recurrent": "gru"}),
    "a3c": ("Pendulum-v1", {"envs": 2, "runner": "sync"}),
    "dqn": ("Taxi-v4", _REPLAY | {"n_steps": 3, "replay": "per", "target_update_interval": 50}),
    "pqn": ("Taxi-v4", {"envs": 2, "n_steps": 16, "n_epochs": 2}),
    "td3": ("Pendulum-v1", _REPLAY | {"replay": "lap"}),
    "sac": ("Pendulum-v1", _REPLAY),
    "ppo-jax": ("phys2d/CartPole-v1", {"envs": 2, "n_steps": 16, "n_epochs": 2, "backend": "jax"}),
    "dqn-jax": ("phys2d/CartPole-v1", _REPLAY | {"replay": "per", "backend": "jax"}),
    "dqn-self-play": ("pettingzoo.classic.tictactoe_v3:env", _REPLAY),
}
_STEPS_A_LIFE = 640
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")


def doom(out, number, rng):
    """Arrange for this process to be killed, in its life of this number."""

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    in_a_save, timer = number % 2, threading.Timer(rng.uniform(0, 0.03), die)
    operations_left, armed = rng.randrange(60), False

    def hook(event, arguments):
        nonlocal operations_left, armed
        if event not in _FILE_EVENTS or str(out) not in str(arguments[0]):
            return
        if not armed:
            # Most lives get as far as a new checkpoint, so that the next has something to restore.
            name = Path(arguments[1]).name if event == "os.rename" else ""
            armed = name == "config.toml" if number % 5 == 4 else name.isdigit() and int(name) > 0
        elif in_a_save and (operations_left := operations_left - 1) < 0:
            die()
        elif not in_a_save and not timer.ident:
            timer.start()

    sys.addaudithook(hook)


def life(algo, out, steps, *fate):
    """Train or resume in a process of its own, as after a pre-emption. True if it was killed."""
    if not (pid := os.fork()):
        try:
            if fate:
                doom(out, *fate)
            env, settings = CASES[algo]
            cadence = {"checkpoint_every": 96, "log_every": 40, "eval_every": 200}
            settings |= cadence | {"eval_episodes": 1, "eval_max_steps": 20, "steps": steps}
            if (out / "config.toml").exists():
                hotlap.resume(out, quiet=True)
            else:
                hotlap.train(env, algo[:3], preset="none", out=out, quiet=True, **settings)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"{algo} failed with status {status}")
    return bool(status)


def outcome(out):
    """The last and the best weights, the learning metrics, and the files."""
    checkpoints = RunFolder(out).checkpoints
    weights = [checkpoints.open(which).model() for which in ("last", "best")]
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    rows = [{key: value for key, value in row.items() if "second" not in key} for row in rows]
    files = {str(path.relative_to(out)) for path in out.rglob("*") if "tfevents" not in path.name}
    return weights, rows, sorted(files - {".lock"})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    harness.add_choices(parser, "algorithms", CASES)
    parser.add_argument("--kills", type=int, default=100, help="over all the algorithms")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    algorithms = arguments.algorithms or list(CASES)
    each = -(-arguments.kills // len(algorithms))
    for algo in algorithms:
        with tempfile.TemporaryDirectory() as folder:
            alone, killed, steps = (
                Path(folder, "alone"),
                Path(folder, "killed"),
                each * _STEPS_A_LIFE,
            )
            life(algo, alone, steps)
            kills, reached = 0, []
            for number in range(each):
                kills += life(
                    algo, killed, steps, number, random.Random(f"{algo} {arguments.seed} {number}")
                )
                reached.append(max(RunFolder(killed).checkpoints.steps(), default=None))
            life(algo, killed, steps)
            np.testing.assert_equal(outcome(killed), outcome(alone), err_msg=algo)
        print(
            f"{algo}: the same after {kills} kills, resumed from {reached} of {steps}", flush=True
        )


if __name__ == "__main__":
    main()
