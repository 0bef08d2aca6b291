"""What a release stored still opens, and a program written against one still works."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hotlap

import stored_runs
from helpers import learning_rows, run_script

HERE = Path(__file__).parent
FORMATS = HERE / "formats"


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("version", [1, 2, 3])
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


@pytest.mark.parametrize(
    ("version", "name"),
    [(v, name) for v, names in stored_runs.NAMES.items() for name in names if name != "ray"],
)
def test_a_stored_run_answers_as_it_did_and_resumes(version, name, out):
    stored_runs.check(name, FORMATS / str(version) / name, out)


def test_runs_stored_on_ray_answer_as_they_did_and_resume(out, tmp_path, ray_token):
    script = f"""
import sys
sys.path.append({str(HERE.parent)!r})
import stored_runs
for version in map(str, stored_runs.NAMES):
    stored_runs.check("ray", f"{FORMATS}/{{version}}/ray", f"{out}/{{version}}")
"""
    done = run_script(script, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("version", stored_runs.NAMES)
def test_a_stored_agent_answers_as_it_did_and_goes_on_learning(version):
    expected = json.loads((FORMATS / f"{version}/agent/expected.json").read_text())
    agent = hotlap.Agent.load(FORMATS / f"{version}/agent")
    assert stored_runs.drive(agent, 0, 1) == pytest.approx(expected["stored"], abs=1e-5)
    policy, seen = hotlap.load(FORMATS / f"{version}/agent/agent.safetensors"), [0.6, 0.8, 1]
    assert policy.act(seen) == pytest.approx(agent.act(seen, deterministic=True), abs=1e-5)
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
