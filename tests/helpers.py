"""What several test files need."""

import copy
import dataclasses
import ipaddress
import json
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import jax
import numpy as np
import psutil

import hotlap
from hotlap.compute.devices import placement_of
from hotlap.envs.base import Options
from hotlap.envs.opening import open_envs
from hotlap.envs.resolving import resolve
from hotlap.nets.statistics import Moments
from hotlap.roles.buffers import with_actor
from hotlap.runs.folder import RunFolder

TOYS = Path(__file__).with_name("toy_envs.py")
TINY = {"envs": 2, "n_steps": 16, "n_epochs": 2, "steps": 64, "eval_episodes": 2}
SMALL_REPLAY = {"hidden": [8], "batch_size": 8, "learning_starts": 16, "train_freq": 4}
SMALL_REPLAY |= {"steps": 64, "eval_episodes": 2}
QUICK = {"hidden": [32, 32], "batch_size": 32, "learning_starts": 200, "tau": 0.1}
QUICK |= {"learning_rate": "linear(5e-3, 1e-5)", "train_freq": 8, "gradient_steps": 8}
"""With these, an algorithm with replay passes a probe in 3,000 steps."""
MODERN_DQN = {"layer_norm": True, "quantiles": 4, "munchausen": 0.9, "norm_reward": True}
MODERN_SAC = {"batch_norm": True, "atoms": 51, "policy_delay": 2, "ent_coef_init": 0.01}

SIX = {"observations": np.ones((6, 2)), "actions": np.arange(6) % 2, "rewards": np.ones(6)}
SIX |= {"terminations": np.arange(6) % 3 == 2}
"""The arrays of a log of six steps, in two episodes."""


def train(env, out, algo=None, **options):
    """A few updates. Tests that keep these sizes share their compiled code."""
    return hotlap.train(env, algo, out=out, **{"preset": "none", "quiet": True} | TINY | options)


def train_from_replay(env, out, algo, **options):
    usual = {"preset": "none", "quiet": True} | SMALL_REPLAY
    return hotlap.train(env, algo, out=out, **usual | options)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def stop_at_step(step):
    return lambda event: event.step >= step and event.stop()


def config_of(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def opened(env, size=1, workers=0, args=None, backend="auto", limit=None, **options):
    source = resolve(env).on_backend(backend)
    source = dataclasses.replace(source.with_args(args or {}), max_episode_steps=limit)
    envs = open_envs(source, size, Options(**options), workers)
    try:
        envs.reset(list(range(envs.size)))
    except BaseException:
        envs.close()
        raise
    return envs


def lively(algo, env, network=None, **options):
    """A policy whose actions depend on all its inputs, and whose normalisation does something."""
    with opened(env, **options) as envs:
        spec = envs.spec
    algo, rng = algo.fit(spec, 1, set()), np.random.default_rng(0)

    def stir(part):
        if isinstance(part, Moments):
            centre = 1000 if part.mean.shape == (2, 2) else 0.1
            return Moments(
                part.mean + centre, part.deviation * (centre * 3) ** 0.5, part.samples + 9
            )
        return part + np.float32(rng.normal(size=part.shape) / np.sqrt(len(np.atleast_1d(part))))

    model = algo.build(spec, rng, network)
    model = jax.tree.map(stir, model, is_leaf=lambda part: isinstance(part, Moments))
    return hotlap.Policy(algo, spec, jax.device_put(model))


def rollouts(algo, model, envs, rates=None):
    """One after another, as a learner would get them."""
    actor, buffer = with_actor(algo, model, envs, placement_of(model), 0)
    while True:
        while not buffer.is_due:
            buffer.add(actor.collect(buffer.turn, rates or {}, False))
        yield copy.deepcopy(buffer.take(None, {}))


def weights(run, checkpoint="last"):
    return RunFolder(run).checkpoints.open(checkpoint).model()


def transitions_added(run):
    state = RunFolder(run).checkpoints.open("last").state()
    return state["runner"]["buffer"]["replay"]["storage"]["added"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def learning_rows(run):
    clock = ("seconds", "steps_per_second")
    return [{key: value for key, value in row.items() if key not in clock} for row in rows(run)]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def command_line(*words):
    return [sys.executable, "-m", "hotlap", *map(str, words)]


def run_script(text, folder):
    script = Path(folder, "script.py")
    script.write_text(text)
    return subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=folder)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


def listening(processes):
    return [
        ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
        for process in processes
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    ]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
