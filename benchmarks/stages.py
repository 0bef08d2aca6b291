"""Mario's stages, each by `hotlap train mario/W-S` on one core, and scored on fresh episodes.

python benchmarks/stages.py                         # all 32: about half an hour
python benchmarks/stages.py 1-3 2-2 4-4 --sticky    # with sticky actions, 45 minutes at most each
python benchmarks/stages.py all                     # one policy for all 32
"""

import argparse
import tempfile
import time
from pathlib import Path

import hotlap
from hotlap.games import MARIO_ALL, MARIO_STAGES

ONE_CORE = {"workers": 0, "threads": 1}
STICKY = {"env_args": {"sticky_actions": 0.25}, "steps": 600_000}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", default=MARIO_STAGES, metavar="STAGE")
    parser.add_argument("--sticky", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="keep the runs in this folder")
    arguments = parser.parse_args()
    for stage in arguments.stages:
        # Without sticky actions, every episode of a stage is the same.
        episodes = 30 if arguments.sticky else len(MARIO_STAGES) if stage == MARIO_ALL else 1
        with tempfile.TemporaryDirectory() as scratch:
            out, began = Path(arguments.out or scratch, stage), time.process_time()
            settings = ONE_CORE | (STICKY if arguments.sticky else {})
            run = hotlap.train(f"mario/{stage}", out=out, seed=arguments.seed, **settings)
            minutes = (time.process_time() - began) / 60
            scores = hotlap.evaluate(run, episodes=episodes, checkpoint="last")
        print(
            f"{stage}: {sum(scores.metrics['flag']):.0f} of {episodes} flags, after {minutes:.1f} "
            f"minutes of a core, and {run.steps:,} steps of PPO",
            flush=True,
        )


if __name__ == "__main__":
    main()
