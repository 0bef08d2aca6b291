"""Environments in JAX: scanned on a CPU, and in the one loop that an accelerator gets."""

import collections
import os
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

import hotlap
from hotlap import A3C, DQN, PPO, PQN, SAC, TD3, testing
from hotlap.compute import programs, xla
from hotlap.core import machine
from hotlap.core.errors import UsageError
from hotlap.jaxenvs.envs import JaxEnvs
from hotlap.launch import scheduler
from hotlap.monitor.evaluator import Evaluator
from hotlap.nets.noise import KeyedGenerator
from hotlap.roles import buffers
from hotlap.runners import compiled as compiled_runner
from hotlap.runs.settings import RunSettings

from helpers import (
    MODERN_DQN,
    MODERN_SAC,
    QUICK,
    config_of,
    learning_rows,
    opened,
    rows,
    same_weights,
    stop_at_step,
    train,
    weights,
)
from jax_envs import Corridor, Slider, in_jax

EVERYTHING = {"recurrent": "lstm", "recurrent_size": 8, "hidden": [8], "previous_action": True}
EVERYTHING |= {"noisy": True, "metrics": "cell:max", "steps": 128, "eval_episodes": 0}
EVERYTHING |= {"noise_repeat": 20, "log_every": 32, "checkpoint_every": 32, "threads": 1}


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    """Seeds 0 and 1, each by itself."""
    folder = tmp_path_factory.mktemp("scanned")
    return [train(Corridor, folder / str(seed), seed=seed, **EVERYTHING) for seed in range(2)]


@pytest.fixture
def compiled(monkeypatch):
    """The kinds of program that are compiled."""
    kinds, real = collections.Counter(), programs._compile

    def counting(signature, settings):
        kinds[type(signature.function).__name__] += 1
        return real(signature, settings)

    monkeypatch.setattr(programs, "_compile", counting)
    return kinds


@pytest.fixture
def calls(monkeypatch):
    """For each call of an XLA program, what gives its text as lowered for a GPU."""
    calls, texts, build, run = [], {}, xla.XlaCode.__init__, xla.XlaProgram.run

    def lower_for_cuda(self, traced, *rest):
        program = jax.jit(jaxpr_as_fun(traced)).trace(*traced.in_avals)
        texts[self] = program.lower(lowering_platforms=("cuda",)).as_text
        build(self, traced, *rest)

    def noted(self, arguments):
        calls.append(texts.get(self._code))
        return run(self, arguments)

    monkeypatch.setattr(xla.XlaCode, "__init__", lower_for_cuda)
    monkeypatch.setattr(xla.XlaProgram, "run", noted)
    return calls


def assert_alike(run, other):
    """But for rounding."""
    for name, array in weights(run).items():
        np.testing.assert_allclose(array, weights(other)[name], atol=2e-4, err_msg=name)
    assert learning_rows(run) == [pytest.approx(row, abs=2e-3) for row in learning_rows(other)]
    assert learning_rows(run)[-1]["episodes"] > 10


@pytest.mark.parametrize(
    ("algo", "probe", "continuous"),
    [
        *(("ppo", probe, False) for probe in testing.PROBES),
        (A3C(learning_rate="linear(1e-2, 1e-4)"), testing.TimeLimit, True),
        (PQN(n_steps=8), testing.TimeLimit, False),
    ],
)
def test_the_probes_pass_with_no_step_from_python(algo, probe, continuous, monkeypatch):
    monkeypatch.delattr(JaxEnvs, "step")
    testing.check(algo, in_jax(probe), continuous=continuous)


def test_a_scan_learns_what_the_ordinary_loop_does(out, scanned, monkeypatch, compiled):
    monkeypatch.setattr(buffers, "can_scan", lambda *_: False)
    assert_alike(train(Corridor, out, **EVERYTHING), scanned[0])
    assert (compiled["_Step"], compiled["_Collect"]) == (1, 0)


