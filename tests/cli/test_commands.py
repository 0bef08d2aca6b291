import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hotlap import cli
from hotlap.runs.folder import RunFolder

from helpers import TOYS, command_line, has_ended, rows, wait_until

TINY = ["--envs=2", "--set=n_steps=16", "--set=n_epochs=2", "--set=eval_episodes=2"]


@pytest.fixture
def hotlap(capfd):
    def call(*words):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, words)))
        return stop.value.code, *capfd.readouterr()

    return call


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["presets"], ["--version"]])
def test_help_and_presets_do_not_import_jax(words):
    line = [sys.executable, "-X", "importtime", *command_line(*words)[1:]]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert "jax" not in imported


def test_presets_are_listed_with_their_settings(hotlap):
    assert re.search(r"halfcheetah +ppo +500,000 +HalfCheetah-v5", hotlap("presets")[1])
    assert "gamma = " in hotlap("presets", "CartPole-v1")[1]
    assert re.findall(r"(\w+) +[\d,]+ .*never run", hotlap("presets", "atari")[1]) == ["dqn"]


@pytest.mark.parametrize("workers", [0, 1])
def test_json_is_one_object_whatever_the_environment_prints(workers, out, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    words = "train", f"{TOYS}:Noisy", *TINY, "--steps=64", f"--workers={workers}", f"--out={out}"
    done = subprocess.run(command_line(*words, "--json"), capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert result.pop("seconds") > 64 / result.pop("steps_per_second")
    assert result == {"out": str(out), "steps": 64, "updates": 4, "eval_mean": 6}
    assert "chatter from C" in done.stderr
    assert "64/64 steps" in done.stderr
    assert "last 20 returns: mean 6, median 6, sd 0" in done.stderr
    assert "\x1b" not in done.stderr


def test_the_last_line_is_a_command_that_works(hotlap, tmp_path):
    out, env = tmp_path / "l'\u00e9t\u00e9 [bold]; x", f"{TOYS}:make_counter"
    status, printed, said = hotlap(
        "train", env, *TINY, "--steps=64", "--env-arg=length=2", "--metric=count:max", "--out", out
    )
    assert (status, printed) == (0, "")
    where, _, following = said.splitlines()[-1].partition(" Next: hotlap ")
    assert str(out) in where
    status, printed, _ = hotlap(*shlex.split(following))
    assert status == 0
    assert "return 3 (95% interval 3 to 3, 20 episodes), sd 0, length 2, count 2" in printed


def test_the_last_lines_tell_of_cut_episodes_and_need_not_name_an_id_again(hotlap):
    words = "train", "gymnasium:CartPole-v1", *TINY, "--steps=64", "--set=eval_max_steps=2"
    *_, cut, cost, score, following = hotlap(*words, "--out=run")[2].splitlines()
    assert cost.startswith("Evaluation took")
    assert "of the final evaluation were cut short" in cut
    assert score.endswith(f"with {cut.split()[0]} of the episodes cut short.")
    assert following.endswith("Next: hotlap eval run")
    assert hotlap("eval", "run")[0] == 0


def test_eval_compares_with_the_users_heuristic(hotlap, guess_run):
    words = "eval", guess_run.out, "--episodes=3", f"--baseline={TOYS}:name_the_sign"
    assert "Difference  0 on the same episodes (95% interval 0 to 0)" in hotlap(*words)[1]
    result = json.loads(hotlap(*words, "--metric=absent:last", "--json")[1])
    scores = {"mean": 5, "std": 0, "returns": [5] * 3, "lengths": [5] * 3, "cut": []}
    scores |= {"interval": [5, 5], "metrics": {"absent": [None] * 3}}
    assert result == scores | {"baseline": scores, "difference": {"mean": 0, "low": 0, "high": 0}}


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("train CartPol-v1", "Did you mean CartPole-v1?"),
        ("train CartPole-v1 --set gama=0.9", "Did you mean gamma?"),
        ("train CartPole-v1 --set gamma", "KEY=VALUE"),
        ("train CartPole-v1 --steps lots", "such as 64, 100k or 1e6"),
        ("train CartPole-v1 --stpes 1", "--steps"),
        ("train \x1b[2J", "There is no environment"),
        ("train", "Name an environment"),
        ("eval nowhere", "not a run folder"),
        ("resume nowhere", "not a run folder"),
        ("presets cartpol", "Did you mean cartpole?"),
    ],
)
def test_refused_input_ends_with_status_2_and_no_folder(hotlap, words, says):
    status, printed, said = hotlap(*words.split(" "))
    assert (status, printed) == (2, "")
    assert says in said
    assert "Traceback" not in said
    assert "\x1b" not in said
    assert list(Path.cwd().iterdir()) == []


def test_an_exception_in_the_environment_ends_with_status_1_and_its_traceback(hotlap):
    status, _, said = hotlap("train", f"{TOYS}:Faulty", *TINY, "--env-arg=fault=raise")
    assert status == 1
    assert re.search(r'(?s)toy_envs.py", line \d+, in step.*ZeroDivisionError', said)


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals and terminals")
class TestOnPosix:
    @pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
    def test_a_signal_leaves_no_process_and_a_run_that_resumes(self, name, hotlap, out):
        number = signal.Signals[name]
        words = "train", f"{TOYS}:Counter", *TINY, "--workers=2", "--steps=1e9", f"--out={out}"
        line = command_line(*words, "--set=log_every=32", "--set=checkpoint_every=320")
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, process_group=0) as process:
            try:
                wait_until(lambda: max(RunFolder(out).checkpoints.steps(), default=0) > 0)
                workers = psutil.Process(process.pid).children(recursive=True)
            finally:
                os.killpg(process.pid, number)
            said = process.communicate()[1]
        assert len(workers) == 4
        wait_until(lambda: all(map(has_ended, workers)), seconds=20)
        if name != "SIGKILL":
            assert process.returncode == 128 + number
            assert "Next: hotlap resume" in said.splitlines()[-1]

        total = RunFolder(out).checkpoints.steps()[-1] + 64
        assert hotlap("resume", out, "--steps", total)[0] == 0
        assert [row["step"] for row in rows(out)] == list(range(32, total + 1, 32))
        assert not list(out.rglob("*.partial"))

    def test_a_terminal_gets_a_live_bar(self, out):
        leader, follower = os.openpty()
        line = command_line("train", f"{TOYS}:Counter", *TINY, "--steps=64", f"--out={out}")
        terminal = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
        shown = b""
        with subprocess.Popen(line, stderr=follower, env=terminal), open(leader, "rb", 0) as screen:  # noqa: PTH123
            os.close(follower)
            while b"Next:" not in shown:
                shown += screen.read(4096)
        for part in ("\u2501", "\x1b[2K", "steps/s", "left", "mean 6, median 6, sd 0"):
            assert part in shown.decode(errors="replace")
