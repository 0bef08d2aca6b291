"""What keeps training fast, checked without a clock."""

import collections
import math
import sys

import jax.monitoring
import pytest
from gymnasium.wrappers import TimeLimit

import hotlap
from hotlap.compute import programs, xla
from hotlap.compute.native import kernels, products

from helpers import run_script, train, train_from_replay
from toy_envs import Counter, Film, Masked

FALLING = {"learning_rate": "linear(1e-3, 1e-4)", "eval_episodes": 0}
INTO_THE_ENVIRONMENT = TimeLimit.step.__code__, TimeLimit.reset.__code__


def start(env, out, algo, **options):
    if algo == "a3c":
        options = {"runner": "sync", "steps": 64, "envs": 2, "n_steps": 16} | options
        return hotlap.train(env, algo, out=out, preset="none", quiet=True, **options)
    return (train if algo in ("ppo", "pqn") else train_from_replay)(env, out, algo, **options)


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
    ("algo", "env", "options"),
    [
        ("ppo", "CartPole-v1", {"target_kl": 0.1}),
        ("ppo", "Pendulum-v1", {"recurrent": "lstm"}),
        ("a3c", Masked, {"recurrent": "gru", "previous_action": True, "noisy": True}),
        ("dqn", "Taxi-v4", {"replay": "per", "dueling": True, "noisy": True}),
        ("pqn", "Taxi-v4", {"recurrent": "gru"}),
        ("td3", "Pendulum-v1", {}),
        ("sac", "Pendulum-v1", {"activation_fn": "elu"}),
        ("dqn", Film, {"cnn": "coarse", "buffer_size": 100}),
        ("ppo", Film, {"cnn": "small", "recurrent": "gru"}),
    ],
)
def test_a_built_in_network_acts_and_learns_without_calling_xla(
    algo, env, options, out, monkeypatch
):
    monkeypatch.delattr(xla, "XlaCode")
    assert start(env, out, algo, eval_max_steps=5, **options).updates > 0


def test_a_step_of_dqn_passes_over_its_weights_only_where_it_must(out, monkeypatch):
    written, write = [], kernels.Kernels.write
    monkeypatch.setattr(programs, "_recent", collections.deque())
    monkeypatch.setattr(
        kernels.Kernels, "write", lambda *given: written.append(given[2]) or write(*given)
    )
    start("CartPole-v1", out, "dqn", hidden=[600, 600], eval_episodes=0)
    large = [type(x).__name__ for x in written if math.prod(x.shape) >= 600 * 600]
    # A step copies nothing: it writes the target, if that is due, the two moments and the weights.
    assert large == ["Expression"] * 4


def test_acting_on_pixels_runs_the_network_once(out, monkeypatch):
    rows, contract = [], products.contract
    monkeypatch.setattr(programs, "_recent", collections.deque())
    monkeypatch.setattr(
        products, "contract", lambda *given: rows.append(given[1].shape) or contract(*given)
    )
    start(Film, out, "ppo", envs=3, steps=48, eval_episodes=0)
    # Once to act, and twice in the update, before and after a step that was cut.
    assert [shape[0] for shape in rows if shape[-2:] == (8, 8)].count(3) == 3


@pytest.mark.parametrize(
    ("algo", "options", "updates_each", "arrays"),
    [("ppo", {"batch_size": 8}, 8, 18), ("dqn", {"gradient_steps": 3}, 3, 8)],
)
def test_in_xla_the_updates_that_are_due_are_one_call_with_few_arrays_written_in_place(
    algo, options, updates_each, arrays, out, monkeypatch, without_native_code
):
    calls, run = [], xla.XlaProgram.run

    def noted(self, arguments):
        before, results = list(self.state), run(self, arguments)
        if self._code.updated:
            calls.append((len(before) + len(arguments), all(x.is_deleted() for x in before[:-1])))
        return results

    monkeypatch.setattr(xla.XlaProgram, "run", noted)
    updates = start("CartPole-v1", out, algo, hidden=[4, 4, 4], threads=1, **options).updates
    assert calls == [(arrays, True)] * (updates // updates_each) != []


@pytest.mark.parametrize(
    ("algo", "env", "options", "most"),
    [
        ("dqn", "CartPole-v1", {"batch_size": 64, "epsilon": 0.05, "n_steps": 1}, 60),
        ("td3", "Pendulum-v1", {"batch_size": 100, "train_freq": 1}, 119),
        ("dqn", "CartPole-v1", {"batch_size": 64, "epsilon": 0.05, "n_steps": 3}, 70),
        ("ppo", "Pendulum-v1", {"n_steps": 1024, "batch_size": 64}, 30),
    ],
)
def test_a_step_takes_few_calls_outside_the_environment(algo, env, options, most, out):
    """Of any Python function or built-in one. The first two are workloads W3 and W11."""
    calls, inside = 0, None

    def count(frame, event, _):
        nonlocal calls, inside
        if inside is None and event == "call" and frame.f_code in INTO_THE_ENVIRONMENT:
            inside = frame
        elif frame is inside and event == "return":
            inside = None
        elif inside is None:
            calls += event in ("call", "c_call")

    def from_first_row_to_second(event):
        if event.kind == "log":
            sys.setprofile(count if event.step == 1024 else None)

    options = options | {"steps": 2048, "log_every": 1024, "checkpoint_every": 0, "envs": 1}
    options |= {"hidden": [64, 64], "eval_episodes": 0, "callback": from_first_row_to_second}
    try:
        start(env, out, algo, **options)
    finally:
        sys.setprofile(None)
    assert 10 < calls / 1024 < most


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_plain_run_imports_nothing_that_it_does_not_use(algo, tmp_path):
    """Pillow is not listed, because it draws the run's curve.png."""
    script = (
        "import atexit, sys, hotlap.cli\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        f"hotlap.cli.main(['train', 'CartPole-v1', '--algo={algo}', '--steps=1100'])"
    )
    done = run_script(script, tmp_path)
    imported = set(done.stdout.split())
    assert (done.returncode, "jax" in imported) == (0, True), done.stderr
    libraries = "av envpool matplotlib minari onnx optuna pettingzoo pydantic"
    libraries += " pygame ray rich scipy"
    own = "exporting multiagent.envs tuning runners.ray media.charts media.window"
    own += " api.agent api.check api.evaluate api.export api.play api.plot api.resume api.tune"
    assert not imported & {*libraries.split(), *(f"hotlap.{name}" for name in own.split())}