def test_ctrl_c_saves_and_the_run_resumes_exactly(out, scanned):
    def interrupt(event):
        if event.kind == "log" and event.step == 64:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(Corridor, out, callback=interrupt, **EVERYTHING)
    assert learning_rows(out)[-1]["step"] == 64
    hotlap.resume(out, quiet=True)
    assert same_weights(weights(out), weights(scanned[0]))
    assert learning_rows(out) == learning_rows(scanned[0])


def test_seeds_compile_once_and_each_is_as_it_would_be_alone(out, scanned, compiled):
    runs = train(Corridor, out, seeds=3, jobs=2, **EVERYTHING).runs
    assert compiled["_Collect"] == compiled["_Reset"] == 1
    assert all(same_weights(weights(a), weights(b)) for a, b in zip(scanned, runs, strict=False))
    assert [config_of(run)["seed"] for run in runs] == [0, 1, 2]


LOOP = {"compiler": "xla", "preset": "none", "quiet": True, "eval_episodes": 0, "envs": 4}
LOOP |= {"steps": 1024, "log_every": 512, "checkpoint_every": 0}
FROM_REPLAY = {"hidden": [8], "batch_size": 8, "learning_starts": 16, "buffer_size": 300}
LOOPS = {
    "ppo": (PPO(n_steps=4, batch_size=8, n_epochs=2, hidden=[8], recurrent="gru"), Corridor),
    "a3c": (A3C(n_steps=4, hidden=[8]), Slider),
    "pqn": (PQN(n_steps=4, batch_size=8, n_epochs=2, hidden=[8], exploration_bonus=0.1), Corridor),
    "dqn": (
        DQN(**FROM_REPLAY, **MODERN_DQN, replay="per", train_freq=3, target_update_interval=50),
        Corridor,
    ),
    "td3": (TD3(**FROM_REPLAY, replay="lap", n_steps=2, train_freq=8), Slider),
    "sac": (SAC(**FROM_REPLAY, **MODERN_SAC, train_freq=4, noise_repeat=20), Slider),
}


def loop(name, out, **options):
    algo, env = LOOPS[name]
    return hotlap.train(env, algo, out=out, runner="sync", **LOOP | options)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_makes_no_transfer_between_returns_and_their_number_changes_nothing(
    name, tmp_path, calls, monkeypatch
):
    def count(event):
        marks.append(len(calls))

    def run(folder, seconds, **options):
        monkeypatch.setattr(compiled_runner, "SECONDS_A_CALL", seconds)
        return loop(name, tmp_path / folder, **options)

    marks = []
    seldom = run("seldom", 1000, callback=count)
    *_, halfway, end = sorted(set(marks))
    # The second half of the run, with at least 32 updates, is one call of one program.
    (text,) = calls[halfway:end]
    assert seldom.updates >= 64
    assert "stablehlo.while" in text()
    assert not any(word in text() for word in ("callback", "custom_call", "infeed", "outfeed"))

    before = len(calls)
    run("often", 0, callback=stop_at_step(512))
    often = hotlap.resume(tmp_path / "often", quiet=True)
    assert len(calls) - before >= 64
    assert same_weights(weights(seldom), weights(often))
    assert learning_rows(seldom) == learning_rows(often)


@pytest.mark.parametrize(
    ("algo", "probe", "steps"),
    [
        (PPO(), testing.TimeLimit, 30_000),
        (DQN(target_update_interval=4, replay="per", **QUICK), testing.TimeLimit, 3000),
        (SAC(target_entropy=-3, **QUICK), testing.ActionAndObservationReward, 3000),
    ],
)
def test_the_probes_pass_in_one_loop(algo, probe, steps, compiled):
    testing.check(algo, in_jax(probe), continuous=algo.name == "sac", steps=steps, compiler="xla")
    assert (compiled["Loop"], compiled["_Update"]) == (1, 0)


def test_seeds_are_a_vmap_of_the_loop_and_each_is_as_it_would_be_alone(tmp_path, compiled):
    def stop_the_second_early(event):
        if event.out.name.endswith("1"):
            stop_at_step(64)(event)

    sizes = {"steps": 128, "log_every": 32}
    runs = loop("dqn", tmp_path / "all", seeds=2, callback=stop_the_second_early, **sizes).runs
    assert [run.steps for run in runs] == [128, 64]
    assert (compiled["Loop"], compiled["_Update"]) == (1, 0)
    for seed, run in enumerate(hotlap.resume(tmp_path / "all", quiet=True).runs):
        assert_alike(run, loop("dqn", tmp_path / str(seed), seed=seed, **sizes))


