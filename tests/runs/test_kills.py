import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hotlap.config.code import FROM_SCRATCH

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "kills.py"


@pytest.mark.skipif(os.name == "nt", reason="fork and SIGKILL")
@pytest.mark.parametrize("algo", [*FROM_SCRATCH, "ppo-jax"])
def test_a_run_killed_at_random_moments_ends_as_one_left_alone(algo):
    line = [sys.executable, SCRIPT, algo, "--kills=2"]
    done = subprocess.run(line, capture_output=True, text=True)
    said = re.match(rf"{algo}: the same after 2 kills, resumed from \[(\d+), (\d+)\]", done.stdout)
    assert said, done.stdout + done.stderr
    assert 0 < int(said[1]) < int(said[2])
