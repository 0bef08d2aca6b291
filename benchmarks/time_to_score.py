"""Seconds from the command to a score: Hotlap's presets, and the peers' own tuned recipes.

python benchmarks/time_to_score.py
python benchmarks/time_to_score.py CartPole-v1 --no-peers --first-seed 10 --set gamma=0.98
"""

import argparse
import json
import math
import statistics
import tomllib
from pathlib import Path
from typing import NamedTuple

import harness

SEEDS = 3
EPISODES = 10
TARGET = 4


class Goal(NamedTuple):
    """Everyone is evaluated on the same number of episodes, `every` so many steps."""

    score: float
    every: int
    algo: str


class Finish(NamedTuple):
    seconds: float = math.inf
    steps: int = 0

    def __str__(self):
        return f"{self.seconds:.1f} s at {self.steps:,}" if self.steps else "not reached"


GOALS = {
    "CartPole-v1": Goal(475, 5000, "dqn"),
    "Acrobot-v1": Goal(-100, 5000, "dqn"),
    "LunarLander-v3": Goal(200, 10_000, "ppo"),
    "Pendulum-v1": Goal(-200, 1000, "td3"),
    "HalfCheetah-v5": Goal(3000, 10_000, "ppo"),
}


def hotlap_finish(env, goal, seed, flags):
    settings = {"seed": seed, "stop_at": goal.score, "eval_every": goal.every}
    settings["eval_episodes"] = EPISODES
    with harness.train_hotlap(env, settings, "--algo", goal.algo, *flags) as result:
        metrics = Path(result["out"], "metrics.jsonl")
        last = json.loads(metrics.read_text().splitlines()[-1])
        if last["eval/return"] < goal.score:
            return Finish()
        return Finish(metrics.stat().st_mtime - result["started"], last["step"])


def recipes(env):
    return tomllib.loads((harness.HERE / "recipes.toml").read_text())[env]


def peer_finish(env, goal, peer, recipe, seed, seconds=math.inf):
    """The run is given up after `seconds`, or at the end of the recipe's steps."""
    terms = {"score": goal.score, "every": goal.every, "episodes": EPISODES, "seconds": seconds}
    job = {"env": env, "envs": 1, "settings": {}, "seed": seed, "goal": terms}
    result = harness.run_peer_once(peer, job | recipe)
    if "reached_at" not in result:
        return Finish()
    return Finish(result["reached_at"] - result["started"], result["steps"])


def show(name, finishes):
    print(f"  {name:<24}{'; '.join(map(str, finishes))}", flush=True)
    return statistics.median(finish.seconds for finish in finishes)


def fastest_peer(env, goal):
    """The least median of any recipe on any peer. A recipe is dropped once most runs are slower."""
    best = math.inf
    for recipe in recipes(env):
        for peer in recipe["peers"]:
            finishes = []
            while len(finishes) < SEEDS and finishes.count(Finish()) <= SEEDS // 2:
                finishes.append(peer_finish(env, goal, peer, recipe, len(finishes), best))
            best = min(best, show(f"{recipe['class']}, {peer}", finishes))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    harness.add_choices(parser, "envs", GOALS)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 10 and up")
    arguments, flags = parser.parse_known_args()
    print(harness.describe_machine())
    seeds = range(arguments.first_seed, arguments.first_seed + SEEDS)
    for env in arguments.envs or GOALS:
        goal = GOALS[env]
        print(f"{env} to {goal.score:,}")
        ours = show(
            f"{goal.algo.upper()}, Hotlap",
            [hotlap_finish(env, goal, seed, flags) for seed in seeds],
        )
        if not arguments.no_peers:
            ratio = fastest_peer(env, goal) / ours
            verdict = "met" if ratio >= TARGET else "MISSED"
            print(f"  {'ratio of medians':<24}{ratio:.2f}; target {TARGET}x {verdict}")


if __name__ == "__main__":
    main()
