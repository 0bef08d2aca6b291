import time

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import hotlap
from hotlap import RunError, UsageError
from hotlap.runs.folder import RunFolder

from helpers import config_of, rows, wait_until, weights
from toy_envs import Counter, Doors, Faulty


def train(env, out, **options):
    options = {"envs": 2, "workers": 2, "steps": 4000, "eval_episodes": 2} | options
    return hotlap.train(env, "a3c", out=out, quiet=True, **options)


def adams_count(run):
    state = RunFolder(run).checkpoints.open("last").state()
    return state["runner"]["learner"]["arrays"]["optimiser.actor.count"]


def test_workers_share_the_weights_and_adams_state_and_each_is_logged(out):
    options = {"recurrent": "gru", "recurrent_size": 16, "hidden": [16], "learning_rate": 5e-3}
    run = train(Doors, out, envs=9, steps=40_000, eval_episodes=50, **options)
    last = rows(out)[-1]
    assert (config_of(out)["runner"], run.eval_mean) == ("hogwild", 1)
    assert last["worker/0/steps"] + last["worker/1/steps"] == run.steps < 40_000 + 9 * 16
    assert last["worker/0/steps"] // (4 * 16) + last["worker/1/steps"] // (5 * 16) == run.updates
    assert min(last["worker/0/steps"], last["worker/1/steps"]) > 0
    assert max(row["train/staleness"] for row in rows(out)) > 0
    both = next(
        row for row in rows(out) if {"worker/0/value_loss", "worker/1/value_loss"} <= {*row}
    )
    low, high = sorted(both[f"worker/{index}/value_loss"] for index in range(2))
    assert low < both["train/value_loss"] < high
    # A count is lost only when two workers write at the same moment.
    assert 0.7 * run.updates < adams_count(run) <= run.updates + 2

    resumed = hotlap.resume(out, steps=run.steps + 1, learning_rate=1e-9, envs=4, quiet=True)
    assert adams_count(resumed) > 0.7 * run.updates
    assert resumed.eval_mean == 1


def test_no_worker_waits_for_another_or_for_evaluation(out, tmp_path):
    class Uneven(Counter):
        """One worker is slow. Evaluation stands still until the other has gone far ahead."""

        def __init__(self, evaluating=False):
            super().__init__()
            self.evaluating, self.total = evaluating, 0

        def reset(self, *, seed=None, options=None):
            self.slow = self.slow if seed is None else seed == 0
            return super().reset(seed=seed)

        def step(self, action):
            self.total += 1
            if self.evaluating:
                (tmp_path / "evaluating").touch()
                wait_until((tmp_path / "far ahead").exists, seconds=60)
            elif self.slow:
                time.sleep(0.02)
            elif not (tmp_path / "evaluating").exists():
                time.sleep(0.002)
            elif self.total > 6000:
                (tmp_path / "far ahead").touch()
            return super().step(action)

    train(Uneven, out, steps=8000, eval_every=16, eval_env_args={"evaluating": True})
    last = rows(out)[-1]
    assert last["worker/1/steps"] > 6000 > 3 * last["worker/0/steps"] > 0


def test_one_worker_alone_takes_the_steps_that_sync_would(tmp_path):
    options = {"steps": 320, "eval_episodes": 0, "ent_coef": 0.1, "tau": 0.5}
    shared = weights(train("toy_envs:Forced", tmp_path / "a", workers=1, **options))
    alone = weights(train("toy_envs:Forced", tmp_path / "b", runner="sync", workers=0, **options))
    for name, array in alone.items():
        np.testing.assert_allclose(shared[name], array, atol=1e-5, err_msg=name)
    assert rows(tmp_path / "a")[-1]["train/staleness"] == 0


@pytest.mark.parametrize(
    ("fault", "says"),
    [("raise", r"(?s)toy_envs.py.*ZeroDivisionError: the user's own bug"), ("exit", "status 7")],
)
def test_a_failure_in_a_worker_stops_the_run_and_every_process(fault, says, out):
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match=says):
        train(Faulty, out, env_args={"fault": fault, "at": 40}, eval_episodes=0)
    assert set(psutil.Process().children()) == before
    assert np.isfinite(hotlap.load(out).value([1]))


def test_a_vector_environment_is_refused(out):
    with pytest.raises(UsageError, match="Use --runner sync"):
        train(SyncVectorEnv([Counter] * 2), out)
