"""Problems as users bring them, with few settings: lists, grids, rare rewards and awkward units.

python benchmarks/problems.py                   # all: about 50 minutes on one core
python benchmarks/problems.py dispatch --seeds 1
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import harness

import hotlap

_DISPATCH = Path(__file__).parents[1] / "examples" / "dispatch.py"


class Case(NamedTuple):
    env: str
    flags: str
    seeds: int = 3
    episodes: int = 100
    baseline: str | None = None
    imitates: bool = False


_COURIER = Case(
    f"{_DISPATCH}:Dispatch",
    "--steps=1M --set=picks=order:orders",
    3,
    1000,
    f"{_DISPATCH}:best_rate",
)
_SAC = "--algo=sac --preset=none --steps=15k"
_ROOMS = Case("minigrid:MiniGrid-MultiRoom-N4-S5-v0", "--steps=200k --set=threads=1")

CASES = {
    "dispatch": _COURIER,
    "dispatch-imitate": _COURIER._replace(imitates=True),
    "doorkey-5x5": Case("minigrid:MiniGrid-DoorKey-5x5-v0", "--steps=150k", seeds=5),
    "doorkey-8x8": Case("minigrid:MiniGrid-DoorKey-8x8-v0", "--steps=500k", seeds=1),
    "multiroom": _ROOMS,
    "multiroom-bonus": _ROOMS._replace(
        flags=f"{_ROOMS.flags} --set=exploration_bonus=linear(0.1,0)"
    ),
    "pendulum": Case("Pendulum-v1", _SAC),
    "pendulum-units": Case("tasks:pendulum_in_other_units", _SAC),
}


def report(case, seed):
    flags = *case.flags.split(), *[f"--imitate={case.baseline}"] * case.imitates
    with harness.train_hotlap(case.env, {"seed": seed}, *flags) as run:
        scores = hotlap.evaluate(
            run["out"], case.env, episodes=case.episodes, checkpoint="last", baseline=case.baseline
        )
    zeros = scores.returns.count(0)
    text = f"  seed {seed}: {scores.mean:.3f} (least {min(scores.returns):.3g}, {zeros} unpaid)"
    if scores.baseline:
        text += f", beside {scores.baseline.mean:.1f}: {scores.difference}"
    print(f"{text}; trained for {run['seconds']:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    harness.add_choices(parser, "cases", CASES)
    parser.add_argument("--seeds", type=int, help="use seeds 0 to this less one")
    arguments = parser.parse_args()
    print(harness.describe_machine())
    for name in arguments.cases or CASES:
        print(name)
        for seed in range(arguments.seeds or CASES[name].seeds):
            report(CASES[name], seed)


if __name__ == "__main__":
    main()
