"""What the games' presets learn: the last checkpoint on fresh episodes, beside baselines.

python benchmarks/games.py                      # all: about five hours
python benchmarks/games.py pong --run runs/p    # score a run of that preset, and train nothing
"""

import argparse
import contextlib
import json
import tomllib
from pathlib import Path
from typing import NamedTuple

import harness

import hotlap
from hotlap.core.terminal import numbers


class Case(NamedTuple):
    """`held` are baselines that always take one action: each is that, and the game's arguments."""

    env: str
    algo: str
    held: tuple[tuple[int, dict], ...] = ()
    flags: tuple[str, ...] = ()
    episodes: int = 20


def fighting_recipe(*flags):
    """The algorithm of the fighting games' presets as it is, for another game."""
    own = hotlap.PPO.from_preset("street-fighter-2")
    settings = (f"--set={name}={getattr(own, name)}" for name in sorted(own.changed()))
    return "--preset=none", "--envs=16", "--set=eval_every=0", *settings, *flags


_RIGHT = ((0, {"actions": "RIGHT,NOOP", "macros": None}),)
_FIRE = tuple((0, {"actions": [move, "NOOP"], "macros": None}) for move in ("B", "B:2 NOOP:2"))
_RUN_OR_SHOOT = (5, {}), (12, {})
_HALF_AN_HOUR_ON_A_CORE = ("--steps=1M",)
_MARIO_WITH_MACROS = (
    *("--steps=80k", "--env-arg=actions=right", "--env-arg=repeat=8", "--env-arg=stuck_after=50"),
    *("--env-arg=sticky_actions=0.25", "--env-arg=macros.leap=RIGHT+B:2 RIGHT+A+B:22"),
)
_THREE_AGAINST_ONE = (
    *("--env-arg=actions=right,top_right,bottom_right,short_pass,shot", "--env-arg=repeat=4"),
    *("--steps=140k", "--set=n_steps=32", "--set=batch_size=64", "--set=eval_every=0"),
    *("--set=subtract_background=true", "--set=previous_action=true", "--set=hidden=64"),
    "--set=exploration_bonus=linear(0.1,0)",
)
_EACH_OF_FIVE = tuple((action, {}) for action in range(5))

CASES = {
    "pong": Case("ALE/Pong-v5", "ppo"),
    "breakout": Case("ALE/Breakout-v5", "ppo", flags=_HALF_AN_HOUR_ON_A_CORE),
    "boxing": Case("ALE/Boxing-v5", "ppo", flags=_HALF_AN_HOUR_ON_A_CORE),
    "pong-dqn": Case("ALE/Pong-v5", "dqn"),
    "mario-a3c": Case("mario/1-1", "a3c", _RIGHT, episodes=30),
    "fighting-recipe": Case("mario/1-1", "ppo", _RIGHT, fighting_recipe(*_MARIO_WITH_MACROS)),
    "airstriker": Case("retro/Airstriker-Genesis-v0", "ppo", _FIRE),
    "football": Case("football/academy_empty_goal_close", "ppo", _RUN_OR_SHOOT),
    "football-3-vs-1": Case(
        "football/academy_3_vs_1_with_keeper", "ppo", _EACH_OF_FIVE, _THREE_AGAINST_ONE, 30
    ),
    "football-a3c": Case("football/academy_empty_goal_close", "a3c", _RUN_OR_SHOOT),
}


def report(case, run):
    last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
    print(f"  {last['step']:,} steps in {last['seconds'] / 60:.0f} minutes")
    config = tomllib.loads(Path(run, "config.toml").read_text())
    ours = hotlap.evaluate(run, episodes=case.episodes, checkpoint="last", baseline="random")
    players = {"sampled" if config["eval_sample"] else "greedy": ours, "random": ours.baseline}
    tuned = hotlap.load(run).env_args
    for action, changes in case.held:
        players[f"holding action {action}, with {changes}"] = hotlap.evaluate(
            lambda _, action=action: action,
            case.env,
            episodes=case.episodes,
            env_args={**tuned, **changes},
        )
    for name, scores in players.items():
        print(f"  {name}: {numbers(scores.means())}; sd of the return {scores.std:.3g}", flush=True)
    if "distance" in ours.metrics:
        print(f"  distances: {sorted(map(int, ours.metrics['distance']))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    arguments = harness.cases_or_a_run(parser, CASES)
    for name in arguments.cases or CASES:
        case = CASES[name]
        print(name)
        flags = f"--algo={case.algo}", *case.flags
        training = harness.train_hotlap(case.env, {"seed": arguments.seed}, *flags)
        with contextlib.nullcontext({"out": arguments.run}) if arguments.run else training as run:
            report(case, run["out"])


if __name__ == "__main__":
    main()
