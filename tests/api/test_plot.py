import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import hotlap
from hotlap import UsageError, cli
from hotlap.runs import curves

from helpers import train
from toy_envs import Counter


@pytest.fixture
def made_up(guess_run):
    def made_up(name, seed, last, *changes):
        """A run whose evaluations rise in a straight line to `last`."""
        folder = Path("runs", name, f"seed-{seed}")
        folder.mkdir(parents=True)
        text = (guess_run.out / "config.toml").read_text().replace("seed = 0", f"seed = {seed}")
        for old, new in changes:
            text = text.replace(old, new)
        (folder / "config.toml").write_text(text)
        rows = [
            {"step": 10 * i, "seconds": i, "eval/return": last * i / 4, "train/entropy": 7}
            for i in range(1, 5)
        ]
        lines = [*map(json.dumps, rows), '{"step": 50, "eval/ret']
        (folder / "metrics.jsonl").write_text("\n".join(lines))

    return made_up


def test_seeds_of_one_configuration_are_one_row_labelled_by_what_differs(made_up, capfd):
    for seed, last in enumerate([-900, 1, 2, 6, 900]):
        made_up("a", seed, last, ("threads = ", "threads = 1"))
    made_up("b", 0, 40, ("gamma = 0.99", "gamma = 0.5"))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["plot", "runs", "runs/a", "--out=both.svg", "--csv=table.csv", "--x=time"])
    first, second = (line.split() for line in capfd.readouterr().out.splitlines()[1:])
    assert first[:7] == ["Guess", "ppo", "gamma=0.99", "5", "40", "4", "3"]
    assert second == ["Guess", "ppo", "gamma=0.5", "1", "40", "4", "40"]
    several, one = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert float(several["least"]) <= float(several["low"]) < 3 < float(several["high"])
    assert one["low"] == ""
    assert "ppo gamma=0.99 (5 seeds)" in Path("both.svg").read_text()
    assert hotlap.plot("runs/b", metric="entropy")[0][2:7] == ("train/entropy", 1, 40, 4, 7)


def test_a_run_from_before_a_setting_is_a_seed_like_the_others(made_up):
    made_up("a", 0, 1, ("subtract_background = false\n", ""))
    made_up("a", 1, 1, ("threads = ", "threads = 1"))
    assert [row[3] for row in hotlap.plot("runs")] == [2]


def test_different_experiments_are_not_taken_for_seeds_of_one(made_up, capsys):
    argument = "[env_args]", "[env_args]\ngamma = 2"
    changed = "changes = []", 'changes = [{step = 20, setting = "gamma", from = 0.5, to = 0.99}]'
    made_up("a", 0, 1, ('"ppo"', '"/x/v1.py:Mine"'))
    made_up("b", 0, 1, ('"ppo"', '"/x/v2.py:Mine"'))
    made_up("c", 0, 1, argument)
    made_up("c-again", 0, 1, argument)
    made_up("d", 0, 1, argument, ("gamma = 0.99", "gamma = 0.5"))
    made_up("e", 0, 1, argument, changed)
    assert [result.label for result in hotlap.plot("runs")] == [
        "v1.py:Mine", "v2.py:Mine", "ppo gamma=0.99", "ppo gamma=0.5",
        "ppo gamma=0.99 before=['gamma=0.5 to step 20']",
    ]  # fmt: skip
    assert "ppo gamma=0.99 have the same seed" in capsys.readouterr().err


def test_the_statistics_are_scipys():
    scores = np.random.default_rng(1).normal(size=11)
    expected = stats.bootstrap(
        [scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    assert curves.interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))
    assert curves.bootstrap(scores) == pytest.approx(expected.confidence_interval, abs=0.05)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_a_95_percent_band_covers_the_true_mean_that_often(seeds):
    x, rng = np.arange(200), np.random.default_rng(0)
    bands = [
        curves.band([np.array([x, rng.normal(size=200)]) for _ in range(seeds)]) for _ in range(5)
    ]
    assert 0.92 < np.mean([(band.low < 0) & (band.high > 0) for band in bands]) < 0.98


def test_the_tables_interval_for_three_seeds_is_students(made_up):
    for seed, last in enumerate(scores := [300, 346, 674]):
        made_up("a", seed, last)
    (result,) = hotlap.plot("runs")
    expected = stats.t.interval(0.95, 2, np.mean(scores), stats.sem(scores))
    assert (result.low, result.high) == pytest.approx(expected, rel=1e-5)


def test_a_band_is_drawn_only_where_every_seed_has_data():
    band = curves.band([np.array([[0, 10.0], [0, 10]]), np.array([[2, 6, 30.0], [4, 4, 4]])])
    assert (band.x.tolist(), band.middle.round(6).tolist()) == ([2, 6, 10], [3, 5, 7])


def test_names_stay_text_in_the_table_the_terminal_and_the_picture(made_up, capfd):
    made_up("a", 0, 1, ("toy_envs:Guess", r"=SUM($^_$)\u001b[2J"))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["plot", "runs", "--csv=table.csv"])
    assert "\x1b" not in capfd.readouterr().out
    assert Path("table.csv").read_text().splitlines()[1].startswith("'=SUM")


def test_every_run_leaves_a_curve(out):
    train(Counter, out, seeds=2, jobs=1)
    for path in (out / "curve.png", out / "seed-1" / "curve.png"):
        with Image.open(path) as picture:
            assert (np.ptp(np.asarray(picture.convert("RGB")), axis=-1) > 100).any(), "a line"
    shutil.rmtree(out)
    train(Counter, out, env_args={"length": 999}, eval_episodes=0)
    assert (out / "curve.png").exists()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"runs": "nowhere"}, "not a run folder"),
        ({"metric": "eval/retrun"}, "Did you mean eval/return"),
        ({"x": "epochs"}, "steps, time"),
        ({"out": "curves.pdf"}, ".png or .svg"),
    ],
)
def test_bad_input_is_refused(options, says, guess_run):
    with pytest.raises(UsageError, match=says):
        hotlap.plot(**{"runs": guess_run} | options)
    assert not list(Path().iterdir())
