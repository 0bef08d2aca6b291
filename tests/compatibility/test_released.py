"""What a release stored still opens, and a program written against one still works."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hotlap
from hotlap.runs import files

import stored_runs
from helpers import learning_rows, run_script

HERE = Path(__file__).parent
FORMATS = HERE / "formats"


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("version", range(1, files.FORMAT + 1))
def test_a_folder_of_every_format_opens_and_resumes(version, algo, out, capsys):
    """`expected.json` has what the release that wrote the folder computed from it."""
    shutil.copytree(FORMATS / str(version) / algo, out)
    expected = json.loads((out / "expected.json").read_text())
    seen, before = expected["observation"], learning_rows(out)
    assert hotlap.load(out, "best").value(seen) == pytest.approx(expected["best"], abs=1e-5)
    run = hotlap.resume(out, steps=128, quiet=True)
    assert "start anew" not in capsys.readouterr().err
    assert learning_rows(run)[: len(before)] == before
    assert hotlap.load(run, "last").value(seen) == pytest.approx(expected["resumed"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name in stored_runs.RUNS if name != "ray"])
def test_a_stored_run_answers_as_it_did_and_resumes(name, out):
    stored_runs.check(name, FORMATS / "2" / name, out)


def test_a_run_stored_on_ray_answers_as_it_did_and_resumes(out, tmp_path, ray_token):
    script = f"""
import sys
sys.path.append({str(HERE.parent)!r})
import stored_runs
stored_runs.check("ray", {str(FORMATS / "2" / "ray")!r}, {str(out)!r})
"""
    done = run_script(script, tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_stored_agent_answers_as_it_did_and_goes_on_learning():
    expected = json.loads((FORMATS / "2/agent/expected.json").read_text())
    agent = hotlap.Agent.load(FORMATS / "2/agent")
    assert stored_runs.drive(agent, 0, 1) == pytest.approx(expected["stored"], abs=1e-5)
    assert stored_runs.drive(agent, 30, 1) == pytest.approx(expected["resumed"], abs=1e-4)


def test_the_stored_convolutions_of_the_example_answer_as_they_did():
    policy = hotlap.load(HERE.parents[1] / "examples/mario-1-1")
    shape = policy.spec.observations.fields[0].shape
    seen = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert policy.value(seen) == pytest.approx(22.8052, rel=1e-4)


def test_a_program_written_against_the_first_release_computes_what_it_did(tmp_path):
    done = run_script((HERE / "released_program.py").read_text(), tmp_path)
    assert done.returncode == 0, done.stderr
    found, expected = map(json.loads, (done.stdout, (HERE / "released_program.json").read_text()))
    assert found == {name: pytest.approx(row, rel=1e-3, abs=1e-4) for name, row in expected.items()}
