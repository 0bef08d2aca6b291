import os
import sys

import pytest

import helpers
import toy_envs


@pytest.fixture(scope="session", autouse=True)
def _compile_once(tmp_path_factory):
    """The processes that tests start compile much the same few programs."""
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, monkeypatch):
    """Nothing lands in the checkout, and no test's imports leak into the next."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def guess_run(tmp_path_factory):
    """A run that has learned Guess. Tests only read it."""
    out = tmp_path_factory.mktemp("guess") / "run"
    return helpers.train(toy_envs.Guess, out, steps=4096, learning_rate=3e-3, metrics="wrong:sum")
