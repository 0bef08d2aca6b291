"""Mario's stepping, with its preprocessing, as a ratio to nes-py's on the same core.

python benchmarks/emulators.py --python python3.13
"""

import argparse
import itertools
import json
import sys
import time

import harness

RUN, JUMP = 3, 4
STEPS = 1500


def hotlap_mario():
    import gymnasium as gym

    import hotlap  # noqa: F401

    return gym.make("mario/1-1", random_start=0, disable_env_checker=True)


def nes_py_mario():
    """The same preprocessing, from Gymnasium's own wrappers."""
    import gym_super_mario_bros
    from gym_super_mario_bros.actions import SIMPLE_MOVEMENT
    from gymnasium import wrappers
    from nes_py.wrappers import JoypadSpace

    env = JoypadSpace(gym_super_mario_bros.make("SuperMarioBros-1-1-v0"), SIMPLE_MOVEMENT)
    env = wrappers.GrayscaleObservation(wrappers.MaxAndSkipObservation(env, 4))
    return wrappers.FrameStackObservation(wrappers.ResizeObservation(env, (84, 84)), 4)


def steps_per_second(env):
    env.reset(seed=0)
    start = time.perf_counter()
    for action in itertools.islice(itertools.cycle([RUN] * 3 + [JUMP] * 7), STEPS):
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    assert observation.shape == (4, 84, 84)
    return STEPS / (time.perf_counter() - start)


def main():
    makers = {"Hotlap": hotlap_mario, "nes-py": nes_py_mario}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default="python3.13", help="for nes-py: 3.13 or newer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=makers, help="time one, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps({"rate": steps_per_second(makers[arguments.only]())}))
        return
    theirs = harness.environment_for("nes-py.txt", harness.HERE / ".nes-py", arguments.python)
    rates = {name: [] for name in makers}
    for _ in range(arguments.rounds):
        for name, python in (("Hotlap", sys.executable), ("nes-py", theirs)):
            rates[name].append(harness.last_json([python, __file__, "--only", name])["rate"])
    print(harness.describe_machine())
    for name, values in rates.items():
        print(f"{name:<8}{harness.spread(values, ',.0f')} steps/s")
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"ratio   {harness.spread(ratios, '.2f')}; target 3x")


if __name__ == "__main__":
    main()
