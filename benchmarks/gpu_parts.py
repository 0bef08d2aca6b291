"""The parts of gpu.py. Each records a figure as soon as it has it."""

import json
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import compiled
import harness
from workloads import WORKLOADS

_EXTRAS = {"gymnax": "gymnax", "envpool": "envpool", "mujoco_playground": "playground"}
_AS_THE_PEERS = {"eval_episodes": 0, "checkpoint_every": 0}
_ROM = "pip install --no-deps gym-super-mario-bros==7.4.0"


class Bench:
    def __init__(self, part, options):
        self.part, self.options = part, options
        self.device, self.small = options.device, options.small

    def record(self, what, value=None, unit="", status="ok", note=""):
        row = {"part": self.part, "what": what, "value": value, "unit": unit}
        with self.options.out.open("a") as file:
            print(json.dumps(row | {"status": status, "note": note}), file=file)
        figure = "" if value is None else f"{value:,.{2 if abs(value) < 1000 else 0}f} {unit}"
        said = f"{figure.strip()} {status * (status != 'ok')}".strip()
        print(f"  {what:<40} {said}  {note}".rstrip(), flush=True)
        return value

    def judge(self, what, ratio, target):
        status = "ok" if self.small else "met" if ratio >= target else "MISSED"
        self.record(what, ratio, "x", status, f"(target {target}x)")

    def has(self, module):
        if not (found := find_spec(module)):
            how = f'pip install ".[{_EXTRAS[module]}]"' if module in _EXTRAS else _ROM
            self.record(module, status="not run", note=f"Install it with: {how}")
        return bool(found)

    def peer(self, name, modules, folder, requirements):
        """Its interpreter: the one given, that of its own environment, or else this one."""
        own, given = harness.HERE / folder / "bin/python", getattr(self.options, name.lower())
        code = f"import importlib.util as u; exit(not all(map(u.find_spec, {modules!r})))"
        for python in [Path(given).absolute()] if given else [own, sys.executable]:
            if Path(python).exists() and not subprocess.call([python, "-c", code]):
                return python
        how = f"python -m venv {own.parents[1]} && {own} -m pip install -r "
        self.record(
            name, status="not run", note=f"Install it with: {how}{harness.HERE / requirements}"
        )
        return None

    def train(self, env, settings, *flags):
        return harness.train_hotlap(env, settings | {"device": self.device}, *flags)

    def rate(self, env, algo, settings, *flags):
        flags = f"--algo={algo}", "--preset=none", *flags
        with self.train(env, settings | _AS_THE_PEERS, *flags) as result:
            return result


def against_rejax(name, envs, seeds, steps_each, changes, bench):
    if not bench.has("gymnax"):
        return
    workload = compiled.WORKLOADS[name]
    envs, seeds, steps_each = (16, min(seeds, 2), 256) if bench.small else (envs, seeds, steps_each)
    changes = changes | {"hidden": [8]} if bench.small else changes
    job = compiled.job_for(workload._replace(envs=envs, steps_each=steps_each), 0) | changes

    def rate_of(library, result):
        start = result["command_seconds"] - job["steps"] / result["steps_per_second"]
        rate = seeds * result["steps_per_second"]
        return bench.record(library, rate, "steps/s", note=f"(and {start:.0f} s to start)")

    flags = "--set=compiler=xla", *[f"--seeds={seeds}"] * (seeds > 1)
    ours = rate_of("Hotlap", bench.rate(workload.env, workload.algo, job, *flags))
    own = "rejax-gpu" if bench.device == "gpu" else "rejax"
    if python := bench.peer("Rejax", ["rejax"], f".{own}", f"{own}.txt"):
        job |= {"env": workload.env, "algo": workload.algo, "seeds": seeds, "device": bench.device}
        result = harness.last_json([python, harness.HERE / "peer_rejax.py", json.dumps(job)])
        bench.judge("ratio", ours / rate_of("Rejax", result), 1.2)


def time_to(bench, env, settings):
    """From the command to the evaluation that reached `stop_at`, if one did."""
    with bench.train(env, settings) as result:
        metrics = Path(result["out"], "metrics.jsonl")
        rows = [json.loads(line) for line in metrics.read_text().splitlines()]
        seconds = metrics.stat().st_mtime - result["started"]
    score = [None, *(row["eval/return"] for row in rows if "eval/return" in row)][-1]
    note = f"(a return of {score} after {result['steps']:,} steps)"
    reached = score is not None and score >= settings["stop_at"]
    bench.record("Hotlap" if reached else "Hotlap gave up after", seconds, "s", note=note)
    return seconds if reached else None


