"""Games with several players: the presets' last checkpoints, against fixed opponents.

python benchmarks/multiplayer.py    # all: about half an hour
python benchmarks/multiplayer.py    tictactoe --run runs/t    # score a run, and train nothing
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
from pathlib import Path

import harness
import numpy as np

import hotlap

_rng = np.random.default_rng(0)


@functools.cache
def _lines(rows, columns, length):
    """Each as the bits of its cells."""
    lines = []
    directions = (0, 1), (1, 0), (1, 1), (1, -1)
    for row, column, (down, right) in itertools.product(range(rows), range(columns), directions):
        cells = [(row + i * down, column + i * right) for i in range(length)]
        if all(0 <= r < rows and 0 <= c < columns for r, c in cells):
            lines.append(sum(1 << r * columns + c for r, c in cells))
    return lines


def _cells(taken):
    return {cell: 1 << cell for cell in range(9) if not taken >> cell & 1}


def _columns(taken):
    free = ([1 << c for c in range(column, 42, 7) if not taken >> c & 1] for column in range(7))
    return {column: cells[-1] for column, cells in enumerate(free) if cells}


def searching(moves_of, shape, depth):
    """A player that looks so many moves ahead, and chooses among the best at random."""

    @functools.lru_cache(2**16)
    def worth(mine, theirs, depth):
        """For the player who has just moved."""
        if any(mine & line == line for line in _lines(*shape)):
            return 1
        replies = moves_of(mine | theirs).values() if depth > 1 else ()
        return -max((worth(theirs | cell, mine, depth - 1) for cell in replies), default=0)

    def play(seen):
        planes = (seen["observation"] if isinstance(seen, dict) else seen).reshape(-1, 2).T
        mine, theirs = (sum(1 << int(cell) for cell in np.flatnonzero(plane)) for plane in planes)
        moves = {
            m: worth(mine | cell, theirs, depth) for m, cell in moves_of(mine | theirs).items()
        }
        return _rng.choice([move for move in moves if moves[move] == max(moves.values())])

    return play


_THREE = {"random play": "random", "a perfect player": searching(_cells, (3, 3, 3), 9)}
_FOUR = {"random play": "random", "a search two moves deep": searching(_columns, (6, 7, 4), 2)}

CASES = {
    "tictactoe": ("pettingzoo.classic.tictactoe_v3:env", _THREE, range(3)),
    "pgx-tictactoe": ("pgx/tic_tac_toe", _THREE, range(3)),
    "connect-four": ("pettingzoo.classic.connect_four_v3:env", _FOUR, range(1)),
    "pgx-connect-four": ("pgx/connect_four", _FOUR, range(3)),
    "simple-spread": ("mpe2.simple_spread_v4:parallel_env", {}, range(3)),
}


def report(run, opponents):
    last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
    print(f"  {last['step']:,} steps in {last['seconds']:.0f} s")
    for name, opponent in opponents.items():
        shares = hotlap.evaluate(run, episodes=1000, checkpoint="last", opponent=opponent).shares()
        told = (f"{k} {x.mean:.1%} ({x.low:.1%} to {x.high:.1%})" for k, x in shares.items())
        print(f"    against {name}: {', '.join(told)}", flush=True)
    if not opponents:
        scores = hotlap.evaluate(run, episodes=200, checkpoint="last", baseline="random")
        print(f"    {scores.mean:.1f}; random play {scores.baseline.mean:.1f}; {scores.difference}")


def _seconds_of_commands():
    """Of the processor, with their start, compiling and evaluations."""
    return os.times().children_user + os.times().children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    arguments = harness.cases_or_a_run(parser, CASES)
    for name in arguments.cases or CASES:
        env, opponents, seeds = CASES[name]
        for seed in seeds[:1] if arguments.run else seeds:
            given = contextlib.nullcontext({"out": arguments.run})
            settings, before = {"seed": seed, "threads": 1}, _seconds_of_commands()
            with given if arguments.run else harness.train_hotlap(env, settings) as run:
                took = f"seed {seed}, {_seconds_of_commands() - before:.0f} CPU seconds"
                print(name, "" if arguments.run else took)
                report(run["out"], opponents)


if __name__ == "__main__":
    main()
