"""Steps to a score: the preset sample-efficient, and the peers' tuned DQN and SAC.

python benchmarks/steps_to_score.py --picture docs/steps.png

The goals and the recipes are those of time_to_score.py. Nothing is timed.
"""

import argparse
import math

import harness
import picture
from time_to_score import GOALS, SEEDS, hotlap_finish, peer_finish, recipes

PEER = "SBX"
PATIENCE = 3600
"""Seconds. It also keeps these runs, which may share the machine, apart from the timed ones."""


def steps_of(env, goal):
    """For each side, the steps of each seed: infinite if the score was never reached."""
    (recipe,) = (x for x in recipes(env) if x["class"] in ("DQN", "SAC"))
    goal, flags = goal._replace(algo=recipe["class"].lower()), ["--preset=sample-efficient"]
    sides = {
        "Hotlap": [hotlap_finish(env, goal, seed, flags) for seed in range(SEEDS)],
        PEER: [peer_finish(env, goal, PEER, recipe, seed, PATIENCE) for seed in range(SEEDS)],
    }
    return {name: [x.steps or math.inf for x in finishes] for name, finishes in sides.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", metavar="FILE")
    arguments, tasks = parser.parse_args(), {}
    print(harness.describe_machine())
    for env, goal in GOALS.items():
        tasks[title := f"{env.partition('-')[0]} to {goal.score:,}"] = steps_of(env, goal)
        for side, steps in tasks[title].items():
            print(f"{title:<24}{side:<8}{'; '.join(f'{x:,}' for x in steps)}", flush=True)
    if arguments.picture:
        picture.draw_steps(tasks, arguments.picture)


if __name__ == "__main__":
    main()
