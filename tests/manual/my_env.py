"""What the manual's commands call `my_env.py`."""

import gymnasium as gym
import numpy as np


class MyEnv(gym.Env):
    """Walk to the end of a corridor, in ten steps at most. A step into its first wall is masked."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, size=5):
        self.size, self.metadata = size, {"render_modes": ["rgb_array"], "render_fps": 100}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.steps = 0
        return self._look()

    def step(self, action):
        self.cell, self.steps = self.cell + 2 * action - 1, self.steps + 1
        observation, info = self._look()
        return observation, action - 0.5, info["success"], self.steps == 10, info

    def get_state(self):
        return self.cell, self.steps

    def set_state(self, state):
        self.cell, self.steps = state

    def render(self):
        return np.full((16, 16, 3), self.cell, np.uint8)

    def _look(self):
        info = {"action_mask": [self.cell > 0, True], "success": bool(self.cell == self.size)}
        return np.float32([self.cell / self.size]), info
