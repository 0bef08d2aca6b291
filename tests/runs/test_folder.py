import json
import shutil
import struct

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

import hotlap
from hotlap import RunError, UsageError
from hotlap.runs import config, files
from hotlap.runs.checkpoints import Checkpoints
from hotlap.runs.files import FORMAT

from helpers import contents, opened, rows, train
from toy_envs import Guess, Masked


@pytest.fixture
def copy(guess_run, out):
    return shutil.copytree(guess_run, out)


def test_a_run_folder_holds_only_text_safetensors_events_and_a_picture(guess_run):
    names = {path.name for path in contents(guess_run) if "tfevents" not in path.name}
    assert names == {
        "config.toml", "metrics.jsonl", "model.safetensors", "state.safetensors", "state.json",
        "curve.png", "closing-score.json",
    }  # fmt: skip


def events_in(data):
    while data:
        size, of_size = struct.unpack("<QI", data[:12])
        message, of_message = struct.unpack(f"<{size}sI", data[12 : 16 + size])
        assert (of_size, of_message) == (masked_crc32c(data[:8]), masked_crc32c(message))
        yield Event.FromString(message)
        data = data[16 + size :]


def test_the_events_hold_the_rows(guess_run):
    (path,) = guess_run.out.glob("events.out.tfevents.*")
    version, restart, *events = events_in(path.read_bytes())
    assert (version.file_version, restart.session_log.status) == ("brain.Event:2", SessionLog.START)
    last = {"step": events[-1].step} | {v.tag: v.simple_value for v in events[-1].summary.value}
    assert last == pytest.approx(rows(guess_run)[-1], rel=1e-6)


def test_loading_runs_no_code_that_the_folder_names(copy):
    (copy / "planted.py").write_text("raise SystemExit('it ran')")
    text, planted = (copy / "config.toml").read_text(), f"{copy.as_posix()}/planted.py:X"
    (copy / "config.toml").write_text(text.replace("toy_envs:Guess", planted))
    assert hotlap.load(copy).act([1]) == 1
    for line in (f'algo = "{planted}"', f'algo = "ppo"\nnetwork = "{planted}"'):
        (copy / "config.toml").write_text(text.replace('algo = "ppo"', line))
        with pytest.raises(UsageError, match="Name it again"):
            hotlap.load(copy)


@pytest.mark.parametrize(
    ("name", "old"), [("config.toml", "format = "), ("checkpoints/*/state.json", '"format": ')]
)
def test_a_newer_format_is_refused(name, old, copy):
    for path in copy.glob(name):
        path.write_text(path.read_text().replace(old, old + "9"))
    with pytest.raises(UsageError, match=rf"format 9{FORMAT}.*upgrade"):
        hotlap.load(copy)


def test_an_unknown_checkpoint_is_refused_with_those_there_are(guess_run):
    with pytest.raises(UsageError, match=r"Choose from: best, last, .*4096"):
        hotlap.load(guess_run, 7)


def test_a_full_disk_leaves_the_earlier_checkpoints(tmp_path, monkeypatch):
    def full(path, data):
        path.write_bytes(data[:5])
        raise OSError(28, "No space left on device")

    checkpoints, model = Checkpoints(tmp_path), {"w": np.ones(3)}
    checkpoints.write(1, model, {"nested": [{"array": np.arange(3)}, 2**100, None]}, None)
    before = contents(tmp_path)
    monkeypatch.setattr(files, "write_durably", full)
    with pytest.raises(RunError, match="No space left"):
        checkpoints.write(2, model, {}, None)
    assert contents(tmp_path) == before
    state = json.dumps(checkpoints.open().state(), default=np.ndarray.tolist)
    assert json.loads(state) == {"nested": [{"array": [0, 1, 2]}, 2**100, None]}


def test_arguments_and_spaces_come_back_from_a_config_as_they_were(tmp_path):
    args = {
        "a": (3, 4),
        "b": None,
        "c": {1: [2.5]},
        "d": 'q"\n\u00e9',
        "e": {"python": "1"},
        "f.g": 1,
    }
    spec = opened(lambda: Masked("obs:mask")).spec
    written = config.Config(env="X", env_args=args), config.Record(spec=spec, spans={}, platform={})
    config.write_run(tmp_path / "config.toml", *written)
    assert config.read_run(tmp_path / "config.toml") == written


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"gamma = ", "not valid TOML"),
        ("gamma = 0.5".encode("utf-16"), "Save it as UTF-8"),
        (b"[ppo]\ngamma = 0.5", "at the top"),
        (b"env_args = 3", "must be a table"),
    ],
)
def test_a_bad_settings_file_is_explained(data, says, tmp_path):
    (tmp_path / "settings.toml").write_bytes(data)
    with pytest.raises(UsageError, match=says):
        config.read(tmp_path / "settings.toml")


def test_absolute_paths_work_from_a_directory_that_was_deleted(out, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert train(Guess, out).eval_mean is not None
    assert len(hotlap.evaluate(out, episodes=1).returns) == 1