def test_trials_are_a_vmap_with_rates_of_their_own(tmp_path, compiled):
    algo, env = LOOPS["dqn"]
    options = LOOP | {"steps": 128, "log_every": 32, "eval_episodes": 2, "seeds": 2, "jobs": 4}
    search = {"learning_rate": "log(3e-3, 1e-2)", "tau": "uniform(0.5, 1)"}
    found = hotlap.tune(env, algo, search=search, trials=4, out=tmp_path / "many", **options)
    assert len({trial.settings["learning_rate"] for trial in found.trials}) == 4
    assert len({trial.settings["tau"] for trial in found.trials}) == 1
    assert (compiled["Loop"], compiled["_Update"]) == (1, 0)
    for each in found.checks[-2:]:
        sizes = {"steps": 128, "log_every": 32, "eval_episodes": 2, "seed": 1}
        alone = loop("dqn", tmp_path / each.name, **sizes, **each.settings)
        assert_alike(tmp_path / "many/final" / each.name / "seed-1", alone)


def test_a_seed_that_fails_leaves_the_others_of_its_loop_as_they_would_be_alone(tmp_path):
    def fail(event):
        if event.out.name == "seed-0" and event.step:
            raise ZeroDivisionError

    sizes = {"steps": 128, "log_every": 32}
    with pytest.raises(ZeroDivisionError, match="1 of 2 seeds failed: seed-0"):
        loop("dqn", tmp_path / "all", seeds=2, callback=fail, **sizes)
    assert_alike(tmp_path / "all/seed-1", loop("dqn", tmp_path / "alone", seed=1, **sizes))


@pytest.mark.parametrize("seeds", [None, 2])
def test_a_loop_is_compiled_before_the_run_and_its_clock_start(seeds, out, monkeypatch):
    order, real = [], compiled_runner._Population
    monkeypatch.setattr(
        compiled_runner, "_Population", lambda *own: real(*own) and order.append("loop")
    )
    loop("dqn", out, seeds=seeds, steps=32, callback=lambda event: order.append(event.kind))
    assert order[:2] == ["loop", "start"]
    assert config_of(out / "seed-1" if seeds else out)["record"]["platform"]["compiler"] == "xla"


def test_a_seeds_seconds_leave_out_the_evaluations_of_the_others_in_its_loop(out, monkeypatch):
    hours, now, score = [], time.perf_counter, Evaluator._play
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 3600 * len(hours))
    monkeypatch.setattr(Evaluator, "_play", lambda *a, **k: hours.append(1) or score(*a, **k))
    runs = loop("dqn", out, seeds=2, steps=64, eval_episodes=1, eval_every=32).runs
    assert len(hours) == 6
    assert all(rows(run)[-1]["seconds"] < 3600 for run in runs)


def test_a_run_moves_between_the_cpus_programs_and_the_loop(out, compiled):
    first = loop("dqn", out, compiler="native", steps=64, log_every=64)
    second = hotlap.resume(out, steps=128, compiler="xla", quiet=True)
    assert compiled["Loop"] == 1
    third = hotlap.resume(out, steps=192, compiler="native", quiet=True)
    assert [run.updates for run in (first, second, third)] == [16, 37, 59]
    assert [row["step"] for row in learning_rows(out)][-3:] == [64, 128, 192]


@pytest.mark.parametrize(("hidden", "is_loop"), [([64, 64], True), ([512, 512], False)])
def test_on_a_cpu_only_light_updates_from_replay_are_in_the_loop(hidden, is_loop):
    with opened(Corridor, 4) as envs:
        run = RunSettings(device="cpu")
        for algo, expected in (DQN(hidden=hidden), is_loop), (PPO(hidden=hidden), False):
            model = algo.build(envs.spec, np.random.default_rng(0), None)
            assert compiled_runner.is_one_loop(envs, algo, run, model) == expected


