"""A masked environment of your own, from a file to an ONNX policy.

hotlap check examples/own_environment.py:Knapsack
hotlap train examples/own_environment.py:Knapsack --steps 20k --out runs/knapsack
hotlap eval runs/knapsack --baseline random
hotlap export runs/knapsack
python examples/own_environment.py runs/knapsack/policy.onnx
"""

import sys

import gymnasium as gym
import numpy as np

ITEMS = 4


class Knapsack(gym.Env):
    """Take items, one a step, until none fits. The reward is the value of the one taken."""

    observation_space = gym.spaces.Box(0, 1, (2 * ITEMS + 1,))
    action_space = gym.spaces.Discrete(ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.values = self.np_random.uniform(0, 1, ITEMS)
        self.weights = self.np_random.uniform(0.3, 0.8, ITEMS)
        self.left, self.room = np.ones(ITEMS, bool), 1.0
        return self._look()

    def step(self, action):
        self.left[action] = False
        self.room -= self.weights[action]
        observation, info = self._look()
        return observation, self.values[action], not info["action_mask"].any(), False, info

    def _look(self):
        observation = np.float32([*self.values * self.left, *self.weights * self.left, self.room])
        return observation, {"action_mask": self.left & (self.weights <= self.room)}


if __name__ == "__main__":
    import onnxruntime

    session, env, total = onnxruntime.InferenceSession(sys.argv[1]), Knapsack(), 0.0
    for episode in range(100):
        (observation, info), done = env.reset(seed=episode), False
        while not done:
            inputs = {"observation": observation[None], "mask": info["action_mask"][None]}
            (actions,) = session.run(["action"], inputs)
            observation, reward, done, _, info = env.step(actions[0])
            total += reward
    print(f"The exported policy packs a value of {total / 100:.2f}")
