"""The ray runner, on real Ray. Each Ray is in a process of its own, and on loopback."""

import importlib.util
import ipaddress
import json
import os
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import psutil
import pytest

import hotlap
from hotlap.runners.ray.janitor import MARK
from hotlap.runs.folder import RunFolder

from helpers import TOYS, command_line, has_ended, rows, run_script, wait_until, weights

TWO_NODES = """
import os, sys
os.environ["RAY_TMPDIR"] = sys.argv[1]
from ray.cluster_utils import Cluster

cluster = Cluster()
sizes = {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster.add_node(include_dashboard=False, **sizes)
cluster.add_node(**sizes)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""

# Two files, which only the laptop has. Each process notes every step that it takes.
NOTES = """
import os, pathlib, time

def note(folder):
    import ray
    assert "runtime_resources" in __file__
    with open(f"{folder}/{ray.get_runtime_context().get_node_id()}-{os.getpid()}", "a") as file:
        file.write(".")
    if len(os.listdir(folder)) < 3:
        time.sleep(0.1)
"""
MINE = """
import gymnasium as gym, numpy as np
import notes

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def __init__(self, folder):
        self.folder = folder
    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}
    def step(self, action):
        notes.note(self.folder)
        return np.ones(1, np.float32), float(action), True, False, {}
"""

pytestmark = pytest.mark.usefixtures("ray_token")


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        subprocess.Popen([sys.executable, "-c", TWO_NODES, folder], **pipes) as process,
    ):
        yield next(line.split()[1] for line in process.stdout if line.startswith("address"))


@pytest.mark.parametrize(
    "own", [["--algo=a3c", "--set=gradients_per_update=2"], ["--algo=ppo", "--set=n_epochs=1"]]
)
def test_on_two_nodes_a_killed_worker_is_replaced_and_every_step_counts_once(
    own, cluster, tmp_path
):
    laptop, notes, out = tmp_path / "laptop", tmp_path / "notes", tmp_path / "run"
    for folder in (laptop, notes):
        folder.mkdir()
    (laptop / "notes.py").write_text(NOTES)
    (laptop / "mine.py").write_text(MINE)
    words = "train", f"{laptop}/mine.py:Mine", f"--env-arg=folder={notes}", f"--address={cluster}"
    sizes = "--envs=2", "--workers=2", "--steps=2400", "--set=n_steps=8", "--set=eval_episodes=0"
    line = command_line(*words, *sizes, *own, f"--out={out}", "--json")
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:

        def under_way():
            assert run.poll() is None, run.stderr.read()
            return sum(file.stat().st_size > 20 for file in notes.iterdir()) == 2

        try:
            wait_until(under_way)
            nodes, pids = zip(*(file.name.split("-") for file in notes.iterdir()), strict=True)
            os.kill(int(pids[0]), signal.SIGKILL)
            printed, said = run.communicate(timeout=240)
        finally:
            run.kill()
    assert run.returncode == 0, said
    assert len(set(nodes)) == 2
    assert "died. Another takes its place" in said

    steps, last = json.loads(printed)["steps"], rows(out)[-1]
    taken = [file.stat().st_size for file in notes.iterdir()]
    assert len(taken) == 3
    # Only the rollout that the dead worker had begun is not counted.
    assert 2400 <= steps <= sum(taken) <= steps + 8
    assert steps == last["episodes"] == last["worker/0/steps"] + last["worker/1/steps"]
    assert steps == weights(out)["normaliser.moments.0.samples"]
    assert hotlap.load(out).probabilities([0])[1] > 0.8


def test_seeds_are_spread_over_the_nodes_copied_back_and_resumed_there(cluster, tmp_path):
    laptop, notes, out = tmp_path / "laptop", tmp_path / "notes", tmp_path / "run"
    for folder in (laptop, notes):
        folder.mkdir()
    (laptop / "notes.py").write_text(NOTES.replace("0.1", "0"))
    (laptop / "mine.py").write_text(MINE)
    small = ["--set=hidden=8", "--set=learning_starts=16", "--set=eval_episodes=0", "--algo=dqn"]
    first = "train", f"{laptop}/mine.py:Mine", f"--env-arg=folder={notes}", f"--out={out}", *small
    for words in ([*first, "--seeds=2", "--steps=40"], ["resume", out, "--steps=80"]):
        line = command_line(*words, f"--address={cluster}", "--json")
        done = subprocess.run(line, capture_output=True, text=True)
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


def test_a_private_ray_stays_on_loopback_and_is_gone_after_a_signal(out):
    words = "train", f"{TOYS}:Counter", "--algo=a3c", "--runner=ray", "--steps=1e9", f"--out={out}"
    line = command_line(*words, "--workers=3", "--set=checkpoint_every=500", "--set=log_every=500")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: max(RunFolder(out).checkpoints.steps(), default=0) > 0)
            master = psutil.Process(process.pid)
            family = master.children(recursive=True)
            listening = [
                ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
                for member in [master, *family]
                for socket in member.net_connections()
                if socket.status == psutil.CONN_LISTEN
            ]
            (folder,) = {member.environ().get(MARK) for member in family} - {None}
            reporting = {member.environ().get("RAY_USAGE_STATS_ENABLED", "0") for member in family}
        finally:
            process.terminate()
        said = process.communicate()[1]
    assert process.returncode == 143, said
    assert len(listening) > 3
    assert all(address.is_loopback for address in listening)
    assert reporting == {"0"}
    assert max(row["train/staleness"] for row in rows(out)) > 0
    wait_until(lambda: all(map(has_ended, family)), seconds=30)
    assert not Path(folder).exists()


ON_OWN_RAY = """
import sys, tempfile
import ray, hotlap
from hotlap import testing
sys.path.append({tests!r})
import toy_envs

