"""What can go wrong, and every way to end, on each runner."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hotlap.runs.folder import RunFolder

from helpers import TOYS, command_line, has_ended, wait_until

pytestmark = [
    pytest.mark.skipif(os.name == "nt", reason="POSIX signals and limits"),
    pytest.mark.usefixtures("ray_token"),
]


@pytest.mark.parametrize(
    ("runner", "algo"),
    [
        *(pytest.param("ray", algo, marks=pytest.mark.slow) for algo in ("ppo", "a3c")),
        *[("hogwild", "a3c"), ("asl", "dqn"), ("sync", "dqn")],
    ],
)
def test_an_awkward_environment_is_learned_and_no_fault_loses_the_run(runner, algo):
    line = [sys.executable, Path(__file__).with_name("faults_script.py"), runner, algo]
    # An orphan would keep the pipes open, and this would not return.
    done = subprocess.run(
        line, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": TOYS.parent}
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert list(Path("rün 1").glob("checkpoints/*.partial"))
    assert RunFolder("rün 1").checkpoints.to_resume().step >= int(done.stdout.split()[-1])


def files_in_use(processes):
    """In the places where temporary files and shared memory have names."""
    found = set()
    for process in processes:
        found |= {file.path for file in process.open_files()}
        found |= {piece.path for piece in process.memory_maps()}
    return {Path(path) for path in found if re.match(r"/dev/shm/|/tmp/ray\w+/", path)}


@pytest.mark.skipif(sys.platform != "linux", reason="memory maps")
@pytest.mark.parametrize(
    ("flags", "name", "children"),
    [
        ("--algo=a3c --runner=ray --workers=1", "SIGKILL", 5),
        ("--algo=a3c --workers=2", "SIGKILL", 2),
        ("--algo=a3c --workers=2", "SIGINT", 2),
        ("--algo=dqn --runner=asl --workers=2", "SIGKILL", 2),
        ("--algo=dqn --runner=asl --workers=2", "SIGTERM", 2),
    ],
)
def test_a_signal_leaves_nothing_but_a_run_that_can_resume(flags, name, children, out, tmp_path):
    number, scratch = signal.Signals[name], tmp_path / "scratch"
    scratch.mkdir()
    words = "train", f"{TOYS}:Counter", "--envs=2", "--steps=1e9", "--set=eval_episodes=0"
    line = command_line(*words, *flags.split(), f"--out={out}", "--set=checkpoint_every=500")
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | {"TMPDIR": scratch}}
    with subprocess.Popen(line, **options) as process:
        try:
            wait_until(lambda: max(RunFolder(out).checkpoints.steps(), default=0) > 0)
            family = psutil.Process(process.pid).children(recursive=True)
            files = files_in_use([psutil.Process(process.pid), *family])
        finally:
            process.send_signal(number)
        wait_until(lambda: all(map(has_ended, family)), seconds=20)
        said = process.communicate()[1]
    assert len(family) >= children
    assert bool(files) == ("ray" in flags)
    assert [path for path in [*files, *scratch.iterdir()] if path.exists()] == []
    assert process.returncode == (-number if name == "SIGKILL" else 128 + number), said
    assert ("Next: hotlap resume" in said) == (name != "SIGKILL")
    assert RunFolder(out).checkpoints.to_resume().step > 0
