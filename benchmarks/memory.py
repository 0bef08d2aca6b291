"""The memory that a million stored transitions take, as a ratio to their raw size.

python benchmarks/memory.py
"""

import tempfile

import gymnasium as gym
import harness
import psutil

import hotlap

TRANSITIONS = 1_000_000
# Two observations of 17, an action of 6, a reward and a discount, all as float32.
RAW_BYTES = TRANSITIONS * (2 * 17 + 6 + 2) * 4


class Weighs(gym.Wrapper):
    """Notes the process's resident memory at the first step and at the last."""

    def __init__(self, resident):
        super().__init__(gym.make("HalfCheetah-v5"))
        self.resident, self.steps = resident, 0

    def step(self, action):
        self.steps += 1
        if self.steps in (1, TRANSITIONS):
            self.resident.append(psutil.Process().memory_info().rss)
        return super().step(action)


def main():
    print(harness.describe_machine())
    resident = []
    algo = hotlap.TD3(replay="per", buffer_size=TRANSITIONS, learning_starts=TRANSITIONS - 100)
    with tempfile.TemporaryDirectory() as out:
        options = {"steps": TRANSITIONS, "eval_episodes": 0, "out": out, "quiet": True}
        hotlap.train(lambda: Weighs(resident), algo, **options)
    grown = resident[1] - resident[0]
    print(f"TD3 HalfCheetah, prioritized replay of {TRANSITIONS:,}: {RAW_BYTES / 1e6:.0f} MB raw")
    print(f"  the process grew by {grown / 1e6:.0f} MB: {grown / RAW_BYTES:.2f}x; target 1.2x")


if __name__ == "__main__":
    main()
