"""By default, a run evaluates as much as it can afford."""

import collections
import json

import gymnasium as gym
import numpy as np
import pytest

import hotlap

from helpers import learning_rows, rows, stop_at_step, train

AUTO = {"eval_episodes": "auto", "eval_env_args": {"role": "eval"}, "steps": 3200}
STEPS = collections.Counter()


class Lasts(gym.Env):
    """It counts its steps by its role. Training's episodes may be shorter than evaluation's."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length, trained=None, role="train"):
        self.length, self.role = trained if trained and role == "train" else length, role

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        STEPS[self.role] += 1
        self.steps += 1
        return (
            np.zeros(1, np.float32),
            self.np_random.random(),
            self.steps == self.length,
            False,
            {},
        )


def evaluations(run):
    return [row["step"] for row in rows(run) if "eval/return" in row]


@pytest.mark.parametrize(
    ("env_args", "least", "closing"),
    [
        ({"length": 1}, 5, 100),
        ({"length": 8}, 3, 40),
        ({"length": 500}, 1, 10),
        ({"length": 500, "trained": 2}, 2, 10),
    ],
)
def test_evaluation_takes_at_most_a_tenth_of_the_steps_and_says_how_many(
    env_args, least, closing, out, capfd
):
    STEPS.clear()
    run = train(Lasts, out, env_args=env_args, quiet=False, **AUTO)
    kept = json.loads((out / "closing-score.json").read_text())
    during = STEPS["eval"] - closing * env_args["length"]
    assert 0 <= during == kept["earlier_eval_steps"] <= 320
    assert (
        f"s: {during} steps during the run, and {STEPS['eval'] - during:,} for"
        in capfd.readouterr().err
    )
    assert len(evaluations(run)) >= least
    assert evaluations(run)[-1] == 3200
    assert (kept["step"], kept["mean"], kept["interval"]) == (
        3200,
        run.eval_mean,
        [*run.score[1:3]],
    )
    assert len(set(kept["returns"])) == run.score.samples == closing
    assert hotlap.load(out, "best").act([0]) in (0, 1)


@pytest.mark.parametrize("asked", [{"eval_episodes": 10}, {"eval_every": 320}, {"stop_at": 99}])
def test_what_the_user_asks_for_is_evaluated_whatever_it_costs(asked, out):
    run = train(Lasts, out, env_args={"length": 8}, **AUTO | asked)
    assert evaluations(run) == list(range(320, 3201, 320))
    assert run.score.samples == asked.get("eval_episodes", 40)


def test_a_resumed_run_evaluates_as_an_unbroken_one_does(tmp_path):
    whole = train(Lasts, tmp_path / "whole", env_args={"length": 8}, **AUTO)
    cut = train(
        Lasts, tmp_path / "cut", env_args={"length": 8}, callback=stop_at_step(1920), **AUTO
    )
    assert learning_rows(hotlap.resume(cut, env=Lasts, quiet=True)) == learning_rows(whole)


def test_last_weights_whose_episodes_the_budget_cuts_are_scored_on_whole_ones(out):
    run = train(Lasts, out, env_args={"length": 500, "trained": 2}, **AUTO)
    assert rows(run)[-1]["eval/length"] == 500


def test_a_closing_score_that_chooses_the_best_has_other_episodes_than_eval(out):
    run = train(Lasts, out, env_args={"length": 100, "trained": 2}, **AUTO)
    closing = json.loads((out / "closing-score.json").read_text())["returns"]
    assert len(evaluations(run)) > 1
    assert rows(run)[-1]["eval/return"] == pytest.approx(run.eval_mean)
    assert {*closing}.isdisjoint(hotlap.evaluate(out, Lasts).returns)
    assert closing == list(hotlap.evaluate(out, Lasts, episodes=10, seed=4999).returns)
    assert hotlap.resume(out, env=Lasts, quiet=True).eval_mean == run.eval_mean


@pytest.mark.parametrize("end", [{"steps": 64}, {"steps": 10**6, "max_seconds": 1e-9}])
def test_a_clone_and_the_last_weights_are_compared_however_short_the_run(end, out):
    clone = {"imitate": lambda seen: 0, "imitate_steps": 64, "imitate_updates": 1}
    run = train(Lasts, out, env_args={"length": 8}, **AUTO | clone | end)
    assert evaluations(run) == [0, run.steps]
