import contextvars
import os
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import hotlap
from hotlap.compute import devices, xla
from hotlap.config.plan import Request, plan_to_train
from hotlap.core import machine
from hotlap.launch import placing, session
from hotlap.launch.scheduler import Scheduler

from helpers import config_of, rows, run_script, same_weights, train, train_from_replay, weights
from toy_envs import Counter, Film

# A batch of over 252 in XLA is what makes a product leave the thread's stack.
PROFILED = """
import concurrent.futures, signal, hotlap

def train(out, **options):
    small = dict(preset="none", steps=280, learning_starts=100, eval_episodes=0, quiet=True)
    options |= dict(batch_size=512, hidden=[160, 160], compiler="COMPILER")
    hotlap.train("CartPole-v1", "dqn", out=out, **small, **options)

signal.signal(signal.SIGPROF, lambda *_: None)
train("calm", threads=2)
signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
train("main", threads=2)
train("asl", runner="asl", threads=1)
concurrent.futures.ThreadPoolExecutor().submit(train, "thread", threads=2).result()
signal.setitimer(signal.ITIMER_PROF, 0)
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
"""


@pytest.mark.parametrize("compiler", ["native", "xla"])
def test_a_profilers_signals_change_nothing_in_any_thread(compiler, tmp_path):
    done = run_script(PROFILED.replace("COMPILER", compiler), tmp_path)
    assert done.returncode == 0, done.stderr
    for out in ("main", "thread"):
        assert same_weights(weights(tmp_path / "calm"), weights(tmp_path / out))


