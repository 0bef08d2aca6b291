"""What stands between Mario's preset and all 32 stages, found by search and not by learning.

Random actions are tried from saved states near the furthest point so far. That shows whether the
preset's moves can clear a stage, where chance rarely gets on, and where reward leads nowhere.

python benchmarks/stages.py [STAGE ...]
"""

import argparse
import collections

import gymnasium as gym
import numpy as np

from hotlap import presets
from hotlap.games import MARIO_STAGES

STEPS, STEPS_BEYOND = 4000, 10
LONGER_THAN_ANY_STAGE, PLACE = 6500, 128


def search(env, rng):
    """The last info, and for each place, the tries that began while it was the furthest."""
    info = env.reset(seed=0)[1]
    path, tries, steps = [(dict(vars(env)), env.console._state)], collections.Counter(), 0
    while steps < STEPS and not info["flag"] and info["distance"] < LONGER_THAN_ANY_STAGE:
        tries[place := info["distance"] // PLACE * PLACE] += 1
        # The longer it has been stuck, the further back the cause may be.
        trial = path[: max(len(path) - rng.integers(2 + min(tries[place], 40)), 1)]
        vars(env).update(trial[-1][0])
        env.console._state = trial[-1][1]
        for action in rng.integers(env.action_space.n, size=len(path) - len(trial) + STEPS_BEYOND):
            _, _, ended, _, now = env.step(action)
            steps += 1
            if ended and not now["flag"]:
                break
            trial.append((dict(vars(env)), env.console._state))
            if now["distance"] > info["distance"] or ended:
                path, info = list(trial), now
            if ended:
                break
    return info, tries, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", default=MARIO_STAGES, metavar="STAGE")
    for stage in parser.parse_args().stages:
        with gym.make(f"mario/{stage}", **presets.named("mario").env_args("ppo")) as env:
            info, tries, steps = search(env.unwrapped, np.random.default_rng(0))
        ((place, most),) = tries.most_common(1)
        print(
            f"{stage}: {'flag' if info['flag'] else 'no flag'} after {steps} steps; travelled "
            f"{info['distance']}, to x={info['x']}; {most} tries at {place}",
            flush=True,
        )


if __name__ == "__main__":
    main()
