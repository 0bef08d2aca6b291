import sys

import pytest

import helpers
import toy_envs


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
