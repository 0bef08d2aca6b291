"""What keeps training fast, checked without a clock."""

import jax.monitoring
import pytest

from hotlap.agents import compiled

from helpers import train
from toy_envs import Counter


def test_nothing_is_compiled_once_training_has_begun(out):
    compilations, seen = [], []

    def note(event, seconds, **_):
        if "backend_compile" in event:
            compilations.append(event)

    class Watches(Counter):
        def step(self, action):
            seen.append(len(compilations))
            return super().step(action)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        train(Watches, out, steps=320, hidden=[5], clip_range="linear(0.2, 0.1)", eval_episodes=0)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert seen[0] == seen[-1] > 0


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_small_network_acts_without_calling_xla(env, out, monkeypatch):
    calls = []
    monkeypatch.setattr(compiled, "_run_compiled", lambda *arguments: calls.append(arguments))
    assert train(env, out).steps == 64
    assert calls == []
