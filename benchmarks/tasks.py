"""Environments for the benchmarks."""

import time

import gymnasium as gym
import numpy as np


class WaitingPendulum(gym.Wrapper):
    """As a simulator in another process, or on another machine, would."""

    def __init__(self, pause=0.0):
        super().__init__(gym.make("Pendulum-v1"))
        self.pause = pause

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        return super().step(action)


class BitFlipping(gym.Env):
    """Andrychowicz et al. (2017): flip one bit a step, to match a goal within `bits` steps."""

    def __init__(self, bits=20):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict(
            {key: gym.spaces.MultiBinary(bits) for key in keys}
        )
        self.action_space, self.bits = gym.spaces.Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        done = self.compute_terminated(self.state, self.goal, {})
        reward = self.compute_reward(self.state, self.goal, {})
        return self.observe(), reward, done, self.steps == self.bits, {"is_success": done}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return achieved_goal.tobytes() == desired_goal.tobytes()

    def observe(self):
        state = self.state.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": self.goal}


def cartpole_without_velocities():
    """The cart's position and the pole's angle only, so a policy needs a memory."""
    env, seen = gym.make("CartPole-v1", max_episode_steps=-1), [0, 2]
    whole = env.observation_space
    space = gym.spaces.Box(whole.low[seen], whole.high[seen])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[seen], space)


def pendulum_in_other_units():
    """Its observations are in thousandths, and far from 0."""
    env = gym.make("Pendulum-v1")
    space = gym.spaces.Box(-3000, 13_000, (3,))
    return gym.wrappers.TransformObservation(env, lambda seen: 1000 * seen + 5000, space)


gym.register("CartPoleNoVelocity-v1", cartpole_without_velocities, max_episode_steps=500)


class Inventory(gym.Env):
    """Order up to 9 units a day, which come two days later, for a demand that follows the week.

    An order that the store could not hold is masked. A time limit ends the episode.
    """

    observation_space = gym.spaces.Box(0, 30, (4,))
    action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.coming, self.day = 10, [0, 0], 0
        return self._look()

    def step(self, action):
        self.stock += self.coming.pop(0)
        self.coming.append(order := int(action))
        demand = self.np_random.poisson(6 if self.day % 7 > 4 else 3)
        sold, self.day = min(demand, self.stock), self.day + 1
        self.stock -= sold
        reward = 8 * sold - 3 * order - 6 * (order > 0) - 0.7 * self.stock - 4 * (demand - sold)
        seen, info = self._look()
        return seen, reward, False, self.day == 60, info

    def _look(self):
        mask = np.arange(10) + self.stock + sum(self.coming) <= 30
        return np.float32([self.stock, *self.coming, self.day % 7]), {"action_mask": mask}


class Maze(gym.Env):
    """From S to G is 24 steps, and only G pays. A reset's `cell` starts anywhere else."""

    ROWS = (
        "###########",
        "#S..#.....#",
        "#.#.#.###.#",
        "#.#...#...#",
        "#.#####.#.#",
        "#...#...#.#",
        "###.#.#####",
        "#...#..G..#",
        "###########",
    )
    MOVES = (0, 1), (1, 0), (0, -1), (-1, 0)
    observation_space = gym.spaces.Box(0, 10, (2,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = (options or {}).get("cell", (1, 1)), 0
        return np.float32(self.cell), {}

    def step(self, action):
        row, column = np.add(self.cell, self.MOVES[action])
        self.cell = self.cell if self.ROWS[row][column] == "#" else (row, column)
        self.steps, arrived = self.steps + 1, self.ROWS[row][column] == "G"
        return np.float32(self.cell), float(arrived), arrived, self.steps == 60, {}
