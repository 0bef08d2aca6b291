"""One run that meets every fault in turn, the last of which kills it.

It has no main guard, and registers its own id.

python faults_script.py RUNNER ALGO
"""

import contextlib
import functools
import json
import operator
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

from toy_envs import AnySpaces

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
        seen, info = self.look()
        match self.steps == 3 and self.fault:
            case "nan":
                reward = np.nan
            case "stuck":
                info["action_mask"] = [0.0] * 3
            case "old":
                return seen, reward, False, info
        return seen, reward, False, self.steps == 5, info

    def close(self):
        if vars(sys).get("only_instance") is self:
            del sys.only_instance


def rows(out=OUT):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def resume(**changes):
    changes = {"env_args": {"fault": None, "lonely": False}} | changes
    return hotlap.resume(OUT, env="Awkward-v0", steps=20_000, quiet=True, **changes)


@contextlib.contextmanager
def fails_and_keeps_the_checkpoint(says):
    before = RunFolder(OUT).checkpoints.to_resume().step
    with pytest.raises((RunError, UsageError), match=says):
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
    runner = state["runner"]
    (count,) = {int(n) for name, n in runner["learner"]["arrays"].items() if name.endswith("count")}
    # Workers on hogwild go on while the parent looks, so the weights may be ahead of their reports.
    fits = operator.ge if RUNNER == "hogwild" else operator.eq
    assert fits(count, state["history"]["updates"])
    if ALGO == "dqn":
        assert len(runner["buffer"]["replay"]["priorities"]) >= checkpoint.step
        assert runner["buffer"]["replay"]["priorities"][:1600].all()
    else:
        assert fits(checkpoint.model()["normaliser.moments.0.samples"], checkpoint.step)


def die_while_saving(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".partial/state.json"):
        signal.raise_signal(signal.SIGKILL)


def other_runs(**options):
    """What needs another environment, or other settings."""
    options |= {"algo": ALGO, "runner": RUNNER, "envs": 1, "preset": "none", "quiet": True}
    options |= {"eval_episodes": 0, "hidden": [8]}
    if ALGO == "dqn":
        with pytest.raises(UsageError, match=r"Use --set buffer_size=\d+ or less"):
            hotlap.train(Awkward, buffer_size=10**12, **options)
        options |= {"learning_starts": 16, "train_freq": 16, "batch_size": 4, "buffer_size": 100}
    else:
        options |= {"n_steps": 16}

    options["steps"] = 32
    parts = spaces.Tuple([spaces.MultiBinary((2, 2)), spaces.Discrete(3, start=5)])
    seen = spaces.Dict(picture=spaces.Box(0, 255, (7, 7, 3), np.uint8), parts=parts)
    chosen = spaces.Box(np.float32([0, -0.1]), np.float32([5, 0.1]))
    any_spaces = functools.partial(AnySpaces, seen, None if ALGO == "dqn" else chosen)
    assert hotlap.train(any_spaces, **options).updates > 0

    # Random play loses its three lives in some 500 steps, and each hit is worth 5 or more.
    options |= {"steps": 1280, "env_args": {"size": 36}, "cnn": "small", "log_every": 16}
    run = hotlap.train("ALE/SpaceInvaders-v5", **options)
    first_game = next(row for row in rows(run.out) if "episode/return" in row)
    assert first_game["episode/length"] > 270
    assert first_game["episode/return"] >= 30


def faults_of_the_environment():
    where = "environment . of Awkward-v0, at step 3 of its episode"
    for fault, says in {
        "nan": f"{where}, the reward is nan",
        "stuck": f"{where}, the action mask allows no action",
        "old": "returned 4 values, not five",
    }.items():
        with fails_and_keeps_the_checkpoint(says):
            resume(env_args={"fault": fault, "lonely": False})


def main():
    gym.register("Awkward-v0", Awkward)
    own = {"learning_starts": 64, "replay": "per"} if ALGO == "dqn" else {"n_steps": 8}
    own |= {"n_epochs": 1} if ALGO == "ppo" else {}
    workers = {"workers": 1} if RUNNER in ("hogwild", "ray") else {}
    # Other tests have these on sync, and Ray's two algorithms step their environments alike.
    if RUNNER != "sync" and ALGO != "ppo":
        other_runs(**workers)
    own |= workers
    own |= {"learning_rate": "linear(5e-3, 1e-3, steps=2400)", "gamma": 0.5, "log_every": 200}
    options = {"envs": 2, "steps": 1600, "eval_every": 800, "env_args": {"lonely": True}}
    first = hotlap.train("Awkward-v0", ALGO, runner=RUNNER, out=OUT, quiet=True, **options, **own)

    best, policy = RunFolder(OUT).checkpoints.open().best, hotlap.load(OUT, "best")
    assert best["score"] == first.eval_mean == hotlap.evaluate(policy, Awkward).mean == -5
    assert {row.get("episode/length", 5) for row in rows()} == {5}
    if ALGO == "ppo":
        # With one batch in each update, no step comes before the ratio is taken.
        assert max(row["train/approx_kl"] for row in rows()) < 1e-9
    with pytest.raises(UsageError, match="already holds a run"):
        hotlap.train("Awkward-v0", ALGO, runner=RUNNER, out=OUT)

    if ALGO != "ppo":
        faults_of_the_environment()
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

    print(RunFolder(OUT).checkpoints.to_resume().step, flush=True)
    sys.addaudithook(die_while_saving)
    resume(learning_rate=1e-3, checkpoint_every=200)


if RUNNER == "ray":
    from hotlap.runners.ray import connection

    with connection.connected(None, 1):
        main()
else:
    main()
