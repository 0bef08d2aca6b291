"""What `--device auto` chooses where JAX says that there is a GPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from market import Market

import hotlap
from hotlap.compute import devices, estimates
from hotlap.compute.estimates import Workload
from hotlap.config.plan import Request, plan_to_resume, plan_to_train
from hotlap.core import machine
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.launch import environments
from hotlap.runs import config as configs

from helpers import config_of, same_weights, train, weights
from jax_envs import Corridor
from toy_envs import Counter, Film

SMALL = Workload(steps=100_000, envs=8, forward=2e4, gradient_steps=8000, batch_size=128)
WIDE = Workload(steps=10**6, envs=1, forward=4e5, gradient_steps=1e6, batch_size=256)
PONG = Workload(steps=10**7, envs=8, forward=2e7, gradient_steps=1.6e5, batch_size=256)
LOOP = Workload(3 * 10**6, 64, 2e4, 12_000, 1024, in_jax=True)


@pytest.mark.parametrize(
    ("work", "cores", "on_gpu"),
    [
        (SMALL, 1, False),
        (SMALL._replace(steps=10**9, gradient_steps=8e7), 1, False),
        (SMALL._replace(steps=10**9, gradient_steps=8e7, seeds=16), 2, False),
        (PONG, 64, True),
        (PONG._replace(steps=10_000, gradient_steps=160), 8, False),
        (WIDE, 2, True),
        (WIDE, 16, False),
        (LOOP, 8, False),
        (LOOP._replace(seeds=64), 8, True),
    ],
)
def test_a_gpu_is_for_large_networks_and_long_loops(work, cores, on_gpu):
    assert estimates.gpu_is_faster(work, work, cores) == on_gpu


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(devices, "gpus", lambda: 2)
    monkeypatch.setattr(machine, "cores", lambda: 4)


def fitted(plan):
    with contextlib.ExitStack() as stack:
        plan, envs = environments.open_for_training(plan, stack)
        assert plan.run.is_distributed or envs.size == plan.run.envs
        return plan.run


def planned(env, algo=None, **settings):
    return fitted(plan_to_train(Request(env, algo, set=settings)))


@pytest.mark.parametrize(
    ("env", "algo", "settings", "device"),
    [
        ("CartPole-v1", "ppo", {"steps": "100M"}, "cpu"),
        ("CartPole-v1", "ppo", {"steps": "100M", "hidden": [512, 512]}, "gpu"),
        ("Pendulum-v1", "sac", {}, "cpu"),
        (Market, "ppo", {"picks": "offer:offers"}, "cpu"),
        (Film, "dqn", {"steps": "10M"}, "gpu"),
        (Film, "ppo", {"steps": "10M", "recurrent": "lstm"}, "gpu"),
        (Film, "ppo", {"steps": 2000}, "cpu"),
        (Film, "ppo", {"steps": "10M", "threads": 2}, "cpu"),
        (Film, "ppo", {"steps": "10M", "compiler": "native"}, "cpu"),
        (Film, "ppo", {"steps": "10M", "runner": "ray"}, "cpu"),
        (Film, "ppo", {"steps": "10M", "device": "cpu"}, "cpu"),
        (Counter, "ppo", {"precision": "tf32"}, "gpu"),
        (Counter, "ppo", {"devices": 2}, "gpu"),
    ],
)
def test_auto_weighs_the_run_unless_another_setting_decides(env, algo, settings, device, gpus):
    assert planned(env, algo, **settings).device == device


def test_a_long_run_in_jax_gets_a_gpus_sizes_and_only_those_are_compiled(gpus, monkeypatch):
    resets = []
    monkeypatch.setattr(devices, "find", lambda _, find=devices.find: find("cpu"))
    monkeypatch.setattr(JaxEnvs, "reset", lambda envs, _: resets.append(envs.size))
    short, long = planned(Corridor), planned(Corridor, steps="50M")
    assert (short.device, long.device, resets) == ("cpu", "gpu", [8, 4096])


def test_ray_gets_a_worker_for_each_gpu(gpus):
    assert planned(Counter, "pqn", runner="ray", device="gpu").workers == 2


def test_a_small_run_stays_on_the_cpu_says_so_and_a_resume_keeps_its_device(
    out, monkeypatch, capsys
):
    alone = train(Counter, "alone", quiet=False)
    assert "GPU" not in capsys.readouterr().err
    monkeypatch.setattr(devices, "gpus", lambda: 1)
    train(Counter, out, quiet=False)
    assert "stays on the CPU, where a run of this size" in capsys.readouterr().err
    assert same_weights(weights(out), weights(alone))
    assert config_of(out)["record"]["automatic"]["device"] == {"asked": "auto", "got": "cpu"}
    monkeypatch.setattr(estimates, "gpu_is_faster", lambda *_: True)
    hotlap.resume(out, steps=96)
    assert "stays on the CPU, as before" in capsys.readouterr().err
    assert fitted(plan_to_train(Request(Counter, config=out / "config.toml"))).device == "gpu"
    monkeypatch.setattr(estimates, "gpu_is_faster", lambda *_: False)
    file, record = configs.read_run(out / "config.toml")
    record.platform["device"] = "H100"
    assert fitted(plan_to_resume(file, record, Request(Counter))).device == "gpu"


def test_a_policy_is_loaded_onto_a_gpu_only_if_it_is_large(monkeypatch):
    gpu = mock.Mock(platform="gpu")
    monkeypatch.setattr(
        devices, "find", lambda x, find=devices.find: gpu if x != "cpu" else find(x)
    )
    small, large = (devices.choose("auto", 1, np.zeros(size)) for size in (10**4, 10**6))
    assert (small.device.platform, large.device) == ("cpu", gpu)


def test_an_agent_chooses_in_the_same_way(gpus):
    spaces = Counter().observation_space, Counter().action_space
    hotlap.Agent("dqn", *spaces)
    with pytest.raises(hotlap.UsageError, match="finds no gpu"):
        hotlap.Agent(hotlap.DQN(hidden=[1024, 1024]), *spaces, steps=10**7)
