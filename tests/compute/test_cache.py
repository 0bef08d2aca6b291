"""Compiled code serves later processes, and never gives another result than compiling would."""

import collections
import os
import subprocess

import equinox as eqx
import jax
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax.stages import Lowered

import hotlap
from hotlap.algos import optimiser
from hotlap.compute import cache, devices, programs, xla
from hotlap.core import identity

from helpers import command_line, same_weights, train, train_from_replay, weights
from toy_envs import Guess

TABLE = np.ones(5000, np.float32)


class Features(eqx.Module):
    layer: eqx.nn.Linear

    def __init__(self, shape, *, key):
        self.layer = eqx.nn.Linear(shape[0], 3, key=key)

    def __call__(self, x):
        return self.layer(x) * (x[0] * 0 + TABLE).mean()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "kept"))
    return tmp_path / "kept"


@pytest.fixture(params=["native", "XLA"])
def anew(request, folder, tmp_path_factory, monkeypatch):
    """Trains as a new process would. Gives the weights, and the number of programs compiled."""
    if request.param == "XLA":
        request.getfixturevalue("without_native_code")
    compiled = []
    for cls, name in ((Lowered, "compile"), (llvm.TargetMachine, "emit_object")):
        real = getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *a, real=real: compiled.append(1) or real(*a))

    def run():
        compiled.clear()
        monkeypatch.setattr(programs, "_recent", collections.deque())
        out = tmp_path_factory.mktemp("run")
        train_from_replay(Guess, out, "dqn", network=Features, hidden=[], eval_episodes=0)
        return weights(out), len(compiled)

    return run


def test_a_second_start_compiles_only_what_is_damaged_or_edited(anew, folder, monkeypatch):
    first, count = anew()
    again, compiled = anew()
    assert count > compiled == 0
    assert same_weights(first, again)

    for path in folder.iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    again, compiled = anew()
    assert compiled == len(list(folder.iterdir()))
    assert same_weights(first, again)

    monkeypatch.setitem(globals(), "TABLE", np.where(np.arange(5000) == 2500, 900, TABLE))
    edited, _ = anew()
    monkeypatch.setenv(cache.VARIABLE, "off")
    assert same_weights(edited, anew()[0])
    assert not same_weights(edited, first)


@pytest.fixture
def traces(folder, tmp_path_factory, monkeypatch):
    """Trains as a new process would. Gives the weights, and whether anything was traced."""
    traced, real = [], jax.make_jaxpr
    monkeypatch.setattr(jax, "make_jaxpr", lambda *a, **k: traced.append(1) or real(*a, **k))

    def run(algo="dqn", env=Guess, **settings):
        traced.clear()
        monkeypatch.setattr(programs, "_recent", collections.deque())
        start = train if algo == "ppo" else train_from_replay
        out = start(env, tmp_path_factory.mktemp("run"), algo, eval_episodes=1, **settings)
        return weights(out), bool(traced)

    return run


@pytest.mark.parametrize(("algo", "env"), [("ppo", Guess), ("td3", "Pendulum-v1")])
def test_a_second_start_of_a_built_in_algorithm_traces_nothing(algo, env, traces, monkeypatch):
    assert traces(algo, env)[1]
    stored, traced = traces(algo, env, gamma=0.5)
    assert not traced
    monkeypatch.setenv(cache.VARIABLE, "off")
    assert same_weights(stored, traces(algo, env, gamma=0.5)[0])


def test_it_traces_again_after_any_change_that_could_alter_the_program(traces, monkeypatch):
    first, _ = traces()
    assert traces(double=False)[1]
    with jax.threefry_partitionable(False):
        assert traces()[1]
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_SOURCE", b"edited")
        assert traces()[1]
    for change in (
        (hotlap.DQN, "apply", lambda self, state, grads, rates: state),
        (hotlap.DQN, "_adam", property(lambda _: optimiser.Adam(epsilon=1.0))),
        (optimiser, "_BETAS", (0.5, 0.6)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert not same_weights(traces()[0], first)
    again, traced = traces()
    assert same_weights(again, first)
    assert not traced


def test_programs_that_differ_only_in_the_argument_that_they_read_are_told_apart(folder):
    given = [np.float32(1), np.float32(10)]
    for position in (0, 1):
        traced = jax.make_jaxpr(lambda *x, position=position: x[position] * 2)(*given)
        code = xla.XlaCode(traced, 0, [], devices.Placement(jax.devices("cpu")[0], 1))
        assert code([]).run(given) == [given[position] * 2]


def test_two_runs_fill_it_at_once_and_agree_with_one_that_has_none(folder, tmp_path):
    words = "train", "CartPole-v1", "--algo=dqn", "--preset=none", "--steps=64", "--quiet"
    words += "--set=learning_starts=32", "--set=eval_episodes=0"
    places = {"a": folder, "b": folder, "none": "off"}
    runs = [
        subprocess.Popen(
            command_line(*words, "--out", tmp_path / name),
            env=os.environ | {cache.VARIABLE: str(place)},
        )
        for name, place in places.items()
    ]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert {len(path.stem) for path in folder.iterdir()} == {64}
    assert all(same_weights(weights(tmp_path / name), weights(tmp_path / "none")) for name in "ab")


@pytest.mark.parametrize("word", ["off", " OFF ", "0", "false", "No", "none"])
def test_it_can_be_turned_off(word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(cache.VARIABLE, word)
    cache.Entry("a").write(b"code")
    assert cache.Entry("a").read() is None
    assert not list(tmp_path.iterdir())


def test_by_default_it_is_in_the_users_own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(cache.VARIABLE)
    cache.Entry("a").write(b"code")
    assert len(list((tmp_path / "hotlap").iterdir())) == 1


def test_a_folder_that_cannot_be_written_is_passed_over(folder):
    folder.write_text("a file is in the way")
    cache.Entry("a").write(b"code")
    assert cache.Entry("a").read() is None


def test_code_that_someone_else_could_have_written_is_not_used(folder, monkeypatch):
    cache.Entry("a").write(b"code")
    (path,) = folder.iterdir()
    assert cache.Entry("a").read() == b"code"
    path.chmod(0o620)
    assert cache.Entry("a").read() is None
    path.chmod(0o600)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.Entry("a").read() is None


def test_an_entry_under_the_name_of_another_is_not_used(folder):
    cache.Entry("a").write(b"one")
    cache.Entry("b").write(b"two")
    first, second = folder.iterdir()
    first.replace(second)
    assert cache.Entry("a").read() is cache.Entry("b").read() is None


def test_the_least_recently_used_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for name in "ab":
        cache.Entry(name).write(bytes(1000))
    (folder / "mine.compiled").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    cache.Entry("a").read()
    cache.Entry("c").write(bytes(1000))
    assert [name for name in "abc" if cache.Entry(name).read()] == ["a", "c"]
    assert (folder / "mine.compiled").exists()
