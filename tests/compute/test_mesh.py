"""Several devices. JAX fixes their number when it starts, so this needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from hotlap import UsageError

from helpers import TOYS, train
from toy_envs import Counter

SCRIPT = Path(__file__).with_name("mesh_script.py")


@pytest.mark.parametrize(
    "part", ["equal", *(pytest.param(x, marks=pytest.mark.slow) for x in ("images", "probes"))]
)
def test_on_two_devices(part):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    variables["PYTHONPATH"] = os.pathsep.join([str(TOYS.parent), *sys.path])
    line = [sys.executable, SCRIPT, part]
    done = subprocess.run(line, capture_output=True, text=True, env=variables)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({}, "JAX sees 1 cpu device"),
        ({"compiler": "native"}, "no effect with compiler=native"),
        ({"runner": "ray"}, "no effect where workers learn"),
    ],
)
def test_what_cannot_have_them_is_refused(options, says, out):
    with pytest.raises(UsageError, match=says):
        train(Counter, out, devices=2, **options)
    assert not out.exists()