with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    options = dict(include_dashboard=False, object_store_memory=100_000_000, _temp_dir=folder)
    ray.init("local", runtime_env={{"env_vars": {{"PYTHONPATH": {tests!r}}}}}, **options)
{body}
    assert ray.is_initialized()
    ray.shutdown()
"""


def on_own_ray(body, folder, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    done = run_script(ON_OWN_RAY.format(tests=str(TOYS.parent), body=body), folder)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def test_a3c_passes_the_two_hardest_probes(tmp_path, monkeypatch):
    body = """
    for probe in testing.ActionAndObservationReward, testing.TimeLimit:
        algo = hotlap.A3C(learning_rate="linear(1e-2, 1e-4)")
        testing.check(algo, probe, runner="ray", workers=2)
        print("passed")
    """
    assert on_own_ray(body, tmp_path, monkeypatch)[0].count("passed") == 2


def test_data_parallel_learning_takes_the_steps_that_sync_would_and_errors_come_back(
    tmp_path, monkeypatch
):
    body = """
    options = dict(envs=4, n_steps=8, n_epochs=3, steps=96, eval_episodes=0, recurrent="gru")
    for algo in "ppo", "pqn":
        hotlap.train(toy_envs.Forced, algo, runner="ray", workers=2, out=f"{algo}/ray", **options)
        hotlap.train(toy_envs.Forced, algo, out=f"{algo}/sync", **options)
    try:
        hotlap.train(lambda: toy_envs.Faulty("raise"), runner="ray", workers=1, **options)
    except hotlap.RunError as error:
        print(error)
    """
    assert "ZeroDivisionError: the user's own bug" in on_own_ray(body, tmp_path, monkeypatch)[0]
    for runs in tmp_path / "ppo", tmp_path / "pqn":
        shared, alone = weights(runs / "ray"), weights(runs / "sync")
        for name, array in alone.items():
            np.testing.assert_allclose(shared[name], array, atol=1e-5, err_msg=name)
        assert rows(runs / "ray")[-1]["updates"] == 9


def test_the_missing_extra_is_named(monkeypatch, out):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(hotlap.UsageError, match=r'pip install "\.\[ray\]"'):
        hotlap.train("CartPole-v1", "a3c", runner="ray", out=out)


def test_on_a_full_cluster_a_run_begins_asks_for_cpus_and_moves_onto_them(tmp_path, monkeypatch):
    body = """
    from ray.util import placement_group, placement_group_table, remove_placement_group
    from hotlap.runners.ray import pool

    pool._SECONDS_TO_RESERVE, pool._WORTH_SHARING, puts, states = 0.2, 0, [], []
    ray.get((other := placement_group([{"CPU": ray.cluster_resources()["CPU"]}])).ready())
    ray.put = lambda value, put=ray.put: puts.append(type(value)) or put(value)

    def look(event):
        if event.kind == "log":
            states.append(sorted(group["state"] for group in placement_group_table().values()))
            remove_placement_group(other)
            if states[-1] == ["CREATED", "REMOVED"] == states[-2] == states[-3]:
                event.stop()

    options = dict(envs=1, n_steps=8, n_epochs=1, steps=8000, log_every=8, eval_episodes=0)
    hotlap.train(toy_envs.Counter, runner="ray", workers=1, callback=look, **options)
    print(states[0], states[-1], list in puts)
    """
    printed, said = on_own_ray(body, tmp_path, monkeypatch)
    assert "['CREATED', 'PENDING'] ['CREATED', 'REMOVED'] True" in printed
    assert "now has a CPU for each worker" in said


def test_ray_is_told_to_ship_whole_packages_and_nothing_else(monkeypatch):
    from ray._private import ray_constants

    from hotlap.runners.ray import connection

    def init(**_):
        told.append(os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"])
        told.append(ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)

    told = []
    monkeypatch.setattr(connection.ray, "init", init)
    with connection.connected("nowhere", 1):
        assert (told, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV) == (["1", False], True)
    monkeypatch.delitem(sys.modules, ray_constants.__name__)
    with connection.connected("nowhere", 1):
        assert told[2] == "1"


@pytest.mark.parametrize(
    ("gpus", "jobs", "share"), [(0, 3, 0), (2, 2, 1), (1, 3, 0.33), (1, 9, 0.25)]
)
def test_seeds_on_a_cluster_ask_for_a_share_of_its_gpus(gpus, jobs, share, monkeypatch):
    from hotlap.runners.ray import connection

    monkeypatch.setattr(connection.ray, "cluster_resources", lambda: {"GPU": gpus})
    assert connection.gpu_share(jobs) == share


def test_an_event_file_that_is_copied_back_grows_for_whoever_has_it_open(tmp_path, monkeypatch):
    from hotlap.runners.ray import hosting

    name = "events.out.tfevents.1.hotlap"
    (tmp_path / name).write_bytes(b"first ")
    node = types.SimpleNamespace(get=types.SimpleNamespace(remote=lambda _: b"first second"))
    monkeypatch.setattr(hosting.ray, "get", lambda value: value)
    with (tmp_path / name).open("rb") as reader:
        hosting._copy_back(node, RunFolder(tmp_path), {name: (6, 1)}, {name: (12, 2)})
        assert reader.read() == b"first second"
