"""A real cluster of two nodes on loopback, which `ray start` makes and `--address` joins."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import hotlap
from hotlap.runs.folder import RunFolder

from helpers import command_line, listening, rows, wait_until, weights

pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="POSIX signals"),
    pytest.mark.usefixtures("ray_token"),
]

# Two files, which only the laptop has. Each process notes every step that it takes.
NOTES = """
import os, time

def note(folder, pause):
    assert "runtime_resources" in __file__
    with open(f"{folder}/{os.environ['NODE']}-{os.getpid()}", "a") as file:
        file.write(".")
        count = file.tell()
    if len(os.listdir(folder)) < 3:
        time.sleep(pause)
    return count
"""
MINE = """
import os
import gymnasium as gym, numpy as np
import notes

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)
    def __init__(self, folder, pause=0):
        self.folder, self.pause = folder, pause
    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}
    def step(self, action):
        name = os.getpid() / 2**24, notes.note(self.folder, self.pause) / 2**24
        return np.float32(name), float(action), True, False, {}
"""

# Ray puts the working folder on each worker's path, where another machine would find nothing.
BLIND = """
import sys

def hide(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith({laptop!r}):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(hide)
"""

# The command `ray`. One variable both keeps a node on loopback and stops the command from adding
# a second node, so the command alone is told that it is not set.
RAY = """
import types
from ray.scripts import scripts

constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill(node):
    """As a power cut would. `ray stop` would end every Ray on this machine."""
    if node.poll() is None:
        parent = psutil.Process(node.pid)
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        node.wait()


@pytest.fixture
def cluster(laptop, monkeypatch):
    """Its address, and the node that is not its head."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Ray takes 15 seconds to give a node up. A slow answer still has its usual ten.
    monkeypatch.setenv("RAY_health_check_period_ms", "300")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        Path(folder, "sitecustomize.py").write_text(BLIND.format(laptop=str(laptop)))

        def start(name, *flags):
            line = [sys.executable, "-c", RAY, "start", "--block", "--num-cpus=1"]
            line += ["--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
            line += ["--min-worker-port=0", "--max-worker-port=0", *flags]
            own = {
                "NODE": name,
                "RAY_TMPDIR": folder,
                "PYTHONUNBUFFERED": "1",
                "PYTHONPATH": folder,
            }
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            node = subprocess.Popen(line, cwd=folder, env=os.environ | own, **pipes)
            stack.enter_context(node.stdout)
            stack.callback(kill, node)
            said = ""
            while "Ray runtime started" not in said:
                said += (more := node.stdout.readline())
                assert more, said
            for process in psutil.Process(node.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    assert all(address.is_loopback for address in listening([process]))
            return node

        address = f"127.0.0.1:{(port := free_port())}"
        start("head", "--head", f"--port={port}", "--include-dashboard=false")
        yield address, start("other", f"--address={address}")


@pytest.fixture
def laptop(tmp_path):
    for name in ("laptop", "notes"):
        (tmp_path / name).mkdir()
    (tmp_path / "laptop" / "notes.py").write_text(NOTES)
    (tmp_path / "laptop" / "mine.py").write_text(MINE)
    return tmp_path / "laptop"


@pytest.mark.parametrize(
    ("algo", "own"),
    [
        ("a3c", "n_steps=8 gradients_per_update=2"),
        ("ppo", "n_steps=8 n_epochs=2 batch_size=8 exchange_every=epoch"),
        ("dqn", "send_every=8 learning_starts=16 hidden=8 replay=per learning_rate=0.01"),
    ],
)
def test_a_killed_node_is_replaced_and_every_step_counts_once(algo, own, cluster, laptop, out):
    (address, node), notes = cluster, laptop.with_name("notes")
    words = "train", "mine.py:Mine", f"--env-arg=folder={notes}", "--env-arg=pause=0.1"
    sizes = "--envs=2", "--workers=2", "--steps=1600", "--set=eval_episodes=0", "--json"
    flags = f"--algo={algo}", f"--address={address}", f"--out={out}"
    line = command_line(*words, *sizes, *flags, *[f"--set={each}" for each in own.split()])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=laptop, **pipes) as run:

        def under_way():
            assert run.poll() is None, run.stderr.read()
            return sum(file.stat().st_size > 12 for file in notes.iterdir()) == 2

        try:
            wait_until(under_way)
            kill(node)
            printed, said = run.communicate(timeout=240)
        finally:
            run.kill()
    assert run.returncode == 0, said
    assert "died. Another takes its place" in said
    nodes = sorted(file.name.partition("-")[0] for file in notes.iterdir())
    assert nodes == ["head", "head", "other"]

    steps, last = json.loads(printed)["steps"], rows(out)[-1]
    # Only the rollouts under way at the death, and at the end, are not counted.
    assert 1600 <= steps <= sum(file.stat().st_size for file in notes.iterdir()) <= steps + 2 * 8
    assert steps == last["episodes"] == last["worker/0/steps"] + last["worker/1/steps"]
    assert hotlap.load(out).probabilities([0, 0])[1] > 0.8
    if algo == "dqn":
        replay = RunFolder(out).checkpoints.to_resume().state()["runner"]["buffer"]["replay"]
        names = [tuple(row[-2:]) for _, piece in replay["storage"]["tables"][0] for row in piece]
        assert len(set(names)) == len(names) == steps
    else:
        assert steps == weights(out)["normaliser.moments.0.samples"]
        assert any(
            row.get("worker/0/value_loss") != row.get("worker/1/value_loss") for row in rows(out)
        )


def test_seeds_are_spread_over_the_nodes_copied_back_and_resumed_there(cluster, laptop, out):
    notes = laptop.with_name("notes")
    small = ["--set=hidden=8", "--set=learning_starts=16", "--set=eval_episodes=0", "--algo=dqn"]
    first = "train", "mine.py:Mine", f"--env-arg=folder={notes}", f"--out={out}", *small
    for words in ([*first, "--seeds=2", "--steps=40"], ["resume", out, "--steps=80"]):
        line = command_line(*words, f"--address={cluster[0]}", "--json")
        done = subprocess.run(line, capture_output=True, text=True, cwd=laptop)
        assert done.returncode == 0, done.stderr
    assert [run["out"] for run in json.loads(done.stdout)["runs"]] == [
        str(out / f"seed-{s}") for s in (0, 1)
    ]
    assert len({file.name.partition("-")[0] for file in notes.iterdir()}) == 2
    assert sum(file.stat().st_size for file in notes.iterdir()) == 2 * 80
    for folder in out.glob("seed-*"):
        assert [row["step"] for row in rows(folder)] == [*range(1, 17), *range(20, 81, 4)]
        assert RunFolder(folder).checkpoints.steps() == [72, 80]
        assert RunFolder(folder).checkpoints.to_resume().step == 80


def test_trials_are_spread_over_the_nodes_with_a_process_on_each(cluster, laptop, out):
    notes = laptop.with_name("notes")
    small = ["--set=hidden=8", "--set=learning_starts=16", "--set=eval_episodes=2", "--algo=dqn"]
    words = "tune", "mine.py:Mine", f"--env-arg=folder={notes}", f"--out={out}", "--steps=40"
    search = "--trials=3", "--seeds=2", "--search=gamma=choice(0.5,0.99)"
    line = command_line(*words, *small, *search, f"--address={cluster[0]}", "--json")
    done = subprocess.run(line, capture_output=True, text=True, cwd=laptop)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["trials"] == 3
    nodes = [file.name.partition("-")[0] for file in notes.iterdir()]
    assert len(nodes) == len(set(nodes)) == 2
    assert RunFolder(out / "final/defaults/seed-1").checkpoints.steps()[-1] == 40
