"""Someone else's run folder makes no code of its own run."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

import hotlap
from hotlap import UsageError

from helpers import train
from toy_envs import Guess

COMMANDS = {
    "eval": lambda run: hotlap.evaluate(run, episodes=1),
    "play": lambda run: hotlap.play(run, video="v.gif"),
    "resume": lambda run: hotlap.resume(run, quiet=True),
    "config": lambda run: hotlap.train(config=Path(run, "config.toml")),
}


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "it ran"


@pytest.fixture
def plant(mark):
    def write(path):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"open({str(mark)!r}, 'w').close()\nfrom toy_envs import Guess as Env\n")

    return write


def copy(run, to, env):
    config = Path(shutil.copytree(run, to), "config.toml")
    config.write_text(config.read_text().replace("toy_envs:Guess", env))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("cwd", "name"),
    [
        (".", "theirs/planted.py:Env"),
        (".", "theirs.planted:Env"),
        (".", "shortcut/planted.py:Env"),
        ("theirs", "planted:Env"),
        ("theirs/checkpoints", "../planted.py:Env"),
    ],
)
def test_not_as_the_environment(command, cwd, name, guess_run, plant, mark, tmp_path, monkeypatch):
    copy(guess_run, run := tmp_path / "theirs", name)
    plant(run / "planted.py")
    (tmp_path / "shortcut").symlink_to(run)
    monkeypatch.chdir(tmp_path / cwd)
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    with pytest.raises(UsageError, match="inside the run folder"):
        COMMANDS[command](run)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("listing", "member", "opened"),
    [
        ('stages = ["Env"]', "01-env", "."),
        ('stages = ["Env"]', "01-env", "01-env"),
        ("seeds = [0]", "seed-0", "."),
        ("seeds = [0]", "seed-0", "seed-0"),
    ],
)
def test_not_from_the_series_around_it(listing, member, opened, guess_run, plant, mark, tmp_path):
    plant((series := tmp_path / "series") / "planted.py")
    (series / "series.toml").write_text(f"format = 2\n{listing}")
    copy(guess_run, series / member, f"{series}/planted.py:Env")
    for command in ("eval", "play", "resume"):
        with pytest.raises(UsageError, match=r"inside the run folder|several seeds"):
            COMMANDS[command](series / opened)
    assert not mark.exists()


def test_not_as_a_later_stage(guess_run, plant, mark, tmp_path):
    plant((series := tmp_path / "series") / "planted.py")
    (series / "series.toml").write_text(f'format = 2\nstages = ["Env", "{series}/planted.py:Env"]')
    copy(guess_run, series / "01-env", "toy_envs:Guess")
    with pytest.raises(UsageError, match="inside the run folder"):
        hotlap.resume(series)
    assert not mark.exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_not_as_a_module_that_some_code_tries(workers, plant, mark, out, monkeypatch):
    class Tries(Guess):
        def __init__(self):
            super().__init__()
            with contextlib.suppress(ImportError):
                import optional_speed_ups  # noqa: F401

    train(Guess, out, eval_episodes=0)
    for name in ("optional_speed_ups", "sitecustomize", "hotlap", "numpy"):
        plant(out / f"{name}.py")
    monkeypatch.chdir(out)
    sys.path.insert(0, "")
    assert hotlap.resume(".", env=Tries, steps=96, workers=workers, quiet=True).steps == 96
    assert not mark.exists()


def test_a_file_that_the_user_names_runs_and_afterwards_nothing_is_held(
    guess_run, plant, mark, out
):
    copy(guess_run, out, "toy_envs:Guess")
    for name in ("planted", "imported_later"):
        plant(out / f"{name}.py")
    finders, variables = list(sys.meta_path), dict(os.environ)
    assert hotlap.evaluate(out, f"{out}/planted.py:Env", episodes=1).mean == 5
    mark.unlink()
    hotlap.load(out)
    import imported_later  # noqa: F401

    assert mark.exists()
    assert (sys.meta_path, os.environ) == (finders, variables)


@pytest.mark.parametrize("how", ["linked", "no checkpoints", "under the prefix"])
def test_not_through_its_config_file(how, guess_run, plant, mark, out, monkeypatch):
    copy(guess_run, out, f"{out}/planted.py:Env")
    plant(out / "planted.py")
    config = out / "config.toml"
    if how == "linked":
        (config := Path("mine.toml")).symlink_to(out / "config.toml")
    elif how == "no checkpoints":
        shutil.rmtree(out / "checkpoints")
    else:
        monkeypatch.setattr(sys, "prefix", str(out.parent))
    with pytest.raises(UsageError, match="inside the run folder"):
        hotlap.train(config=config)
    assert not mark.exists()


def test_a_run_that_was_the_working_directory_is_not_left_on_the_search_path(
    guess_run, out, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(guess_run, out))
    hotlap.evaluate(".", episodes=1)
    assert str(out) not in sys.path


def test_a_named_file_is_trusted_in_the_jobs_of_seeds_too(plant, out):
    train(Guess, out, seeds=2, jobs=1, eval_episodes=0)
    plant(out / "planted.py")
    run = hotlap.resume(out, env=f"{out}/planted.py:Env", steps=96, jobs=2, quiet=True)
    assert run.steps == 2 * 96
