"""Damage, large replays, limits, and the folders of every format."""

import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hotlap
from hotlap import UsageError
from hotlap.replay.ring import Ring
from hotlap.replay.windows import Window
from hotlap.runs import segments
from hotlap.runs.checkpoints import Checkpoints
from hotlap.runs.folder import RunFolder

from helpers import contents, learning_rows, same_weights, train, train_from_replay, weights
from toy_envs import Counter

MODEL = {"w": np.ones(1)}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "run"
    return train_from_replay(
        "Taxi-v4", out, "dqn", steps=200, checkpoint_every=60, eval_every=0, eval_episodes=0
    ).out


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"200") if path.suffix == ".json" else -1] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size - 20)


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, os.remove])
@pytest.mark.parametrize(
    "name", ["*/*200/model.*", "*/*200/state.s*", "*/*200/state.json", "replay/*200-0.*"]
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(name, damage, whole, out, capsys):
    shutil.copytree(whole, out)
    damage(next(out.glob(name)))
    hotlap.resume(out, quiet=True)
    assert "is damaged" in (said := capsys.readouterr().err)
    assert "Using that of step 180" in said
    assert same_weights(weights(whole), weights(out))
    assert learning_rows(whole) == learning_rows(out)
    assert (out / "checkpoints" / "000000000200.damaged-1").is_dir()


def test_a_run_whose_replay_is_lost_warms_up_again(whole, out, capsys):
    shutil.rmtree(Path(shutil.copytree(whole, out), "replay"))
    assert hotlap.resume(out, steps=208, quiet=True).updates == (200 - 16) // 4
    assert hotlap.resume(out, steps=240, quiet=True).updates == (240 - 2 * 16) // 4
    assert "Step 200 goes on with an empty replay buffer" in capsys.readouterr().err
    replay = RunFolder(out).checkpoints.to_resume().state()["runner"]["buffer"]["replay"]
    waiting = sum(Window(*window).open.sum() for window in replay["windows"]["windows"])
    assert [len(rows) for _, rows in replay["storage"]["tables"][0]] == [40 - waiting]


def test_whoever_can_read_the_config_can_read_the_checkpoints(whole):
    assert {path.stat().st_mode for path in contents(whole)} == {
        (whole / "config.toml").stat().st_mode
    }


def test_with_no_whole_checkpoint_the_run_is_refused_and_left_alone(whole, out):
    shutil.copytree(whole, out)
    for path in out.glob("checkpoints/*/model.safetensors"):
        truncate(path)
    before = contents(out)
    for attempt in (hotlap.resume, hotlap.load):
        with pytest.raises(UsageError, match=r"step 200 is damaged.*No earlier one"):
            attempt(out)
    assert contents(out) == before


def test_a_damaged_best_gives_way_to_the_last_unless_it_is_asked_for(tmp_path, capsys):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2):
        checkpoints.write(step, MODEL, {}, {"step": 1, "score": 0.0, "terms": ""})
    flip_a_bit(next(tmp_path.glob("*/*1/model.safetensors")))
    assert checkpoints.open().step == 2
    assert "using the last" in capsys.readouterr().err
    with pytest.raises(UsageError, match="step 1 is damaged"):
        checkpoints.open("best")


def test_a_run_killed_before_its_first_checkpoint_begins_again(guess_run, tmp_path):
    options = {"init_from": guess_run, "eval_episodes": 0}
    whole, cut = train(Counter, tmp_path / "whole", **options), tmp_path / "cut"
    cut.mkdir()
    shutil.copy(whole.out / "config.toml", cut)
    assert same_weights(weights(whole), weights(hotlap.resume(cut, quiet=True)))


def test_time_alone_brings_a_checkpoint(out):
    train(
        Counter,
        out,
        steps=96,
        checkpoint_every=0,
        checkpoint_seconds=1e-9,
        keep_checkpoints=9,
        eval_every=0,
    )
    assert RunFolder(out).checkpoints.steps() == [0, 32, 64, 96]


