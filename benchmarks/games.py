"""What the games' presets learn: the last checkpoint on 20 fresh episodes, beside baselines.

python benchmarks/games.py                      # all: about three hours
python benchmarks/games.py mario --run runs/m   # score a run of that preset, and train nothing
"""

import argparse
import contextlib
import json
import tomllib
from pathlib import Path
from typing import NamedTuple

import harness

import hotlap
from hotlap import presets
from hotlap.core.terminal import numbers


class Case(NamedTuple):
    """`held` are baselines that always take one action, in a game with these arguments."""

    env: str
    algo: str
    held: tuple[dict, ...] = ()
    action: int = 0
    steps: int | None = None


_HOLD_RIGHT = ({"actions": "RIGHT,NOOP"},)
_HOLD_FIRE = tuple({"actions": [move, "NOOP"], "macros": None} for move in ("B", "B:2 NOOP:2"))
_FOOTBALL, _SHOOT = "football/academy_empty_goal_close", 12
_HALF_AN_HOUR_ON_A_CORE = 1_000_000

CASES = {
    "pong": Case("ALE/Pong-v5", "ppo"),
    "breakout": Case("ALE/Breakout-v5", "ppo", steps=_HALF_AN_HOUR_ON_A_CORE),
    "boxing": Case("ALE/Boxing-v5", "ppo", steps=_HALF_AN_HOUR_ON_A_CORE),
    "pong-dqn": Case("ALE/Pong-v5", "dqn"),
    "mario": Case("mario/1-1", "ppo", _HOLD_RIGHT),
    "mario-a3c": Case("mario/1-1", "a3c", _HOLD_RIGHT),
    "airstriker": Case("retro/Airstriker-Genesis-v0", "ppo", _HOLD_FIRE),
    "football": Case(_FOOTBALL, "ppo", ({},), _SHOOT),
    "football-a3c": Case(_FOOTBALL, "a3c", ({},), _SHOOT),
}


def report(case, run):
    last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
    print(f"  {last['step']:,} steps in {last['seconds'] / 60:.0f} minutes")
    sample = tomllib.loads(Path(run, "config.toml").read_text())["eval_sample"]
    ours = hotlap.evaluate(run, episodes=20, checkpoint="last", sample=sample, baseline="random")
    players = {"sampled" if sample else "greedy": ours, "random": ours.baseline}
    tuned = presets.for_env(case.env, case.algo).env_args(case.algo)
    for changes in case.held:
        players[f"holding action {case.action}, with {changes}"] = hotlap.evaluate(
            lambda _: case.action, case.env, episodes=20, env_args=tuned | changes
        )
    for name, scores in players.items():
        print(f"  {name}: {numbers(scores.means())}; sd of the return {scores.std:.3g}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--run", help="the folder of a run that is already trained")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no {min(unknown)}: choose from {', '.join(CASES)}")
    if arguments.run and len(arguments.cases) != 1:
        parser.error("--run goes with one case")
    print(harness.describe_machine())
    for name in arguments.cases or CASES:
        case = CASES[name]
        print(name)
        settings = {"seed": arguments.seed} | ({"steps": case.steps} if case.steps else {})
        training = harness.train_hotlap(case.env, settings, "--algo", case.algo)
        with contextlib.nullcontext({"out": arguments.run}) if arguments.run else training as run:
            report(case, run["out"])


if __name__ == "__main__":
    main()