def cheetah(bench):
    """A physics engine takes minutes to compile on a CPU, so the small size has a stand-in."""
    if bench.small:
        small = {"backend": "jax", "steps": 1024, "eval_episodes": 1, "stop_at": 5}
        time_to(bench, "phys2d/CartPole-v1", small)
        return
    if not bench.has("mujoco_playground"):
        return
    env, patience = "playground/CheetahRun", bench.options.seconds / 3
    goal = {"score": 700, "every": 2_000_000, "episodes": 32}
    settings = {
        "stop_at": goal["score"],
        "eval_every": goal["every"],
        "eval_episodes": goal["episodes"],
    }
    ours = time_to(bench, env, settings | {"steps": 60_000_000, "max_seconds": patience})
    job = {
        "env": env,
        "seed": 0,
        "device": bench.device,
        "goal": goal | {"seconds": 1.3 * patience},
    }
    result = harness.run_brax(job)
    theirs = result.get("reached_at", time.time()) - result["started"]
    name = "Brax" if "reached_at" in result else "Brax gave up after"
    bench.record(
        name,
        theirs,
        "s",
        note=f"(a return of {result['score']:.0f} after {result['steps']:,} steps)",
    )
    bench.judge(
        "ratio" if "reached_at" in result else "ratio, at least", theirs / ours if ours else 0, 1.5
    )


def bare_rate(envs, steps):
    import envpool
    import numpy as np

    pool = envpool.make_gymnasium("Pong-v5", num_envs=envs, repeat_action_probability=0.25)
    pool.reset()
    start = time.perf_counter()
    for actions in np.random.default_rng(0).integers(6, size=(steps, envs)):
        pool.step(actions)
    return steps * envs / (time.perf_counter() - start)


def pong_rate(bench):
    if not bench.has("envpool"):
        return
    workload, envs, rollouts = WORKLOADS["W7"], *((2, 2) if bench.small else (128, 100))
    settings = workload.settings | ({"n_steps": 4, "batch_size": 8} if bench.small else {})
    rollout = envs * settings["n_steps"]
    own = settings | workload.ours | {"envs": envs, "steps": rollouts * rollout, "policy_lag": 1}
    own["max_seconds"] = bench.options.seconds / 5
    ours = bench.record(
        "Hotlap", bench.rate(workload.env, "ppo", own)["steps_per_second"], "steps/s"
    )
    bare = bench.record("envpool alone", bare_rate(envs, 4 * settings["n_steps"]), "steps/s")
    bench.judge("share of envpool's rate", ours / bare, 0.6)
    if python := bench.peer("SB3", ["stable_baselines3", "envpool"], ".peers", "peers.txt"):
        job = harness.PEERS["SB3 on envpool"] | {"class": "PPO", "env": workload.env, "envs": envs}
        job |= {"settings": settings, "seed": 0, "warm_up": rollout, "steps": 3 * rollout}
        job["device"] = "cuda" if bench.device == "gpu" else "cpu"
        result = harness.last_json([python, harness.HERE / "peer.py", json.dumps(job)])
        theirs = bench.record("SB3 on envpool", result["steps_per_second"], "steps/s")
        bench.judge("ratio", ours / theirs, 2)


def pong_score(bench):
    if not bench.has("envpool"):
        return
    settings = {"stop_at": 18, "eval_every": 250_000, "max_seconds": bench.options.seconds * 0.6}
    small = {"steps": 8, "envs": 2, "n_steps": 4, "eval_episodes": 1, "eval_max_steps": 4}
    time_to(bench, "ALE/Pong-v5", settings | (small if bench.small else {}))


def auto(bench):
    """A long command is cut short, so its rate counts. A tenth is allowed for noise.

    It is cut by time: with fewer `steps`, `auto` would always take the CPU.
    """
    commands = [("CartPole-v1", {"steps": 512} if bench.small else {})]
    if not bench.small:
        commands.append(("Pendulum-v1", {"max_seconds": 3, "eval_episodes": 0}))
        if bench.has("gym_super_mario_bros"):
            commands.append(("mario/1-1", {"max_seconds": 6, "eval_episodes": 0}))
    for env, settings in commands:
        speeds, flags = [], ["--imitate=none", *["--algo=sac"] * (env == "Pendulum-v1")]
        for device in "auto", "cpu":
            with harness.train_hotlap(env, settings | {"device": device}, *flags) as result:
                whole = result["steps"] / result["command_seconds"]
                speed = result["steps_per_second"] if "max_seconds" in settings else whole
                took = tomllib.loads(Path(result["out"], "config.toml").read_text())["device"]
            speeds.append(bench.record(f"{env} on {device}", speed, "steps/s", note=f"({took})"))
        bench.judge("ratio", speeds[0] / speeds[1], 0.9)