def test_the_user_is_told_when_the_platform_has_changed(whole, out, capsys):
    config = Path(shutil.copytree(whole, out), "config.toml")
    hotlap.resume(out, quiet=True)
    assert "bit for bit" not in capsys.readouterr().err
    config.write_text(config.read_text().replace('jaxlib = "', 'jaxlib = "older-'))
    hotlap.resume(out, quiet=True)
    assert "jaxlib was older-" in capsys.readouterr().err


def test_a_large_replay_is_written_once_and_is_never_in_memory_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_LARGEST", 2**20)
    rows, rng = np.zeros((4000, 4096), np.uint8), np.random.default_rng(0)
    checkpoints, added, written = Checkpoints(tmp_path), 0, {}
    for step, new in enumerate([3000, 500, 900, 10, 4300, 700]):
        rows[np.arange(added, added + new) % 4000] = rng.integers(256, size=(new, 1))
        added += new
        copy = np.zeros_like(rows)
        tracemalloc.start()
        checkpoints.write(step, MODEL, {"ring": Ring(rows, added)}, None)
        checkpoints.prune(2)
        Ring(copy, added).fill(checkpoints.to_resume().state()["ring"])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(copy, rows)
        assert peak < rows.nbytes / 5
        now = {(p.name, p.stat().st_mtime_ns): p.stat().st_size for p in tmp_path.glob("replay/*")}
        assert sum(now[key] for key in now.keys() - written) < min(new, 4000) * 4096 + 2**18 + 2000
        written = now
    assert sum(written.values()) < (4000 + 700 + 256) * 4096


def test_a_segment_that_has_gone_is_written_again(tmp_path):
    checkpoints, rows = Checkpoints(tmp_path), np.ones((9, 2**18), np.uint8)
    checkpoints.write(1, MODEL, {"ring": Ring(rows, 4)}, None)
    shutil.rmtree(tmp_path / "replay")
    checkpoints.write(2, MODEL, {"ring": Ring(rows, 6)}, None)
    assert [len(piece) for _, piece in checkpoints.to_resume().state()["ring"]] == [6]


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("seed = 0", "seed = 0\n#" + "x" * 2**22, "over the limit of 4 MB"),
        ("seed = 0", "seed = " + "[" * 10**5 + "]" * 10**5, "nests more than 32"),
        ("seed = 0", "seed = " + "[" * 40 + "]" * 40, "nests more than 32"),
        ("seed = 0", "a." * 10**5 + "a = 0", "nests more than 32"),
        ("hidden = [\n    8,", "hidden = [1000000000,", "at most 8,192"),
        ("hidden = [\n    8,", "hidden = [" + "8," * 99, "a list of at most 32"),
        ("    500,", "    5000000000,", "values of one observation would be"),
        ("    500,", "    -5,", "whole numbers above 0"),
        ("    500,", "    16000000,", "weights of one layer|do not fit"),
        ("batch_size = 8", "batch_size = 1e12", "at most 1,048,576"),
    ],
    ids=range(10),
)
def test_a_config_beyond_the_limits_is_refused(old, new, says, whole, out):
    config = Path(shutil.copytree(whole, out), "config.toml")
    config.write_text(config.read_text().replace(old, new).replace("    8,", "    16,"))
    with pytest.raises(UsageError, match=says):
        hotlap.load(out)


def test_a_checkpoint_beyond_the_limits_is_refused(whole, out):
    header = next(Path(shutil.copytree(whole, out)).glob("*/*200/state.json"))
    header.write_text("[" * 10**5)
    with pytest.raises(UsageError, match="nests more than"):
        hotlap.load(out)
    os.truncate(header, 2**30)
    with pytest.raises(UsageError, match="limit is 67,108,864"):
        hotlap.load(out)


def test_an_update_larger_than_the_memory_is_refused(out):
    with pytest.raises(UsageError, match=r"Lower batch_size to .*, or gradient_steps to"):
        train_from_replay(Counter, out, "dqn", batch_size=2**20, gradient_steps=2**20)
