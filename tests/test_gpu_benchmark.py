"""benchmarks/gpu.py, at its small size on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"

pytestmark = pytest.mark.skipif(os.name == "nt", reason="process groups and SIGKILL")


def benchmark(*words):
    line = [sys.executable, SCRIPT, "--device=cpu", "--small", "--rejax=none", "--sb3=none", *words]
    done = subprocess.run(line, capture_output=True, text=True)
    rows = list(map(json.loads, Path("gpu-results.jsonl").read_text().splitlines()))
    return done, rows[1:]


@pytest.mark.timeout(900)
def test_the_parts_run_and_a_missing_peer_is_named(monkeypatch):
    """G1 and G2-sac differ from the first two only in their numbers."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    done, rows = benchmark("G1-seeds", "G2-dqn", "G3", "G4", "G5", "probes", "kill")
    assert done.returncode == 3, done.stdout + done.stderr
    missing = [row for row in rows if row["status"] == "not run"]
    assert [row["what"] for row in missing] == ["Rejax", "Rejax", "SB3"]
    assert all("pip install -r" in row["note"] for row in missing)
    measured = {row["part"] for row in rows if row["status"] == "ok" and row["value"] > 0}
    assert measured == {"G1-seeds", "G2-dqn", "G3", "G4", "G4-score", "G5"}
    assert [row["part"] for row in rows if row["status"] == "passed"] == ["probes", "kill"]


def test_a_part_that_runs_out_of_time_does_not_stop_the_next():
    done, rows = benchmark("G2", "--minutes=0")
    assert done.returncode == 1
    assert [(row["part"], row["status"]) for row in rows] == [
        ("G2-dqn", "out of time"),
        ("G2-sac", "out of time"),
    ]