def probes(bench):
    """Each in the compiled loop, and then one on the host's environments."""
    sys.path.append(str(harness.HERE.parent / "tests"))
    from hotlap import DQN, PPO, PQN, SAC, testing

    from helpers import QUICK
    from jax_envs import in_jax

    hardest = testing.TimeLimit, testing.ActionAndObservationReward
    replay = DQN(target_update_interval=4, **QUICK), SAC(target_entropy=-3, **QUICK)
    cases = [(algo, probe, True) for probe in hardest for algo in (PPO(), PQN(n_steps=8), *replay)]
    cases += [(algo, testing.TimeLimit, False) for algo in (PPO(), replay[0])]
    for algo, probe, is_in_jax in cases[:1] if bench.small else cases:
        name = f"{algo.name} {probe.__name__}{' in JAX' * is_in_jax}"
        options = {"steps": 3000 if algo in replay else 30_000, "continuous": algo.name == "sac"}
        try:
            env = in_jax(probe) if is_in_jax else probe
            testing.check(algo, env, device=bench.device, compiler="xla", **options)
            bench.record(name, status="passed")
        except AssertionError as error:
            bench.record(name, status="failed", note=str(error))


def kill(bench):
    """A CPU has to repeat to the bit. A GPU need not, and has to learn the task all the same."""
    from hotlap.runs.folder import RunFolder

    envs, steps = (8, 2**16) if bench.small else (256, 2**22)
    settings = {"backend": "jax", "compiler": "xla", "device": bench.device, "envs": envs}
    settings |= {"steps": steps, "n_steps": 32, "n_epochs": 4, "batch_size": 8 * envs}
    settings |= {"eval_every": 0, "eval_episodes": 0 if bench.small else 10}
    hotlap = [sys.executable, "-m", "hotlap"]
    train = [
        *hotlap,
        "train",
        "phys2d/CartPole-v1",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    with tempfile.TemporaryDirectory() as folder:
        alone, killed = (RunFolder(Path(folder, name)) for name in ("alone", "killed"))
        cache = str(Path(folder, "cache"))
        first = harness.last_json([*train, "--out", alone.path, "--json"], cache)
        command = [*train, "--out", killed.path, "--quiet"]
        with subprocess.Popen(command, env=harness.variables(cache)) as process:
            while process.poll() is None and not any(killed.checkpoints.steps()):
                time.sleep(0.002)
            process.kill()
        at = max(killed.checkpoints.steps(), default=0)
        assert process.returncode == -signal.SIGKILL, "It ended before it was killed."
        assert 0 < at < steps, f"Its last checkpoint was of step {at}."
        second = harness.last_json([*hotlap, "resume", killed.path, "--json"], cache)
        ours, theirs = (run.checkpoints.open("last").model() for run in (killed, alone))
        gap = max(float(abs(ours[name] - theirs[name]).max()) for name in theirs)
    has_learned = bench.device == "gpu" and (
        bench.small or second["eval_mean"] >= 0.9 * first["eval_mean"]
    )
    status = "passed" if second["steps"] == steps and (not gap or has_learned) else "failed"
    note = (
        f"(from step {at:,}; returns {second['eval_mean']} and, left alone, {first['eval_mean']})"
    )
    bench.record("largest difference of a weight", gap, status=status, note=note)


class Part(NamedTuple):
    about: str
    seconds: float
    """Its share of the time."""
    run: Callable


_WIDE = {"hidden": [256, 256], "batch_size": 256}
PARTS = {
    "G1": Part("W12 with 4,096 envs", 70, partial(against_rejax, "W12", 4096, 1, 400 * 64, {})),
    "G1-seeds": Part(
        "W12 with 1,024 envs x 16 seeds", 80, partial(against_rejax, "W12", 1024, 16, 200 * 64, {})
    ),
    "G2-dqn": Part(
        "W13 with 128 envs, 256x256, batch 256",
        55,
        partial(against_rejax, "W13", 128, 1, 2**14, _WIDE),
    ),
    "G2-sac": Part("W14, likewise", 60, partial(against_rejax, "W14", 128, 1, 2**13, _WIDE)),
    "G3": Part("Playground's CheetahRun to a return of 700, compiling included", 220, cheetah),
    "G4": Part("W7 with 128 envs and policy_lag=1", 70, pong_rate),
    "G4-score": Part("Pong's preset to a return of 18, with sticky actions", 90, pong_score),
    "G5": Part("the README's commands with --device auto, against cpu", 85, auto),
    "probes": Part("the values and actions that the algorithms learn", 95, probes),
    "kill": Part("a run that is killed and resumed, against one left alone", 45, kill),
}