def test_on_a_cpu_a_large_replay_stays_out_of_the_loop():
    with opened(Corridor, 4) as envs:
        algo = DQN(hidden=[8], buffer_size=10**8)
        model = algo.build(envs.spec, np.random.default_rng(0), None)
        assert not compiled_runner.is_one_loop(envs, algo, RunSettings(device="cpu"), model)


def test_seeds_whose_replays_outgrow_the_ram_together_are_refused(out, monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 10**9)
    sizes = {"steps": 10**7, "set": {"buffer_size": 2_000_000, "replay": "uniform"}}
    with pytest.raises(UsageError, match=r"Lower jobs to \d, or buffer_size to"):
        loop("dqn", out, seeds=8, **sizes)


@pytest.mark.parametrize("name", ["dqn", "td3", "sac"])
def test_a_loop_that_the_cpu_chose_is_native_and_learns_what_xlas_does(name, tmp_path, calls):
    sizes = {"steps": 512, "log_every": 128}
    loop(name, tmp_path / "native", compiler="auto", callback=stop_at_step(128), **sizes)
    native = hotlap.resume(tmp_path / "native", quiet=True)
    assert (config_of(native)["record"]["platform"]["compiler"], calls) == ("native", [])
    assert_alike(native, loop(name, tmp_path / "xla", **sizes))


class Sorting(Slider):
    def step(self, state, action):
        return super().step(state, jax.numpy.sort(action))


def test_an_environment_that_is_left_to_xla_is_recorded_so_with_no_warning(out, capsys):
    sizes = LOOP | {"compiler": "auto", "steps": 32}
    run = hotlap.train(Sorting, LOOPS["sac"][0], out=out, **sizes)
    assert config_of(run)["record"]["platform"]["compiler"] == "xla"
    assert "XLA" not in capsys.readouterr().err


def test_after_a_lost_replay_the_first_updates_return_to_python_at_once(out, monkeypatch):
    def noted(self, is_due):
        updates.append((progress := advance(self, is_due)).updates)
        return progress

    loop("dqn", out, steps=128, log_every=64, callback=stop_at_step(64))
    shutil.rmtree(out / "replay")
    (out / "checkpoints" / f"{0:012d}" / "state.json").unlink()
    updates, advance = [], compiled_runner.CompiledRunner.advance
    monkeypatch.setattr(compiled_runner.CompiledRunner, "advance", noted)
    assert hotlap.resume(out, quiet=True).updates == 16 + 16
    assert [count for count in updates if count][:2] == [2, 1]


def test_seeds_whose_demonstrations_need_replays_of_two_sizes_both_train(out, monkeypatch):
    def vectorise(runners):
        runners[1]._buffer._demonstration_rows = 100
        compiled_runner.vectorise(runners)

    monkeypatch.setattr(scheduler, "vectorise", vectorise)
    runs = loop("dqn", out, seeds=2, steps=32).runs
    assert [run.steps for run in runs] == [32, 32]


class Nameless(hotlap.OffPolicy):
    """An algorithm from scratch, which gives what is drawn to NumPy."""

    q_values = value = gradients = apply = None

    def build(self, spec, rng, network):
        return np.zeros(1, np.float32)

    def init(self, model, envs):
        return hotlap.State(model, None)

    def noise(self, rng, model, rates, *batch):
        return np.sign(rng.standard_normal((*batch, 1), np.float32))

    def act(self, model, observation, mask, carry, noise):
        return noise, carry


def test_an_algorithm_needs_no_name_and_is_told_why_numpy_fails_in_the_loop(out):
    with pytest.raises(jax.errors.TracerArrayConversionError, match="compiler=native"):
        hotlap.train(Slider, Nameless, out=out, steps=2000, quiet=True, eval_episodes=0)


@pytest.mark.parametrize("method", ["uniform", "normal", "gumbel", "integers"])
def test_a_key_draws_once_for_each_element_of_a_parameter_as_numpy_does(method):
    drawn = getattr(KeyedGenerator(jax.random.key(0)), method)(0, np.full(3, 10**6))
    assert len(set(drawn.tolist())) == 3
