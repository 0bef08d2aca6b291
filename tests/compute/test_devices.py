import os

import jax
import numpy as np
import pytest

from hotlap.compute import devices, xla

from helpers import rows, run_script, same_weights, train, train_from_replay, weights
from toy_envs import Counter, Film

# A batch of over 252 is what makes XLA's product leave the thread's stack.
SIGNALLED = """
import signal, hotlap

signal.signal(signal.SIGALRM, lambda *_: None)
options = dict(preset="none", steps=400, learning_starts=100, eval_episodes=0, threads=1)
for out, seconds in (("calm", 0), ("signalled", 0.0005)):
    def ring(event):
        signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    hotlap.train("CartPole-v1", "dqn", out=out, batch_size=512, callback=ring, **options)
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_signals_during_updates_change_nothing(tmp_path):
    done = run_script(SIGNALLED, tmp_path)
    assert done.returncode == 0, done.stderr
    assert same_weights(weights(tmp_path / "calm"), weights(tmp_path / "signalled"))


@pytest.mark.parametrize(("algo", "env"), [("ppo", Counter), ("dqn", Film)])
@pytest.mark.usefixtures("without_native_code")
def test_updates_run_on_the_chosen_device_and_no_other(algo, env, out, monkeypatch):
    """A second CPU client stands in for a GPU: neither is JAX's default device here."""
    chosen, used = devices._cpu(1, "stand-in"), set()
    call = jax.stages.Compiled.__call__

    def noted(self, *arguments):
        results = call(self, *arguments)
        used.update(array.device for array in jax.tree.leaves(results))
        return results

    monkeypatch.setattr(devices, "choose", lambda *_: devices.Placement(chosen, 1))
    monkeypatch.setattr(jax.stages.Compiled, "__call__", noted)
    with jax.transfer_guard_device_to_device("disallow"):
        (train if algo == "ppo" else train_from_replay)(env, out, algo)
    assert used == {chosen}


@pytest.mark.parametrize(("workers", "share"), [(0, 0), (1, 1)])
def test_workers_are_kept_off_the_gpu(workers, share, out, monkeypatch):
    class Tells(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"off": os.environ.get("JAX_PLATFORMS") == "cpu"}

    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    train(Tells, out, workers=workers, metrics="off:mean")
    assert rows(out)[-1]["episode/off"] == share


def test_this_release_of_xla_knows_every_option_and_an_unknown_one_is_noticed():
    device = jax.devices("cpu")[0]
    assert len(xla.options([], device)) == 2
    assert not xla._is_known("xla_cpu_no_such_option", "1", device)


@pytest.mark.parametrize(("width", "by_ynnpack"), [(6, True), (256, True), (300, False)])
def test_ynnpack_gets_no_convolution_and_no_ragged_product(width, by_ynnpack):
    kinds = " ".join(xla.options([np.zeros((17, width))], jax.devices("cpu")[0]).values())
    assert "CONVOLUTION" not in kinds
    assert ("DOT" in kinds) == by_ynnpack
