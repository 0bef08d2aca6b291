"""A run has the code that it names imported only if this user trained it, or trusts it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hotlap
from hotlap import UsageError, cli

from helpers import command_line, train
from toy_envs import Guess

COMMANDS = {
    "eval": lambda run, **more: hotlap.evaluate(run, episodes=1, **more),
    "play": lambda run, **more: hotlap.play(run, video="v.gif", **more),
    "resume": lambda run, **more: hotlap.resume(run, quiet=True, **more),
    "config": lambda run, **more: hotlap.train(config=Path(run, "config.toml"), **more),
}
REFUSED = "no record that you trained it.*--trust"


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
        (".", "beside.py:Env"),
        (".", "beside:Env"),
        ("theirs", "planted:Env"),
        ("theirs/checkpoints", "../planted.py:Env"),
    ],
)
def test_not_as_the_environment(command, cwd, name, guess_run, plant, mark, tmp_path, monkeypatch):
    copy(guess_run, run := tmp_path / "theirs", name)
    plant(run / "planted.py")
    plant(tmp_path / "beside.py")
    (tmp_path / "shortcut").symlink_to(run)
    monkeypatch.chdir(tmp_path / cwd)
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    with pytest.raises(UsageError, match=REFUSED):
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
        with pytest.raises(UsageError, match=f"{REFUSED}|several seeds"):
            COMMANDS[command](series / opened)
    assert not mark.exists()


def test_not_as_a_later_stage(guess_run, plant, mark, tmp_path):
    plant((series := tmp_path / "series") / "planted.py")
    (series / "series.toml").write_text(f'format = 2\nstages = ["Env", "{series}/planted.py:Env"]')
    copy(guess_run, series / "01-env", "toy_envs:Guess")
    with pytest.raises(UsageError, match=REFUSED):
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
    monkeypatch.setattr(sys, "path", list(filter(os.path.isabs, sys.path)))
    assert hotlap.resume(".", env=Tries, steps=96, workers=workers, quiet=True).steps == 96
    assert not mark.exists()


def test_a_file_that_the_user_names_runs_this_once(guess_run, plant, mark, out):
    copy(guess_run, out, env := f"{out}/planted.py:Env")
    plant(out / "planted.py")
    finders, variables = list(sys.meta_path), dict(os.environ)
    assert hotlap.evaluate(out, env, episodes=1).mean == 5
    assert mark.exists()
    assert (sys.meta_path, os.environ) == (finders, variables)
    with pytest.raises(UsageError, match=REFUSED):
        hotlap.evaluate(out)


def test_trust_is_needed_once(guess_run, plant, mark, out):
    copy(guess_run, out, f"{out}/planted.py:Env")
    plant(out / "planted.py")
    hotlap.load(out)
    assert not mark.exists()
    with pytest.raises(SystemExit, match="0"):
        cli.main(["eval", str(out), "--episodes=1", "--trust"])
    assert mark.exists()
    assert hotlap.evaluate(out, episodes=1).mean == 5


def test_ones_own_run_may_move_but_is_nobody_elses_and_vouches_for_no_other_arguments(
    guess_run, out, monkeypatch
):
    config = Path(shutil.copytree(guess_run, out), "config.toml")
    assert hotlap.evaluate(out, episodes=1).mean == 5
    with monkeypatch.context() as another_user:
        another_user.setenv("HOTLAP_TRUSTED", str(out.parent / "theirs"))
        with pytest.raises(UsageError, match=REFUSED):
            hotlap.evaluate(out)
    config.write_text(config.read_text().replace("[env_args]", "[env_args]\noffset = 0.125"))
    with pytest.raises(UsageError, match=REFUSED):
        hotlap.evaluate(out)


@pytest.mark.parametrize("how", ["linked", "no checkpoints", "no record"])
def test_not_through_its_config_file(how, guess_run, plant, mark, out):
    copy(guess_run, out, f"{out}/planted.py:Env")
    plant(out / "planted.py")
    config = out / "config.toml"
    if how == "linked":
        (config := Path("mine.toml")).symlink_to(out / "config.toml")
    elif how == "no checkpoints":
        shutil.rmtree(out / "checkpoints")
    else:
        config.write_text(config.read_text().partition("[record")[0])
    with pytest.raises(UsageError, match=REFUSED):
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


def test_not_through_a_minari_dataset_in_its_archive(guess_run, mark, out):
    """Minari builds the environment that a dataset with no spaces names."""
    spec = {"id": "A-v0", "entry_point": "builtins:open", "additional_wrappers": []}
    spec["kwargs"] = {"file": str(mark), "mode": "w"}
    shutil.copytree(guess_run, out, ignore=shutil.ignore_patterns("checkpoints", "metrics.*"))
    (out / "data").mkdir()
    (out / "data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec)}))
    config = out / "config.toml"
    config.write_text(config.read_text().replace("[record]", f'[record]\nimitate = "minari:{out}"'))
    for command in ("resume", "config"):
        with pytest.raises(UsageError, match="Name it again with --imitate"):
            COMMANDS[command](out)
    assert not mark.exists()


def test_python_dash_m_imports_nothing_from_the_unpacked_folder(guess_run, plant, mark, out):
    shutil.copytree(guess_run, out)
    for name in ("typing", "numpy", "click", "matplotlib"):
        plant(out / f"{name}.py")
    subprocess.run(command_line("plot", "."), cwd=out, check=True, capture_output=True)
    assert not mark.exists()


def test_what_builds_no_environment_imports_nothing(guess_run, plant, mark, out, tmp_path):
    copy(guess_run, out, f"{out}/planted.py:Env")
    plant(out / "planted.py")
    assert hotlap.load(out).act([1]) == hotlap.load(guess_run).act([1])
    assert hotlap.evaluate(hotlap.load(out), Guess, episodes=1).mean == 5
    assert train(Guess, tmp_path / "next", init_from=out).eval_mean == 5
    assert not mark.exists()
