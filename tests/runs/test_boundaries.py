"""A run writes only inside the folder that it opened, and only over what it wrote."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hotlap
from hotlap import RunError, UsageError
from hotlap.runs import checkpoints

from helpers import TOYS, contents, learning_rows, rows, train, train_from_replay
from toy_envs import Counter


@pytest.fixture
def run(out):
    return train_from_replay(Counter, out, "dqn").out


@pytest.mark.parametrize("how", [{}, {"seeds": 2, "jobs": 1}])
def test_a_run_that_is_moved_leaves_the_next_run_of_its_name_alone(how, out, tmp_path):
    theirs = {}

    def move(event):
        if event.step == 32 and not theirs:
            out.rename(tmp_path / "old")
            theirs.update(contents(train(Counter, out, seed=7, **how)))

    with pytest.raises(RunError, match="has been moved"):
        train(Counter, out, callback=move, **how)
    assert contents(out) == theirs
    assert hotlap.resume(tmp_path / "old", quiet=True, jobs=how.get("jobs")).steps >= 64


def test_paths_keep_their_meaning_when_the_environment_changes_directory(guess_run):
    home = Path.cwd()
    for folder in ("simulator", "data"):
        Path(folder).mkdir()
    Path("data/length").write_text("5")
    Path("moves.py").write_text(
        "import os, toy_envs\n"
        "class Moves(toy_envs.Guess):\n"
        "    def __init__(self, file):\n"
        "        super().__init__(offset=float(open(file).read()))\n"
        "        os.chdir('simulator')\n"
    )
    shutil.copytree(guess_run, "first")
    run = train(["moves.py:Moves"] * 2, "mine", env_args={"file": "data/length"}, init_from="first")
    assert run.out == home / "mine"
    assert run.eval_mean >= 25
    assert list((home / "simulator").iterdir()) == []
    os.chdir(home)
    assert train(Counter, "plain").out == Path("plain")


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_file_that_is_a_link_is_replaced_and_not_written_through(link, run, tmp_path):
    names = ["metrics.jsonl", ".lock", "config.toml.partial", "replay/000000000096-0.safetensors"]
    (outside := tmp_path / "outside").mkdir()
    for number, name in enumerate(names):
        (outside / str(number)).write_text("my notes\n" * 500)
        (run / name).unlink(missing_ok=True)
        link(outside / str(number), run / name)
    (run / "checkpoints/000000000096.partial").symlink_to(outside)
    before = contents(outside)
    assert hotlap.resume(run, steps=96, quiet=True).steps == 96
    assert contents(outside) == before


@pytest.mark.parametrize("name", ["checkpoints", "replay"])
def test_a_folder_that_is_a_link_is_read_and_copied_but_not_written(name, run, tmp_path):
    (run / name).symlink_to((run / name).rename(tmp_path / "outside"))
    before = contents(tmp_path / "outside")
    with pytest.raises(UsageError, match=r"is a link.*--out"):
        hotlap.resume(run, steps=96)
    assert hotlap.resume(run, steps=96, out="copy", quiet=True).updates == (96 - 16) // 4
    assert contents(tmp_path / "outside") == before


def test_a_seed_that_is_a_link_is_refused(run, tmp_path):
    (series := tmp_path / "series").mkdir()
    (series / "series.toml").write_text("format = 2\nseeds = [0]")
    (series / "seed-0").symlink_to(run)
    with pytest.raises(UsageError, match="is a link"):
        hotlap.resume(series, steps=96)


def test_the_users_own_files_stay_and_a_log_that_was_cut_short_goes_on(run):
    last = run / "checkpoints/000000000064"
    shutil.copytree(last, run / "checkpoints/1")
    own = ["checkpoints/draft.partial", "checkpoints/000000000128", "replay/notes.txt"]
    for number, name in enumerate([*own, f"{last}/notes.txt"]):
        (run / name).write_text(f"mine {number}")
    before = learning_rows(run)
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 9)
    hotlap.resume(run, steps=128, eval_episodes=0, quiet=True)
    assert {b"mine %d" % number for number in range(4)} <= set(contents(run).values())
    assert len(list((run / "checkpoints/1").iterdir())) == 3
    assert learning_rows(run)[: len(before) - 1] == before[:-1]
    assert rows(run)[-1]["step"] == 128


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "capset"), reason="Linux's capabilities")
def test_a_read_only_run_is_forked(run, tmp_path):
    subprocess.run(["chmod", "-R", "a-w", run], check=True)
    script = (
        "import ctypes as c, sys, hotlap\n"
        "c.CDLL(None).capset((c.c_uint32 * 2)(0x20080522, 0), (c.c_uint32 * 6)())\n"  # For root.
        "print(hotlap.resume(sys.argv[1], steps=96, out='copy').steps)\n"
        "hotlap.resume(sys.argv[1], steps=96)"
    )
    options = {
        "capture_output": True,
        "text": True,
        "env": os.environ | {"PYTHONPATH": TOYS.parent},
    }
    done = subprocess.run([sys.executable, "-c", script, run], **options)
    subprocess.run(["chmod", "-R", "u+w", run], check=True)
    assert done.stdout == "96\n", done.stderr
    assert "Cannot write in" in done.stderr


def test_a_save_does_not_look_at_the_checkpoints_before_it(out, monkeypatch):
    looks = []
    for name in ("steps", "_read"):
        real = getattr(checkpoints.Checkpoints, name)
        noted = lambda *arguments, real=real: looks.append(1) or real(*arguments)  # noqa: E731
        monkeypatch.setattr(checkpoints.Checkpoints, name, noted)
    train_from_replay(Counter, out, "dqn", checkpoint_every=4, keep_checkpoints=99, eval_episodes=0)
    assert len(looks) < 3
    assert len(list(out.glob("checkpoints/*"))) == 17
