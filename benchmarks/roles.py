"""mpe2's games with several roles, from their presets, each seed on one core.

python benchmarks/roles.py tag speaker

Each last checkpoint plays 200 fresh episodes. A return is one agent's.
"""

import argparse
import tempfile
import time
from pathlib import Path

import harness

import hotlap

GAMES = {"tag": "mpe/simple_tag-v4", "speaker": "mpe/simple_speaker_listener"}
FRESH = {"episodes": 200, "seed": 5000}


def report(name, run, role, opponent):
    scores = hotlap.evaluate(
        run, role=role, checkpoint="last", opponent=opponent, baseline="random", **FRESH
    )
    gain = "{:.1f} ({:.1f} to {:.1f})".format(*scores.difference)
    print(f"  {name}: {scores.mean:.1f}; at random {scores.baseline.mean:.1f}; gain {gain}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("games", nargs="+", choices=GAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for game in arguments.games:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                began, out = time.process_time(), Path(folder, "run")
                run = hotlap.train(GAMES[game], seed=seed, threads=1, out=out, quiet=True)
                print(f"{game}, seed {seed}: {time.process_time() - began:.0f} s of one core")
                if game == "tag":
                    report("predators against random prey", run, "adversary", None)
                    predators = hotlap.load(run, "last", role="adversary")
                    report("prey against those predators", run, "agent", predators)
                else:
                    report("listener with the speaker", run, "listener", None)
                    report("listener with a random speaker", run, "listener", "random")


if __name__ == "__main__":
    main()
