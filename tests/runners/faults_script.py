"""One run that meets every fault in turn. It has no main guard, and registers its own id.

python faults_script.py RUNNER ALGO
"""

import contextlib
import json
import resource
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import hotlap
from hotlap import RunError, UsageError
from hotlap.runs.folder import RunFolder

RUNNER, ALGO = sys.argv[1:]
OUT, CENTRE = Path("rün 1"), 1000 * (ALGO != "dqn")


class Awkward(gym.Env):
    """Negative rewards, a mask, a time limit, one array for every observation, one instance."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, fault=None, lonely=False):
        if lonely and vars(sys).setdefault("only_instance", self) is not self:
            raise RuntimeError("one instance in a process")
        self.fault, self.seen = fault, np.zeros(1)

    def look(self):
        self.side = self.np_random.choice([-1, 1])
        self.seen[0] = CENTRE + self.side
        return self.seen, {"action_mask": [1.0, 0.0, 1.0]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        assert action in (-1, 1), "an illegal action"
        assert self.steps < 5, "a step after the end"
        self.steps += 1
        reward = -1.0 - (action != self.side)
        if self.steps == 3 and self.fault == "nan":
            reward = np.nan
        seen, info = self.look()
        return seen, reward, False, self.steps == 5, info

    def close(self):
        if vars(sys).get("only_instance") is self:
            del sys.only_instance


def rows():
    return [json.loads(line) for line in (OUT / "metrics.jsonl").read_text().splitlines()]


def resume(**changes):
    changes = {"env_args": {"fault": None, "lonely": False}} | changes
    return hotlap.resume(OUT, env="Awkward-v0", steps=20_000, quiet=True, **changes)


@contextlib.contextmanager
def fails_and_keeps_the_checkpoint(says):
    before = RunFolder(OUT).checkpoints.to_resume().step
    with pytest.raises(RunError, match=says):
        yield
    assert RunFolder(OUT).checkpoints.to_resume().step == before


@contextlib.contextmanager
def full_disk():
    """The logs and the config still fit, and a checkpoint does not."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def require_nothing_began_anew(checkpoint):
    state = checkpoint.state()
    trainer = state["trainer"].get("core", state["trainer"])
    counts = {int(n) for name, n in trainer["learner"].items() if name.endswith("count")}
    assert counts == {state["history"]["updates"]}
    if ALGO == "dqn":
        assert len(trainer["replay"]["priorities"]) >= checkpoint.step
        assert trainer["replay"]["priorities"][:1600].all()
    else:
        assert checkpoint.model()["normaliser.moments.0.samples"] == checkpoint.step


def main():
    gym.register("Awkward-v0", Awkward)
    own = {"learning_starts": 64, "replay": "per"} if ALGO == "dqn" else {"n_steps": 8}
    own |= {"n_epochs": 1} if ALGO == "ppo" else {}
    own |= {"workers": 1} if RUNNER in ("hogwild", "ray") else {}
    own |= {"learning_rate": "linear(5e-3, 1e-3, steps=2400)", "gamma": 0.5, "log_every": 200}
    options = {"envs": 2, "steps": 1600, "eval_every": 800, "env_args": {"lonely": True}}
    first = hotlap.train("Awkward-v0", ALGO, runner=RUNNER, out=OUT, quiet=True, **options, **own)

    best, policy = RunFolder(OUT).checkpoints.open().best, hotlap.load(OUT, "best")
    assert best["score"] == first.eval_mean == hotlap.evaluate(policy, Awkward).mean == -5
    assert {row.get("episode/length", 5) for row in rows()} == {5}
    with pytest.raises(UsageError, match="already holds a run"):
        hotlap.train("Awkward-v0", ALGO, runner=RUNNER, out=OUT)

    nan = "environment . of Awkward-v0, at step 3 of its episode, the reward is nan"
    with fails_and_keeps_the_checkpoint(nan):
        resume(env_args={"fault": "nan", "lonely": False})
    with fails_and_keeps_the_checkpoint("Cannot write.*make room"), contextlib.ExitStack() as stack:
        # Only once the workers have started, or they would inherit the limit.
        write = hotlap.runs.config.write_run
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(
            "hotlap.runs.config.write_run", lambda *a: (write(*a), stack.enter_context(full_disk()))
        )
        resume()

    for number in (signal.SIGINT, signal.SIGTERM):
        before = RunFolder(OUT).checkpoints.steps()[-1]
        with pytest.raises(hotlap.Interrupted):
            resume(callback=lambda e, n=number: e.kind == "log" and signal.raise_signal(n))
        assert RunFolder(OUT).checkpoints.steps()[-1] > before
    steps = [row["step"] for row in rows()]
    rates = [row["train/learning_rate"] for row in rows()]
    assert steps == sorted(set(steps))
    assert rates == sorted(rates, reverse=True)
    require_nothing_began_anew(RunFolder(OUT).checkpoints.to_resume())

    with fails_and_keeps_the_checkpoint("diverged at step"):
        hotlap.resume(OUT, env="Awkward-v0", steps=30_000, learning_rate=1e38, quiet=True)


if RUNNER == "ray":
    from hotlap.runners.cluster import connection

    with connection.connected(None, 1):
        main()
else:
    main()
