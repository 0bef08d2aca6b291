"""Each example, by the commands at its top, and the README's commands."""

import itertools
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import hotlap
from hotlap import cli

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def follow(monkeypatch, capfd):
    def follow(name, *changes):
        """What each command printed."""
        shutil.copytree(EXAMPLES, "examples")
        text, printed = (EXAMPLES / name).read_text(), []
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        for line in re.findall(r"^(?:hotlap|python) .*", text, re.MULTILINE):
            program, *words = shlex.split(line, comments=True)
            if program == "hotlap":
                with pytest.raises(SystemExit, match=r"^0$"):
                    cli.main(words)
            else:
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
            printed.append(capfd.readouterr().out)
        return printed

    return follow


def test_a_masked_environment_goes_from_a_file_to_onnx(follow):
    checked, _, scored, _, exported = follow("own_environment.py")
    assert "Nothing wrong was found" in checked
    assert float(re.search(r"95% interval (\S+)", scored)[1]) > 0
    # Random play packs about 0.72.
    assert float(exported.split()[-1]) > 0.9


def test_a_courier_learns_from_a_heuristic(follow):
    brief = "--steps 0 --imitate examples/dispatch.py:best_rate --set imitate_steps=1000"
    _, scored = follow("dispatch.py", ("--steps 1M", f"{brief} --set imitate_updates=200"))
    # Random play earns about 190, and the heuristic 380.
    assert float(re.search(r"Policy +return (\S+)", scored)[1]) > 280


def test_a_variant_of_ppo_passes_the_probes_trains_reloads_and_is_compared(follow):
    probes, *_, scored, table = follow(
        "own_algorithm.py", ("--seeds 5", "--seeds 2 --jobs 1 --steps 1k")
    )
    assert probes.count("passed") == 6
    assert "20 episodes" in scored
    assert [line.split()[1:3] for line in table.splitlines()[1:]] == [
        ["Penalised", "2"],
        ["ppo", "2"],
    ]


def test_a_person_plays_a_game_that_has_trained_itself(follow, monkeypatch):
    typed = itertools.cycle(["all of them", " 1  1", "2 1", "3 1"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    (printed,) = follow("nim.py", ("python examples/nim.py", "python examples/nim.py 12k"))
    assert int(re.search(r"It wins (\d+)%", printed)[1]) > 70
    assert "Type one of" in printed
    assert printed.endswith(("It took the last stick.\n", "You win.\n"))


def test_the_readmes_commands_work(follow):
    Path("my_env.py").write_text((EXAMPLES / "own_environment.py").read_text() + "MyEnv = Knapsack")
    printed = follow(
        "../README.md",
        ("--out runs/mine", "--out runs/mine --steps 1k"),
        ("--max-seconds 600", "--trials 1 --seeds 2 --jobs 1 --steps 1k"),
        ("--steps 1M", "--steps 2k"),
        ("--seeds 5", "--seeds 2 --jobs 1 --steps 64 --set learning_starts=32 --set hidden=8"),
    )
    assert "Nothing wrong was found" in printed[0]
    assert all(map(Path.exists, map(Path, ["runs/mine/policy.onnx", "curves.png"])))


def test_the_mario_policies_clear_their_stage():
    # Another processor rounds otherwise, which may lose an episode.
    assert hotlap.evaluate(EXAMPLES / "mario-1-1", episodes=3).means()["flag"] > 0.5
    # This one samples its actions, which are sticky, and clears it seven times in ten.
    flags = (
        hotlap.evaluate(EXAMPLES / "mario-1-1-a3c", episodes=1, seed=seed).means()["flag"]
        for seed in range(6)
    )
    assert any(flags)
