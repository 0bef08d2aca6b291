import collections
import gc
import os
import secrets
import sys
import tempfile
import traceback

# For pytest's workers and all subprocesses. On busy cores OpenBLAS's threads spin, and an
# orthogonal matrix takes forty times as long.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The trackers that the manual shows send nothing anywhere.
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"WANDB_MODE": "offline"}

import jax
import pytest
from jax._src import compiler

from hotlap.compute import compilers, programs
from hotlap.compute.native import trial

import helpers
import toy_envs


def pytest_configure(config):
    """Most of the tests' time is compiling, and much of it the same few programs."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="hotlap-compiled")
        config.add_cleanup(cache.cleanup)
        os.environ["HOTLAP_CACHE"] = cache.name
        os.environ["HOTLAP_TRUSTED"] = f"{cache.name}/trusted"


@pytest.fixture(scope="session", autouse=True)
def _warm_process():
    # Tests that count what is compiled would otherwise count the trial, if they came first.
    assert not trial.fault()
    programs._recent = collections.deque(maxlen=256)
    # As in the command: tracing makes many objects, and each collection would visit every import.
    gc.freeze()
    gc.set_threshold(50_000)
    # Only a power cut would show the difference, and the tests write thousands of checkpoints.
    os.fsync = os.fstat


@pytest.fixture(scope="session", autouse=True)
def _unoptimised_references():
    """What a test itself asks of JAX runs once, and compiles up to four times as fast like this.

    The programs of a run, and its environments, are compiled as they are for users.
    """
    usual, quick = compiler.get_compile_options, {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        quick["xla_cpu_use_fusion_emitters"] = False

    def options(*given, **named):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not any(name.startswith(("hotlap.compute", "hotlap.jaxenvs")) for name in modules):
            named["env_options_overrides"] = named.get("env_options_overrides") or quick
        return usual(*given, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", options)
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, monkeypatch):
    """Nothing lands in the checkout, and no test's imports leak into the next."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def without_native_code(monkeypatch):
    """All goes to XLA, as on a GPU."""

    def by_xla(*arguments, build=compilers.build):
        return build(*arguments[:-1], arguments[-1]._replace(compiler="xla"))

    monkeypatch.setattr(compilers, "build", by_xla)
    monkeypatch.setattr(programs, "_recent", collections.deque())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def guess_run(tmp_path_factory):
    """A run that has learned Guess. Tests only read it."""
    out = tmp_path_factory.mktemp("guess") / "run"
    return helpers.train(toy_envs.Guess, out, steps=4096, learning_rate=3e-3, metrics="wrong:sum")


@pytest.fixture
def ray_token(monkeypatch):
    """Ray would otherwise write one into the user's home."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # At Ray's usual low priority, its workers starve beside the other tests.
    monkeypatch.setenv("RAY_worker_niceness", "0")
