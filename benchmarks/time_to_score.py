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
    patience: float = math.inf
    """The seconds after which a peer is given up, even if none has reached the score."""


class Finish(NamedTuple):
    seconds: float = math.inf
    steps: int = 0

    def __str__(self):
        return f"{self.seconds:.1f} s at {self.steps:,}" if self.steps else "not reached"


GOALS = {
    "CartPole-v1": Goal(475, 5000, "dqn"),
    "Acrobot-v1": Goal(-100, 5000, "dqn"),
    "LunarLander-v3": Goal(200, 10_000, "ppo", patience=150),
    "Pendulum-v1": Goal(-200, 1000, "td3"),
    "HalfCheetah-v5": Goal(3000, 10_000, "ppo", patience=150),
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


def peer_finishes(env, goal, peer, recipe, seconds):
    """Each run is given up after `seconds`, and the recipe once most of its runs have been."""
    finishes = []
    terms = {"score": goal.score, "every": goal.every, "episodes": EPISODES, "seconds": seconds}
    while len(finishes) < SEEDS and finishes.count(Finish()) <= SEEDS // 2:
        job = {"env": env, "envs": 1, "settings": {}, "seed": len(finishes), "goal": terms}
        result = harness.run_peer_once(peer, job | recipe)
        reached = "reached_at" in result
        finishes.append(
            Finish(result["reached_at"] - result["started"], result["steps"])
            if reached
            else Finish()
        )
    return finishes


def show(name, finishes):
    print(f"  {name:<24}{'; '.join(map(str, finishes))}", flush=True)
    return statistics.median(finish.seconds for finish in finishes)


def fastest_peer(env, goal):
    """The least median of any recipe on any peer, or else the patience."""
    best = goal.patience
    for recipe in tomllib.loads((harness.HERE / "recipes.toml").read_text())[env]:
        for peer in recipe.pop("peers"):
            finishes = peer_finishes(env, goal, peer, recipe, best)
            best = min(best, show(f"{recipe['class']}, {peer}", finishes))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("envs", nargs="*", metavar="ENV", help=" ".join(GOALS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 10 and up")
    arguments, flags = parser.parse_known_args()
    if unknown := set(arguments.envs) - set(GOALS):
        parser.error(f"there is no {min(unknown)}: choose from {', '.join(GOALS)}")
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
            theirs = fastest_peer(env, goal)
            ratio, bound = theirs / ours, "over " * (theirs == goal.patience)
            verdict = "met" if ratio >= TARGET else "MISSED"
            print(f"  {'ratio of medians':<24}{bound}{ratio:.2f}; target {TARGET}x {verdict}")


if __name__ == "__main__":
    main()
