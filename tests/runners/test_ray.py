"""The ray runner, on real Ray. Each Ray is in a process of its own, and on loopback."""

import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import psutil
import pytest

import hotlap
from hotlap import testing
from hotlap.runners.ray.janitor import MARK
from hotlap.runs.folder import RunFolder

from helpers import (
    TOYS,
    command_line,
    has_ended,
    listening,
    rows,
    run_script,
    transitions_added,
    wait_until,
    weights,
)

pytestmark = pytest.mark.usefixtures("ray_token")


def test_a_private_ray_stays_on_loopback_and_is_gone_after_a_signal(out, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    words = "train", f"{TOYS}:Counter", "--algo=a3c", "--runner=ray", "--steps=1e9", f"--out={out}"
    line = command_line(*words, "--workers=3", "--set=checkpoint_every=500", "--set=log_every=500")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: max(RunFolder(out).checkpoints.steps(), default=0) > 0)
            master = psutil.Process(process.pid)
            family = master.children(recursive=True)
            addresses = listening([master, *family])
            (folder,) = {member.environ().get(MARK) for member in family} - {None}
            reporting = {member.environ().get("RAY_USAGE_STATS_ENABLED", "0") for member in family}
        finally:
            process.terminate()
        said = process.communicate()[1]
    assert process.returncode == 143, said
    assert len(addresses) > 3
    assert all(address.is_loopback for address in addresses)
    assert reporting == {"0"}
    assert max(row["train/staleness"] for row in rows(out)) > 0
    wait_until(lambda: all(map(has_ended, family)), seconds=30)
    assert not Path(folder).exists()
    assert not list(home.rglob(".ray/*"))


ON_OWN_RAY = """
import sys, tempfile
import ray, hotlap
from hotlap import testing
sys.path.append({tests!r})
import toy_envs

with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    options = dict(include_dashboard=False, object_store_memory=100_000_000, _temp_dir=folder)
    options |= dict(num_gpus={gpus}, num_cpus=2) if {gpus} else {{}}
    ray.init("local", runtime_env={{"env_vars": {{"PYTHONPATH": {path!r}}}}}, **options)
{body}
    assert ray.is_initialized()
    ray.shutdown()
"""


def on_own_ray(body, folder, monkeypatch, gpus=0):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    path = os.pathsep.join([tests := str(TOYS.parent), str(Path(hotlap.__file__).parents[1])])
    done = run_script(ON_OWN_RAY.format(tests=tests, path=path, body=body, gpus=gpus), folder)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.slow
def test_a3c_passes_the_two_hardest_probes(tmp_path, monkeypatch):
    body = """
    for probe in testing.ActionAndObservationReward, testing.TimeLimit:
        algo = hotlap.A3C(learning_rate="linear(1e-2, 1e-4)")
        testing.check(algo, probe, runner="ray", workers=2)
        print("passed")
    """
    assert on_own_ray(body, tmp_path, monkeypatch)[0].count("passed") == 2


@pytest.mark.slow
def test_sac_learns_from_remote_actors(tmp_path, monkeypatch):
    body = """
    algo = hotlap.SAC(hidden=[32], batch_size=64, learning_rate="linear(1e-2, 1e-4)")
    options = dict(runner="ray", envs=2, workers=1, learning_starts=200, steps=3000)
    testing.check(algo, testing.ActionAndObservationReward, continuous=True, **options)
    print("passed")
    """
    assert "passed" in on_own_ray(body, tmp_path, monkeypatch)[0]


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


def test_remote_actors_keep_the_pace_get_each_version_once_resume_and_relabel(
    tmp_path, monkeypatch
):
    body = """
    puts = []
    ray.put = lambda value, put=ray.put: puts.append(value[0].tobytes()) or put(value)
    probe, options = testing.TimeLimit, dict(hidden=[16], batch_size=32, learning_rate=1e-2)
    options |= dict(n_steps=3, replay="per", tau=0.2, gamma=0.9, learning_starts=200, train_freq=4)
    options |= dict(envs=3, workers=2, steps=4000, eval_episodes=0, publish_every=100)
    hotlap.train(probe, "td3", env_args=dict(continuous=True), runner="ray", out="run", **options)
    assert 9 <= len(set(puts)) == len(puts) <= 10, len(puts)
    print(hotlap.resume("run", steps=4400, workers=1, learning_rate=1e-4).updates)
    try:
        hotlap.resume("run", envs=4)
    except hotlap.UsageError as error:
        print(error)
    options = dict(hidden=[8], learning_starts=16, envs=1, workers=1, steps=60, eval_episodes=0)
    hotlap.train(toy_envs.Corridor, "dqn", runner="ray", out="goals", **options)
    """
    printed, out = on_own_ray(body, tmp_path, monkeypatch)[0], tmp_path / "run"
    assert printed.startswith(f"{(rows(out)[-1]['step'] - 200) // 4}\nenvs cannot change")
    assert 4400 <= rows(out)[-1]["step"] < 4403
    assert transitions_added(tmp_path / "goals") == 60 + 4 * 60
    for row in rows(out):
        # Two turns of all the actors may be owed, and then one more message comes.
        assert 0 <= max(row["step"] - 200, 0) // 4 - row["updates"] <= (2 * 3 + 2) * 16 // 4 + 1
    for seen, value in testing.TimeLimit.values.items():
        assert hotlap.load(out, "last").value([seen]) == pytest.approx(value, rel=0.05)