@pytest.fixture
def gpu(monkeypatch):
    """A CPU client of its own, that says it is a GPU wherever Hotlap asks."""
    real = devices.cpu(1, "stand-in")
    disguise = mock.Mock(platform="gpu", device_kind="H100")

    def place_for(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(devices, "find", lambda *_: disguise)
            return choose_place(*arguments)._replace(device=real)

    choose_place = placing.placement
    return lambda: monkeypatch.setattr(placing, "placement", place_for)


def test_a_run_moves_between_cpu_and_gpu_with_the_threads_that_suit_each(gpu, out, monkeypatch):
    train(Counter, out, threads=2)
    with pytest.raises(hotlap.UsageError, match="threads is for the CPU"):
        gpu(), hotlap.resume(out, steps=96, threads=2, quiet=True)
    hotlap.resume(out, steps=96, quiet=True)
    assert config_of(out)["threads"] == 1
    monkeypatch.undo()
    monkeypatch.setattr(devices, "cores", lambda: 2)
    text = (out / "config.toml").read_text().replace('"cpu"\ncompiler', '"H100"\ncompiler')
    (out / "config.toml").write_text(text)
    hotlap.resume(out, steps=128, quiet=True)
    assert config_of(out)["threads"] == 2


def test_a_plugin_that_fails_is_shown_with_its_remedy(out, monkeypatch):
    def fail(_):
        raise RuntimeError("Unable to initialize backend 'cuda': the driver is too old")

    monkeypatch.setattr(jax, "devices", fail)
    with pytest.raises(hotlap.UsageError, match=r"(?s)driver is too old.*JAX_PLATFORMS=cpu"):
        train(Counter, out)


def test_evaluation_is_on_the_cpu_and_starts_jax_without_claiming_a_gpu(guess_run, monkeypatch):
    asked, real = [], jax.devices

    def note(name):
        asked.append((name, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE")))
        return real(name)

    monkeypatch.setattr(jax, "devices", note)
    hotlap.evaluate(guess_run, episodes=1)
    assert asked[0] == ("cpu", "false")
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
    with pytest.raises(hotlap.UsageError, match="no gpu device"):
        hotlap.evaluate(guess_run, device="gpu")


def test_jax_is_told_to_spare_a_gpu_before_the_users_code_can_start_it(out, monkeypatch):
    told, real = [], jax.devices

    def note(result):
        told.append(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
        return result

    monkeypatch.setattr(jax, "devices", lambda *name: note(real(*name)))
    env = Counter()
    for start in (
        lambda: train(lambda: note(Counter()), out, device="cpu"),
        lambda: hotlap.check(lambda: note(Counter())),
        lambda: hotlap.Agent("dqn", env.observation_space, env.action_space, device="cpu"),
    ):
        told.clear()
        start()
        assert set(told) == {"false"}
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ


def test_a_seed_on_a_node_without_a_gpu_keeps_jax_off_it(monkeypatch):
    from hotlap.launch import hosting

    told = {}
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(jax.config, "update", told.__setitem__)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    for share, preallocates in (1, "true"), (0.5, "false"):
        hosting._Node(1, share).close()
        assert (told, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ({}, preallocates)
    hosting._Node(1, 0).close()
    assert told == {"jax_platforms": "cpu"}


@pytest.mark.parametrize(("platform", "jobs"), [("cpu", 4), ("gpu", 2)])
def test_seeds_count_the_memory_of_the_device_in_use(platform, jobs, tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$1" = --id=3 ] && echo 5000\n')
    program.chmod(0o755)
    gpu = mock.Mock(platform="gpu", local_hardware_id=0, memory_stats=dict)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    monkeypatch.setattr(machine, "cores", lambda: 4)
    monkeypatch.setattr(machine, "usable_memory", lambda: 2**40)
    monkeypatch.setattr(devices, "find", lambda _: gpu)
    options = session.LaunchOptions(None, True, ())
    scheduler = Scheduler(
        plan_to_train(Request(Counter, set={"device": platform})), 8, options, None
    )
    assert scheduler.jobs == jobs
    assert scheduler._here().args[0].gpu == {"cpu": 0, "gpu": 0.5}[platform]


@pytest.mark.parametrize(
    ("stats", "untaken", "free"),
    [
        ({"bytes_limit": 75, "bytes_in_use": 10, "pool_bytes": 16}, 84, 65),
        ({"bytes_limit": 75, "bytes_in_use": 10, "pool_bytes": 16}, 20, 26),
        ({"bytes_limit": 75, "bytes_in_use": 10, "pool_bytes": 75}, 0, 65),
        ({"bytes_limit": 75, "bytes_in_use": 10}, None, 65),
        (None, 20, 20),
    ],
    ids=["alone", "beside others", "preallocated", "no nvidia-smi", "another allocator"],
)
def test_free_memory_counts_jaxs_pool_and_other_processes(stats, untaken, free, monkeypatch):
    monkeypatch.setattr(machine, "free_gpu_memory", {1: untaken}.get)
    gpu = mock.Mock(platform="gpu", local_hardware_id=1, memory_stats=lambda: stats)
    assert devices.free_memory(gpu) == free


def test_one_of_several_jobs_counts_on_its_share_of_a_gpu_alone():
    gpu = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 80, "bytes_in_use": 5})
    (context := contextvars.copy_context()).run(machine.share.set, machine.Budget(1, gpu=0.25))
    assert context.run(devices.free_memory, gpu) == 15


def test_without_jaxlibs_private_client_the_default_one_serves(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib.xla_client", None)
    assert devices.cpu.__wrapped__(3, "learner") == jax.devices("cpu")[0]


def test_the_actor_of_asl_gets_its_share_of_many_threads(out, monkeypatch):
    made, real = [], devices.cpu
    monkeypatch.setattr(devices, "cpu", lambda *wanted: made.append(wanted) or real(1, wanted[1]))
    train_from_replay(Counter, out, "dqn", runner="asl", envs=2, threads=16)
    assert [wanted[:2] for wanted in made] == [(16, "learner"), (4, "actor")]


@pytest.mark.parametrize(("algo", "env"), [("ppo", Counter), ("dqn", Film)])
@pytest.mark.usefixtures("without_native_code")
def test_updates_run_on_the_chosen_device_and_no_other(algo, env, out, monkeypatch):
    """A second CPU client stands in for a GPU: neither is JAX's default device here."""
    chosen, used = devices.cpu(1, "stand-in"), set()
    call = jax.stages.Compiled.__call__

    def noted(self, *arguments):
        results = call(self, *arguments)
        used.update(array.device for array in jax.tree.leaves(results))
        return results

    monkeypatch.setattr(devices, "choose", lambda *_, **__: devices.Placement(chosen, 1))
    monkeypatch.setattr(jax.stages.Compiled, "__call__", noted)
    with jax.transfer_guard_device_to_device("disallow"):
        (train if algo == "ppo" else train_from_replay)(env, out, algo, hidden=[])
    assert used == {chosen}


@pytest.mark.parametrize(("workers", "share"), [(0, 0), (1, 1)])
def test_workers_are_kept_off_the_gpu(workers, share, out, monkeypatch):
    class Tells(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"off": os.environ.get("JAX_PLATFORMS") == "cpu"}

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    train(Tells, out, workers=workers, metrics="off:mean")
    assert rows(out)[-1]["episode/off"] == share


def test_this_release_of_xla_knows_every_option_and_an_unknown_one_is_left_out():
    options, lowered = xla.options([], jax.devices("cpu")[0]), jax.jit(lambda x: x + 1).lower(1)
    assert len(options) == 2
    assert lowered.compile(options)(1) == 2
    for unknown in ({"xla_cpu_no_such_option": "1"}, {"xla_cpu_scheduler_type": "NO_SUCH_TYPE"}):
        assert xla._compile_with(lowered, options | unknown)(1) == 2


@pytest.mark.parametrize(("width", "by_ynnpack"), [(6, True), (256, True), (300, False)])
def test_ynnpack_gets_no_convolution_and_no_ragged_product(width, by_ynnpack):
    kinds = " ".join(xla.options([np.zeros((17, width))], jax.devices("cpu")[0]).values())
    assert "CONVOLUTION" not in kinds
    assert ("DOT" in kinds) == by_ynnpack
