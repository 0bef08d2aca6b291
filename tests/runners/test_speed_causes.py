"""What keeps training fast, checked without a clock."""

import sys
from pathlib import Path

import jax.monitoring
import pytest

import hotlap
from hotlap.agents import compiled

from helpers import run_script, train, train_from_replay
from toy_envs import Counter, Film

FALLING = {"learning_rate": "linear(1e-3, 1e-4)", "eval_episodes": 0}


def start(env, out, algo, **options):
    if algo == "a3c":
        options = {"runner": "sync", "steps": 64, "envs": 2, "n_steps": 16} | options
        return hotlap.train(env, algo, out=out, preset="none", quiet=True, **options)
    return (train if algo == "ppo" else train_from_replay)(env, out, algo, **options)


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("ppo", Counter, {"clip_range": "linear(0.2, 0.1)"}),
        ("ppo", Counter, {"recurrent": "gru", "recurrent_size": 4, "threads": 1}),
        ("a3c", Counter, {"threads": 1}),
        ("dqn", Film, {"replay": "per", "n_steps": 3, "buffer_size": 100}),
        ("dqn", Counter, {"runner": "asl", "envs": 2, "publish_every": 2}),
        ("td3", "Pendulum-v1", {}),
        ("sac", "Pendulum-v1", {}),
    ],
)
def test_nothing_is_traced_or_compiled_once_training_has_begun(algo, env, options, out):
    work, seen = [], []

    def note(event, seconds, **_):
        if "/compile/" in event:
            work.append(event)

    options = options | FALLING | {"callback": lambda event: seen.append(len(work))}
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert start(env, out, algo, steps=320, hidden=[5], **options).updates > 0
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert seen[0] == seen[-1] > 0


@pytest.mark.parametrize(
    ("algo", "env"),
    [("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("dqn", Counter), ("td3", "Pendulum-v1")],
)
def test_a_small_network_acts_without_calling_xla(algo, env, out, monkeypatch):
    calls = []
    monkeypatch.setattr(compiled, "_run_compiled", lambda *arguments: calls.append(arguments))
    assert start(env, out, algo).steps == 64
    assert calls == []


@pytest.mark.parametrize(
    ("algo", "options", "updates_each", "arrays"),
    [("ppo", {"batch_size": 8}, 8, 11), ("dqn", {"gradient_steps": 3}, 3, 4)],
)
def test_the_updates_that_are_due_are_one_call_with_few_arrays_written_in_place(
    algo, options, updates_each, arrays, out, monkeypatch
):
    calls, call = [], jax.stages.Compiled.__call__

    def noted(self, state, *data):
        results = call(self, state, *data)
        calls.append((len(jax.tree.leaves([state, data])), all(x.is_deleted() for x in state)))
        return results

    monkeypatch.setattr(jax.stages.Compiled, "__call__", noted)
    run = start("CartPole-v1", out, algo, hidden=[4, 4, 4], threads=1, **options)
    assert run.updates > 0
    assert calls == [(arrays, True)] * (run.updates // updates_each)


@pytest.mark.parametrize(
    ("algo", "options", "most"), [("ppo", {"envs": 8}, 10), ("dqn", {"envs": 1}, 45)]
)
def test_a_step_takes_few_calls_in_python(algo, options, most, out):
    package, calls = str(Path(hotlap.__file__).parent), []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    def from_start_to_row(event):
        sys.setprofile(None if event.step else count)

    options = options | {"steps": 1024, "log_every": 1024, "checkpoint_every": 0}
    try:
        start("CartPole-v1", out, algo, callback=from_start_to_row, eval_episodes=0, **options)
    finally:
        sys.setprofile(None)
    assert 1 < len(calls) / 1024 < most


def test_training_begins_before_what_it_may_never_need_is_imported(tmp_path):
    script = (
        "import os, sys, hotlap\n"
        "def tell(event):\n"
        "    print(*sys.modules, flush=True)\n"
        "    os._exit(0)\n"
        "hotlap.train('CartPole-v1', 'dqn', callback=tell)"
    )
    imported = set(run_script(script, tmp_path).stdout.split())
    assert "jax" in imported
    assert not imported & {"av", "envpool", "matplotlib", "onnx", "pygame", "ray", "scipy"}