def test_a_worker_reserves_its_threads_and_is_replaced_if_it_hangs(tmp_path, monkeypatch):
    body = """
    import os, time
    from hotlap.runners.ray import pool

    class Hangs(toy_envs.Counter):
        taken = 0

        def step(self, action):
            self.taken += 1
            if self.taken == 20 and not os.path.exists(f"{folder}/hung"):
                open(f"{folder}/hung", "w").close()
                time.sleep(1000)
            return super().step(action)

    pool._HUNG_AFTER, pool._TIMES_THE_SLOWEST, asked = 5, 3, []
    pool.placement_group = lambda bundles, real=pool.placement_group, **rest: (
        asked.extend(bundles) or real(bundles, **rest)
    )
    options = dict(envs=1, n_steps=8, steps=64, eval_episodes=0, threads=2, workers=1)
    print(hotlap.train(Hangs, "a3c", runner="ray", **options).steps, asked)
    """
    printed, said = on_own_ray(body, tmp_path, monkeypatch)
    assert printed.endswith("64 [{'CPU': 2}]\n")
    assert said.count("Worker 0 hung") == 1


def test_each_learner_gets_a_gpu_of_its_own_and_so_does_its_replacement(tmp_path, monkeypatch):
    """Ray hands out GPUs that are only numbers. A worker that asks JAX for one gets its CPU."""
    body = """
    import os

    class Tells(toy_envs.Counter):
        def __init__(self, driver=os.getpid()):
            super().__init__()
            from hotlap.compute import devices

            def find(name):
                told = [os.environ.get(x) for x in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS")]
                with open(f"{folder}/asked", "a") as file:
                    print(name, *told, file=file)
                return devices.jax.devices("cpu")[0]

            if os.getpid() != driver:
                devices.find = find

        def step(self, action):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "1" and not os.path.exists(f"{folder}/died"):
                open(f"{folder}/died", "w").close()
                os._exit(1)
            return super().step(action)

    def stop_with_both(event):
        if event.kind == "log" and event.metrics.keys() >= {"worker/0/steps", "worker/1/steps"}:
            event.stop()

    options = dict(runner="ray", device="gpu", envs=6, n_steps=8, n_epochs=1, eval_episodes=0)
    try:
        hotlap.train(Tells, "pqn", workers=3, out="refused", **options)
    except hotlap.UsageError as error:
        print(error, os.path.exists("refused"))
    hotlap.train(Tells, workers=2, steps="1M", log_every=48, callback=stop_with_both, **options)
    print(sorted(open(f"{folder}/asked").read().splitlines()))
    """
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    printed, said = on_own_ray(body, tmp_path, monkeypatch, gpus=2)
    assert "there are 3 and Ray has 2 GPUs. Use --workers 2, or --device cpu. False" in printed
    assert "['gpu 0 None', 'gpu 1 None', 'gpu 1 None']" in printed
    assert "on gpu" in said


def test_the_missing_extra_is_named(monkeypatch, out):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(hotlap.UsageError, match=r'pip install "\.\[ray\]"'):
        hotlap.train("CartPole-v1", "a3c", runner="ray", out=out)


@pytest.mark.slow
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
    shares = [connection.gpu_share(jobs, device) for device in ("auto", "gpu", "cpu")]
    assert shares == [share, share or 1, 0]


@pytest.mark.parametrize(("sizes", "share"), [([0], 4), ([0, 2], 2), ([8, 2], 4)])
def test_seeds_ask_for_cpus_also_where_only_a_head_without_any_is_left(sizes, share, monkeypatch):
    from hotlap.runners.ray import connection

    nodes = [{"Alive": True, "Resources": {"CPU": size} if size else {}} for size in sizes]
    gone = {"Alive": False, "Resources": {"CPU": 3}}
    monkeypatch.setattr(connection.ray, "nodes", lambda: [*nodes, gone])
    assert connection.cpu_share(4) == share


def test_an_event_file_that_is_copied_back_grows_for_whoever_has_it_open(tmp_path, monkeypatch):
    from hotlap.launch import hosting

    name = "events.out.tfevents.1.hotlap"
    (tmp_path / name).write_bytes(b"first ")
    node = types.SimpleNamespace(get=types.SimpleNamespace(remote=lambda _: b"first second"))
    monkeypatch.setattr(hosting.ray, "get", lambda value: value)
    with (tmp_path / name).open("rb") as reader:
        hosting._copy_back(node, RunFolder(tmp_path), {name: (6, 1)}, {name: (12, 2)})
        assert reader.read() == b"first second"
